"""The 4-bit float of MXFP4 and NVFP4, two a byte."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.base import Pairs
from moe.formats.device.bits import widen_floats
from moe.formats.device.operands import Matrix
from moe.formats.device.pairs import LIFT, pick_bytes, small_floats
from moe.formats.packing import pack_nibbles, unpack_nibbles

LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # Codes 8 to 15 are their negatives.


def encode(scaled: Tensor, ties_to_even: bool = False) -> Tensor:
    """The nearest codes, packed. Ties otherwise go towards zero."""
    levels = scaled.new_tensor(LEVELS)
    middles = (levels[1:] + levels[:-1]) / 2
    if ties_to_even:  # A value on an edge goes below it, so lower the edges above odd codes.
        middles[1::2] = middles[1::2].nextafter(levels[:1])
    codes = torch.bucketize(scaled.abs().contiguous(), middles)
    return pack_nibbles(codes + 8 * (scaled < 0))


def decode(values: Tensor) -> Tensor:
    levels = values.new_tensor((*LEVELS, *(-level for level in LEVELS)), dtype=torch.float32)
    return levels[unpack_nibbles(values).int()]


@triton.jit
def widen(stored: tl.tensor, zeros: tl.tensor, w: Matrix, DTYPE: tl.constexpr) -> tl.tensor:
    return widen_floats(stored, 4, 1, 1, DTYPE, w.ptx)


@triton.jit
def _widen_pairs(
    words: tl.tuple, lane: tl.tensor, zeros: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    codes = pick_bytes(words[0] << 4, words[0], 0xC480 + 0x1111 * lane)
    return small_floats(codes, 4, 1, 1, factors, DTYPE)


PAIRS = Pairs(_widen_pairs, 2.0**126 / LIFT)
