"""Weight-only symmetric int8, with a scale for each row or for each group of a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.base import FLOATS, Format, Pairs, Scaling, spread
from moe.formats.device.bits import integer_fill, paired, place_bits
from moe.formats.device.operands import Matrix
from moe.formats.device.pairs import (
    LIFT,
    bits_of,
    keep_and_flip,
    multiply,
    multiply_add,
    pick_bytes,
    signed,
)
from moe.formats.device.scaled import load_widened, widening_step
from moe.formats.packing import group_block, magnitudes, row_groups

LARGEST = 127


def _quantize(weight: Tensor, group_size: int = 0) -> dict[str, Tensor]:
    weight, block = weight.float(), group_block(group_size)
    scales = (magnitudes(weight, block) / LARGEST).clamp_min(1e-30)
    values = (weight / spread(scales, block, *weight.shape)).round()
    return {"values": values.to(torch.int8), "scales": scales}


@triton.jit
def _widen(stored: tl.tensor, zeros: tl.tensor, w: Matrix, DTYPE: tl.constexpr) -> tl.tensor:
    """The low seven bits, less 128 if the sign bit is set: bf16 cannot hold all eight at once."""
    FILL: tl.constexpr = integer_fill(DTYPE)
    low = place_bits(stored, 8, 0, 0x7F, FILL, DTYPE, w.ptx)
    return paired(low, "sub", place_bits(stored, 8, 0, 0x80, FILL, DTYPE, w.ptx), w.ptx)


@triton.jit
def _widen_pairs(
    words: tl.tuple, lane: tl.tensor, zeros: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Each value plus 128. As a subnormal, bf16 does hold all eight bits."""
    codes = pick_bytes(words[0], words[1], 0x1100 + 0x2222 * lane)
    if factors is None:
        ONE: tl.constexpr = bits_of(1.0, 1.0, DTYPE)
        pairs = multiply_add(
            keep_and_flip(codes, 0x00FF00FF, 0x64806480),
            ONE,
            bits_of(-1152.0, -1152.0, DTYPE),
            DTYPE,
        )
    else:
        offsets = multiply(factors, signed(0x80808080), DTYPE)
        pairs = multiply_add(keep_and_flip(codes, 0x00FF00FF, 0x00800080), factors, offsets, DTYPE)
    return pairs


INT8 = Format(
    "int8",
    8,
    (torch.int8,),
    load_widened,
    widening_step,
    widen=_widen,
    pairs=Pairs(_widen_pairs, 2.0**133 / LIFT),
    widening_cost=2.0,
    block=(1, 0),
    scaling=Scaling(
        row_groups, "[E, rows, 1], or [E, rows, depth / group] for a power of two", FLOATS
    ),
    quantize=_quantize,
)
