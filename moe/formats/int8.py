"""Weight-only symmetric int8, with a scale for each row or for each group of a row."""

import torch
from torch import Tensor

from moe.formats.base import FLOATS, Format, Scaling, spread
from moe.formats.operands import load_values, widening_step
from moe.formats.packing import group_block, magnitudes, row_groups

LARGEST = 127


def _quantize(weight: Tensor, group_size: int = 0) -> dict[str, Tensor]:
    weight, block = weight.float(), group_block(group_size)
    scales = (magnitudes(weight, block) / LARGEST).clamp_min(1e-30)
    values = (weight / spread(scales, block, *weight.shape)).round()
    return {"values": values.to(torch.int8), "scales": scales}


INT8 = Format(
    "int8",
    8,
    (torch.int8,),
    load_values,
    widening_step,
    block=(1, 0),
    scaling=Scaling(
        row_groups, "[E, rows, 1], or [E, rows, depth / group] for a power of two", FLOATS
    ),
    quantize=_quantize,
)
