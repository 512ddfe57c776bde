"""Weight-only int4: (code - zero point) * scale, with one of each for each group of a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.base import FLOATS, Extent, Format, Pairs, Scaling, spread
from moe.formats.device.bits import constant, integer_fill, paired, place_bits
from moe.formats.device.operands import Matrix
from moe.formats.device.pairs import LIFT, bits_of, multiply, multiply_add, pick_bytes, signed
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


@triton.jit
def _widen_pairs(
    words: tl.tuple, lane: tl.tensor, zeros: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """The high nibble stays where it is, so it counts 16 times until the first product."""
    codes = pick_bytes(words[0], words[0], 0x1111 * lane) & 0x00F0000F
    EVEN: tl.constexpr = bits_of(1.0, 1 / 16, DTYPE)
    if factors is None:
        OFFSETS: tl.constexpr = bits_of(-1024.0, -64.0, DTYPE)
        offsets = OFFSETS + (_SYMMETRIC_ZERO if zeros is None else zeros) * 0x100001
        pairs = multiply_add(codes | 0x64006400, EVEN, offsets, DTYPE)
    elif zeros is None:  # Eight times a factor is exact, so one instruction does it all.
        offsets = multiply(factors, signed(0x80088008), DTYPE)
        pairs = multiply_add(codes, multiply(factors, EVEN, DTYPE), offsets, DTYPE)
    else:
        offsets = zeros * 0x10001 + signed(0x80008000)
        pairs = multiply(multiply_add(codes, EVEN, offsets, DTYPE), factors, DTYPE)
    return pairs


INT4 = Format(
    "int4",
    4,
    (torch.uint8,),
    load_widened,
    widening_step,
    widen=_widen,
    pairs=Pairs(_widen_pairs, 2.0**133 / LIFT),
    widening_cost=1.75,
    block=(1, GROUP),
    scaling=Scaling(
        _block, "[E, rows, depth / group] for a power of two, or [E, rows, 1]", FLOATS, ("zeros",)
    ),
    quantize=_quantize,
    dequantize=_dequantize,
)
