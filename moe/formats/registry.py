"""Every format, by name."""

import torch

from moe.formats.base import Format
from moe.formats.fp8 import FP8
from moe.formats.plain import BF16, FP16, FP32

FORMATS = {format.name: format for format in (BF16, FP16, FP32, FP8)}
PLAIN = {format.dtypes[0]: format for format in (BF16, FP16, FP32)}


def get_format(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"format {name!r} is unknown: use one of {', '.join(FORMATS)}")
    return FORMATS[name]


def plain_format(dtype: torch.dtype, what: str) -> Format:
    if dtype not in PLAIN:
        raise ValueError(
            f"{what} has dtype {dtype}: use bfloat16, float16 or float32, or wrap quantised "
            "weights and their scales in moe.QuantizedWeight"
        )
    return PLAIN[dtype]
