"""Weight-only int4: (code - zero point) * scale, with one of each for each group of a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.base import FLOATS, Extent, Format, Scaling, spread
from moe.formats.device.bits import constant, integer_fill, paired, place_bits
from moe.formats.device.operands import Matrix
from moe.formats.device.scaled import by_group, load_widened, widening_step
from moe.formats.packing import (
    extremes,
    group_block,
    pack_nibbles,
    row_groups,
    unpack_nibbles,
)

GROUP = 128
LARGEST = 15
SYMMETRIC_ZERO = 8
_SYMMETRIC_ZERO = tl.constexpr(SYMMETRIC_ZERO)


def _quantize(
    weight: Tensor, group_size: int = GROUP, zero_point: bool = False
) -> dict[str, Tensor]:
    if type(zero_point) is not bool:
        raise ValueError(f"zero_point={zero_point!r}: use True or False")
    dtype, weight, block = weight.dtype, weight.float(), group_block(group_size)
    least, greatest = extremes(weight, block)
    span = greatest - least if zero_point else 2 * torch.maximum(greatest, -least)
    limits = torch.finfo(dtype)
    scales = (span / LARGEST).clamp_min(max(limits.tiny * limits.eps, 1e-30)).to(dtype)
    zeros = (-least / scales).round().clamp(0, LARGEST).to(torch.uint8)
    codes = (weight / spread(scales, block, *weight.shape)).round()
    codes += spread(zeros, block, *weight.shape) if zero_point else SYMMETRIC_ZERO
    tensors = {"values": pack_nibbles(codes.clamp(0, LARGEST)), "scales": scales}
    return tensors | {"zeros": zeros} if zero_point else tensors


def _dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    return (unpack_nibbles(values).float() - (SYMMETRIC_ZERO if zeros is None else zeros)) * scales


def _block(rows: int, depth: int, row_blocks: int, column_blocks: int) -> Extent | None:
    block = row_groups(rows, depth, row_blocks, column_blocks)
    return None if block == (1, 1) else block  # Both codes of a byte share their scale.


@triton.jit
def _widen(stored: tl.tensor, zeros: tl.tensor, w: Matrix, DTYPE: tl.constexpr) -> tl.tensor:
    """Codes and zero points both sit on a power of two, which their difference drops."""
    FILL: tl.constexpr = integer_fill(DTYPE)
    codes = place_bits(stored, 4, 0, 0xF, FILL, DTYPE, w.ptx)
    if zeros is None:
        offset = constant(2.0**DTYPE.fp_mantissa_width + _SYMMETRIC_ZERO, DTYPE)
        weights = paired(codes, "sub", offset, w.ptx)
    else:
        offsets = (zeros.to(tl.int16) + FILL).to(DTYPE, bitcast=True)
        weights = paired(by_group(codes, zeros), "sub", offsets[:, :, None], w.ptx)
        weights = weights.reshape(codes.shape)
    return weights


INT4 = Format(
    "int4",
    4,
    (torch.uint8,),
    load_widened,
    widening_step,
    widen=_widen,
    widening_cost=1.75,
    block=(1, GROUP),
    scaling=Scaling(
        _block, "[E, rows, depth / group] for a power of two, or [E, rows, 1]", FLOATS, ("zeros",)
    ),
    quantize=_quantize,
    dequantize=_dequantize,
)
