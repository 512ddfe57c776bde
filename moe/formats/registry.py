"""Every format, by name."""

import torch

from moe.formats.base import Format
from moe.formats.bf12 import BF12
from moe.formats.fp7 import FP7
from moe.formats.fp8 import FP8
from moe.formats.fp8_channel import FP8_CHANNEL
from moe.formats.fp8_tensor import FP8_TENSOR
from moe.formats.int4 import INT4
from moe.formats.int8 import INT8
from moe.formats.mxfp4 import MXFP4
from moe.formats.mxfp8 import MXFP8
from moe.formats.nvfp4 import NVFP4
from moe.formats.plain import BF16, FP16, FP32
from moe.formats.w4a8 import INT4_A8, MXFP4_A8

FORMATS = {
    format.name: format
    for format in (
        BF16,
        FP16,
        FP32,
        FP8,
        FP8_CHANNEL,
        FP8_TENSOR,
        INT8,
        INT4,
        MXFP4,
        BF12,
        NVFP4,
        MXFP8,
        FP7,
        MXFP4_A8,
        INT4_A8,
    )
}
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
