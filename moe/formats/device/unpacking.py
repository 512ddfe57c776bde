"""bf12's device functions. `moe.formats.bf12` describes the layouts."""

import triton
import triton.language as tl

from moe.formats.device.bits import constant
from moe.formats.device.operands import Block, Matrix, Rows, load_activations, product, weight_rows
from moe.formats.device.pairs import as_floats, bits_of, in_row_order, multiply, pick_bytes, signed

DROPPED = 112  # bf12 takes this much from a bf16 exponent.
_LIFT = tl.constexpr(2.0**DROPPED)


@triton.jit
def _pair(low: tl.tensor, high: tl.tensor, HALF: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Two codes, from one half of the words of their low and their high bytes."""
    if PTX > 0:
        codes = pick_bytes(low, high, 0x5140 + 0x2222 * HALF)
        pair = multiply(codes, bits_of(_LIFT, _LIFT, tl.bfloat16), tl.bfloat16)
    else:
        low, high = low >> 16 * HALF, high >> 16 * HALF
        pair = low & 0xFF | (high & 0xFF | low & 0xFF00) << 8 | (high & 0xFF00) << 16
    return pair


@triton.jit
def widen_groups(
    first: tl.tensor, second: tl.tensor, nibbles: tl.tensor, PTX: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A lane's word of each plane as its four pairs. Without PTX they are still codes."""
    high = nibbles & signed(0x87878787)
    rotated = (nibbles << 4 | nibbles >> 28 & 15) & signed(0x87878787)
    return (
        _pair(first, high, 0, PTX),
        _pair(first, high, 1, PTX),
        _pair(second, rotated, 0, PTX),
        _pair(second, rotated, 1, PTX),
    )


@triton.jit
def _as_weights(first: tl.tensor, second: tl.tensor, nibbles: tl.tensor, w: Matrix) -> tl.tensor:
    weights = as_floats(in_row_order(widen_groups(first, second, nibbles, w.ptx)), tl.bfloat16)
    if w.ptx == 0:
        weights *= constant(_LIFT, tl.bfloat16)
    return weights


@triton.jit
def _row_starts(w: Matrix, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return (
        w.data + expert.to(tl.int64) * w.stride_expert + rows[:, None].to(tl.int64) * w.stride_row
    )


@triton.jit
def load(
    w: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Each thread loads whole groups, a plane at a time, and L1 joins the pieces."""
    starts = _row_starts(w, expert, rows)
    if w.data.dtype.element_ty == tl.uint8 or TILE.block_k < 32:
        depths = k + tl.arange(0, TILE.block_k)[None, :]
        weights = _load_singly(starts, w, depths, present[:, None] & (depths < w.depth))
    else:
        SHAPE: tl.constexpr = (rows.shape[0], TILE.block_k // 32, 4)
        lanes, mask = tl.arange(0, TILE.block_k // 8)[None, :], present[:, None]
        if not w.even_depth:
            mask = mask & (lanes // 4 < (w.depth - k) // 32)
        words = starts + ((k // 32 + lanes // 4) * 12 + lanes % 4).to(tl.int64) * w.stride_depth
        first = tl.load(words, mask, 0).reshape(SHAPE)
        second = tl.load(words + 4 * w.stride_depth, mask, 0).reshape(SHAPE)
        nibbles = tl.load(words + 8 * w.stride_depth, mask, 0).reshape(SHAPE)
        weights = _as_weights(first, second, nibbles, w)
    return weights


@triton.jit
def _load_coalesced(
    starts, w: Matrix, present: tl.tensor, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Two groups as three whole sectors. A pipelined load bypasses L1, and crawls on halves."""
    first, second = _load_sectors(starts, w, present, k, 0, TILE)
    nibbles, next_first = _load_sectors(starts, w, present, k, 1, TILE)
    next_second, next_nibbles = _load_sectors(starts, w, present, k, 2, TILE)
    return _as_weights(
        _in_turn(first, next_first),
        _in_turn(second, next_second),
        _in_turn(nibbles, next_nibbles),
        w,
    )


@triton.jit
def _load_sectors(
    starts, w: Matrix, present: tl.tensor, k: tl.tensor, SECTOR: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    lanes, mask = tl.arange(0, TILE.block_k // 8)[None, :], present[:, None]
    if not w.even_depth:
        mask = mask & (lanes // 8 < (w.depth - k) // 64)
    words = (
        starts
        + (((k // 64 + lanes // 8) * 3 + SECTOR) * 8 + lanes % 8).to(tl.int64) * w.stride_depth
    )
    halves = tl.load(words, mask, 0).reshape(present.shape[0], TILE.block_k // 64, 2, 4)
    return halves.permute(0, 1, 3, 2).split()


@triton.jit
def _in_turn(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.join(even, odd).permute(0, 1, 3, 2).reshape(even.shape[0], 2 * even.shape[1], 4)


@triton.jit
def _load_singly(starts, w: Matrix, depths: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each weight by itself, which is slow, and takes any layout and any step."""
    if w.data.dtype.element_ty == tl.uint8:
        triples = starts + (depths // 2 * 3).to(tl.int64) * w.stride_depth
        low = tl.load(triples + depths % 2 * 2 * w.stride_depth, mask, 0).to(tl.int32)
        nibbles = tl.load(triples + w.stride_depth, mask, 0).to(tl.int32) >> depths % 2 * 4
        high = nibbles & 7 | (nibbles & 8) << 4
    else:
        words = starts + (depths // 32 * 12 + depths // 2 % 4).to(tl.int64) * w.stride_depth
        half, shift = depths // 16 % 2, (depths // 8 % 2 * 2 + depths % 2) * 8
        low = tl.load(words + 4 * half * w.stride_depth, mask, 0) >> shift & 255
        nibbles = tl.load(words + 8 * w.stride_depth, mask, 0)
        high = tl.where(half == 0, nibbles, nibbles << 4 | nibbles >> 28 & 15) >> shift & 0x87
    codes = (low | high << 8).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return codes * constant(_LIFT, tl.bfloat16)


@triton.constexpr_function
def _ends_in_half(words: object) -> bool:
    """Whether a row has an odd number of groups. `size` makes such a length a constant."""
    return isinstance(words, int) and words % 24 != 0


@triton.jit
def _by_lane(values: tl.tensor) -> tl.tensor:
    """Reorders the depth, so that each word's four weights are neighbours.

    Triton gives a thread four in a row for `mma.sync`, and would gather them in shared memory.
    """
    rows = values.reshape(values.shape[0], values.shape[1] // 16, 2, 4, 2)
    return rows.permute(0, 1, 3, 2, 4).reshape(values.shape)


@triton.jit
def step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    rows, present = weight_rows(w, block.column, TILE)
    activations = load_activations(a, w, block, k, TILE)
    if w.data.dtype.element_ty == tl.uint8 or TILE.block_k < 64 or _ends_in_half(w.stored_depth):
        weights = load(w, block.expert, rows, present, k, TILE)
    else:
        weights = _load_coalesced(_row_starts(w, block.expert, rows), w, present, k, TILE)
        if w.ptx == 4:
            weights, activations = _by_lane(weights), _by_lane(activations)
    return product(activations, weights, acc, TILE)
