"""4-bit weights on the fp8 units: `mxfp4_a8` and `int4_a8`, stored as `mxfp4` and `int4` are.

Activations are quantised as for block fp8, and each 128 products are summed and then scaled. An
int4 code less its zero point is exact in e4m3, so its group must cover those 128. mxfp4 has four
scales there: the largest is applied to the sum, and each code is scaled down by its own scale's
distance from that. e4m3 holds the result exactly up to a distance of 2 ** 11, and a group that lies
further down counts as zero.
"""

from dataclasses import replace

import triton
import triton.language as tl

from moe.formats.base import Fp8Activations, MadeFrom, Quads
from moe.formats.device.operands import (
    Block,
    Matrix,
    Rows,
    load_scales,
    load_weights,
    weight_rows,
)
from moe.formats.device.pairs import keep_and_flip, pick_bytes, signed
from moe.formats.device.quads import SPAN
from moe.formats.device.scaled import add_fp8_product, by_group, load_groups, widen_stored
from moe.formats.int4 import INT4
from moe.formats.mxfp4 import GROUP, MXFP4

_FARTHEST = tl.constexpr(11)  # The most binades that a scale may lie under the largest of its span.


@triton.jit
def _power_of_two(biased: tl.tensor) -> tl.tensor:
    return (biased << 23).to(tl.float32, bitcast=True)


@triton.jit
def _mxfp4_step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The largest code becomes 6 * 32, which e4m3fnuz holds too."""
    rows, present = weight_rows(w, block.column, TILE)
    stored = load_weights(w, block, k, TILE)
    exponents = load_groups(w.scales, w, block.expert, rows, present, k, TILE).to(tl.int32)
    used = tl.max(by_group(stored, exponents) & 0x77, 2) > 0  # A group of zeros may have any scale.
    top = tl.max(tl.where(used, exponents, 0), 1)
    distances = top[:, None] - exponents
    kept = used & (distances <= _FARTHEST)
    factors = tl.where(kept, _power_of_two(127 + 5 - distances), 0.0)
    codes = widen_stored(stored, w, block.expert, rows, present, k, tl.float16, TILE)
    weights = (by_group(codes, factors) * factors[:, :, None]).reshape(codes.shape)
    return add_fp8_product(acc, weights, _power_of_two(top) / 32, a, w, block, k, TILE)


@triton.jit
def _int4_step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    rows, present = weight_rows(w, block.column, TILE)
    stored = load_weights(w, block, k, TILE)
    weights = widen_stored(stored, w, block.expert, rows, present, k, tl.float16, TILE)
    if w.block_depth == 0:  # `scale_outputs` applies a scale that covers the row.
        scales = tl.full(rows.shape, 1.0, tl.float32)
    else:
        scales = load_scales(w, block.expert, rows, k, present)
    return add_fp8_product(acc, weights.to(tl.float32), scales, a, w, block, k, TILE)


# Below, `prmt` looks four codes up in a table of eight bytes. A code of 8 or more picks the sign of
# its entry, which is zero in all of these tables. The int4 functions give the weights' negatives.


@triton.jit
def _unpack_mxfp4(
    words: tl.tuple, exponents: tl.tensor, zeros: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    used = (words[0] | words[1] | words[2] | words[3]) & 0x77777777 != 0
    exponents = tl.where(used, exponents, 0)
    top = tl.max(exponents, 1)
    distances = top[:, None] - exponents
    # These are the eight levels times 64, with the distance taken from their exponents.
    low = tl.where(distances <= _FARTHEST, 0x6C686000 - distances * 0x08080800, 0)
    high = tl.where(distances <= _FARTHEST, 0x7C787470 - distances * 0x08080808, 0)
    quads: tl.tuple = ()
    for index in tl.static_range(8):
        word = words[index // 2]
        signs = pick_bytes(word << 4, word, 0x5140 + 0x2222 * (index % 2))
        sizes = pick_bytes(low, high, (word & 0x77777777) >> 16 * (index % 2))
        quads += (keep_and_flip(signs, signed(0x80808080), sizes),)
    return quads, _power_of_two(top) * (1 / 64)


@triton.jit
def _in_register(VALUE: tl.constexpr) -> tl.tensor:
    """A constant that ptxas cannot see. It would copy a known one to a register for each use."""
    ASM: tl.constexpr = "mov.u32 $0, %lanemask_eq; min.u32 $0, $0, 1;"
    return tl.inline_asm_elementwise(ASM, "=r", [], tl.int32, True, 1) * VALUE


@triton.jit
def _symmetric_quad(codes: tl.tensor, flipped: tl.tensor) -> tl.tensor:
    """Codes 0 to 7 give 8 to 1. The others give -0 to -7, which their table holds halved."""
    lower = pick_bytes(_in_register(0x4A4C4E50), 0x38404448, codes)
    return pick_bytes(_in_register(0x62605C40), 0x67666564, flipped) * 2 + lower


@triton.jit
def _offset_quad(codes: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """`zeros` less a code in each byte, over 512: the bytes 0 to 15 count evenly in e4m3."""
    above = codes + (signed(0x80808080) - zeros)
    below = (zeros + signed(0x80808080) - codes) & 0x7F7F7F7F
    is_above = pick_bytes(above, above, 0xBA98)
    return above & is_above | below & ~is_above


@triton.jit
def _unpack_int4(
    words: tl.tuple, scales: tl.tensor, zeros: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    quads: tl.tuple = ()
    for index in tl.static_range(8):
        word = words[index // 2]
        if zeros is None:
            flipped = word ^ signed(0x88888888)
            quads += (_symmetric_quad(word >> 16 * (index % 2), flipped >> 16 * (index % 2)),)
        else:
            codes = pick_bytes(word, word >> 4, 0x5140 + 0x2222 * (index % 2)) & 0x0F0F0F0F
            quads += (_offset_quad(codes, zeros[:, None] * 0x01010101),)
    return quads, scales * (-1.0 if zeros is None else -512.0)


MXFP4_A8 = replace(
    MXFP4,
    name="mxfp4_a8",
    fp8=Fp8Activations(_mxfp4_step, 10.0, SPAN, GROUP, Quads(_unpack_mxfp4, 1.5, by_lane=True)),
    source=MadeFrom(MXFP4.name),
)
INT4_A8 = replace(
    INT4,
    name="int4_a8",
    fp8=Fp8Activations(_int4_step, 8.0, SPAN, SPAN, Quads(_unpack_int4, 1.2, by_lane=True)),
    source=MadeFrom(INT4.name),
)
