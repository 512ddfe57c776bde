"""fp7's device functions. `moe.formats.fp7` describes the layout."""

import triton
import triton.language as tl

from moe.formats.device.bits import widen_floats
from moe.formats.device.operands import (
    Block,
    Matrix,
    Rows,
    load_activation_scales,
    load_activations,
    load_values,
    product,
    weight_rows,
)
from moe.formats.device.pairs import signed
from moe.formats.device.quads import as_bytes, stack
from moe.formats.device.scaled import add_widened
from moe.formats.fp8 import add_block_scaled, halved_as_fnuz

CARRIERS = tl.constexpr(7)  # So many codes carry an eighth in their spare bits.
WORDS = tl.constexpr(28)  # They hold 128 weights.
SPARE_BIT = tl.constexpr(6)


@triton.jit
def _quads(words: tl.tuple) -> tl.tuple:
    """Seven words as eight, of four codes each."""
    carried = words[6] << 1 & signed(0x80808080)
    for bit in tl.static_range(SPARE_BIT):
        carried |= words[bit] >> SPARE_BIT - bit & 0x01010101 << bit
    quads: tl.tuple = ()
    for carrier in tl.static_range(CARRIERS):
        quads += (words[carrier] & signed(0xBFBFBFBF),)
    return quads + (carried,)  # noqa: RUF005 - Triton 3.6 has no starred expressions.


@triton.jit
def unpack(words: tl.tuple, scales: tl.tensor, zeros: tl.tensor) -> tuple[tl.tuple, tl.tensor]:
    """`Quads.unpack`."""
    return _quads(words), scales


@triton.jit
def _from_neighbour(word: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    ASM: tl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    return tl.inline_asm_elementwise(ASM, "=r,r,r", [word, DISTANCE], tl.int32, False, 1)


@triton.jit
def _move_spare_bits(word: tl.tensor, bit: tl.tensor) -> tl.tensor:
    """Each byte's spare bit as its `bit`, and zeros elsewhere."""
    ASM: tl.constexpr = "shf.r.wrap.b32 $0, $1, $1, $2;"
    turned = tl.inline_asm_elementwise(ASM, "=r,r,r", [word, SPARE_BIT - bit], tl.int32, True, 1)
    return turned & 0x01010101 << bit


@triton.jit
def unpack_runs(words: tl.tuple, lane: tl.tensor) -> tl.tuple:
    """`Quads.unpack_runs`. The last lane's second run is not stored, and comes in as zeros."""
    second_bit = 4 + lane + (lane == 2).to(tl.int32)
    firsts, seconds = (), ()
    for index in tl.static_range(4):
        first, second = words[index], words[4 + index]
        carried = _move_spare_bits(first, lane) | _move_spare_bits(second, second_bit)
        carried |= _from_neighbour(carried, 1)
        carried |= _from_neighbour(carried, 2)
        firsts += (first & signed(0xBFBFBFBF),)  # type: ignore[assignment]
        seconds += (tl.where(lane == 3, carried, second) & signed(0xBFBFBFBF),)  # type: ignore[assignment]
    return firsts + seconds


@triton.jit
def _load_codes(
    w: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """A step's e4m3 codes as int8 [len(rows), block_k]."""
    if w.data.dtype.element_ty == tl.uint8:
        codes = load_values(w, expert, rows, present, k, TILE).to(tl.int8, bitcast=True)
    else:
        ROWS: tl.constexpr = rows.shape[0]
        SPANS: tl.constexpr = (TILE.block_k + 127) // 128
        lanes = tl.arange(0, 4 * SPANS)[None, :]
        firsts = (k // 128 + lanes // 4) * WORDS + lanes % 4
        starts = w.data + expert.to(tl.int64) * w.stride_expert
        starts += rows[:, None].to(tl.int64) * w.stride_row + firsts.to(tl.int64) * w.stride_depth
        words: tl.tuple = ()
        for carrier in tl.static_range(CARRIERS):
            mask = present[:, None]
            if not w.even_depth or TILE.block_k < 128:
                mask = mask & ((k // 128 + lanes // 4) * 128 + 16 * carrier < w.depth)
            words += (tl.load(starts + 4 * carrier * w.stride_depth, mask, 0),)
        quads = stack(_quads(words)).reshape(ROWS, 8, SPANS, 4).permute(0, 2, 1, 3)
        if TILE.block_k < 128:  # The step takes its part of a whole span.
            PARTS: tl.constexpr = 128 // TILE.block_k
            wanted = tl.arange(0, PARTS)[None, :, None] == k % 128 // TILE.block_k
            quads = tl.sum(tl.where(wanted, quads.reshape(ROWS, PARTS, TILE.block_k // 4), 0), 1)
        codes = as_bytes(quads.reshape(ROWS, TILE.block_k // 4))
    return codes


@triton.jit
def load(
    w: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    codes = _load_codes(w, expert, rows, present, k, TILE)
    if w.has_e4m3:
        weights = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        weights = widen_floats(codes, 8, 3, 7, tl.float16, w.ptx)
    return weights


@triton.jit
def step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    rows, present = weight_rows(w, block.column, TILE)
    activations = load_activations(a, w, block, k, TILE)
    codes = _load_codes(w, block.expert, rows, present, k, TILE)
    weights = widen_floats(codes, 8, 3, 7, activations.dtype, w.ptx)
    return add_widened(acc, activations, weights, w, block, k, TILE)


@triton.jit
def fp8_step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    rows, present = weight_rows(w, block.column, TILE)
    row_scales = load_activation_scales(a, w, block, k)
    activations = load_activations(a, w, block, k, TILE)
    codes = _load_codes(w, block.expert, rows, present, k, TILE)
    if activations.dtype == tl.float8e4nv:
        weights = codes.to(tl.float8e4nv, bitcast=True)
    else:
        weights = halved_as_fnuz(codes, activations.dtype)
        row_scales *= 2.0
    partial = product(activations, weights, None, TILE)
    return add_block_scaled(acc, partial, row_scales, w, block, k, TILE)
