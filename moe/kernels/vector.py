"""Kernels for a few tokens: matrix-vector products, one pair at a time.

Nothing is sorted or quantised, and the second kernel also combines, so a call is two launches.
Programs on the same weights run side by side, so an expert that tokens share is read from memory
once. `num_stages` unrolls the loop over the depth.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe.activations import Activation
from moe.formats.device.operands import Matrix, load_global_scales, load_scales, weight_rows
from moe.formats.device.scaled import E4M3_SHORTFALL, are_e4m3
from moe.formats.registry import FORMATS
from moe.kernels.grouped import add_bias
from moe.kernels.overlap import await_inputs
from moe.kernels.prefetch import prefetch_tile, vector_prefetch_sizes
from moe.kernels.schedule import PassContext
from moe.runtime.launch import cdiv, constants, launch, size
from moe.tiles.tile import Tile


@triton.jit
def _load_chunks(
    vectors, mask: tl.tensor, starts: tl.tensor, end: tl.tensor, LENGTH: tl.constexpr
) -> tl.tensor:
    """[n, chunks, LENGTH] values from each of the `starts`, which come eight times each.

    A thread loads its whole chunk, 16 bytes at a time, so none has to pass through shared memory.
    """
    if LENGTH == 8:
        depths = starts + tl.arange(0, starts.shape[1])[None, :] % 8
        values = tl.load(vectors + depths, mask & (depths < end), 0.0)
        values = values.reshape(values.shape[0], values.shape[1] // 8, 8)
    else:
        first = _load_chunks(vectors, mask, starts, end, LENGTH // 2)
        second = _load_chunks(vectors, mask, starts + LENGTH // 2, end, LENGTH // 2)
        values = tl.join(first, second).permute(0, 1, 3, 2)
        values = values.reshape(first.shape[0], first.shape[1], LENGTH)
    return values


@triton.jit
def _as_fp32(weights: tl.tensor, w: Matrix) -> tl.tensor:
    """LLVM spends two instructions on each bf16 weight that a format has built in pairs."""
    if weights.dtype == tl.bfloat16 and w.ptx is not None and w.ptx != 0:
        ASM: tl.constexpr = (
            "{.reg .b32 p; mov.b32 p, $2; shl.b32 $0, p, 16; and.b32 $1, p, 0xffff0000;}"
        )
        bits = tl.inline_asm_elementwise(ASM, "=r,=r,r", [weights], tl.int32, True, 2)
        wide = bits.to(tl.float32, bitcast=True)
    else:
        wide = weights.to(tl.float32)
    return wide


@triton.jit
def _partial_sums(
    vectors,
    vector_mask: tl.tensor,
    w: Matrix,
    experts: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Weight `rows` times `vectors`, as sums [len(rows), block_k / CHUNK].

    `vectors` and `experts` are scalars, or columns with one entry a row. A chunk is what one thread
    loads, so nothing crosses threads before the caller's last sum.
    """
    CHUNKS: tl.constexpr = TILE.block_k // CHUNK
    # The weights are contiguous, so any expert's rows can count as further rows of the first.
    stacked = (experts.to(tl.int64) * w.parts * w.columns + rows[:, None]).reshape(rows.shape)
    first = tl.zeros([], tl.int32)
    total = tl.zeros([rows.shape[0], CHUNKS], tl.float32)
    for k in tl.range(0, w.depth, TILE.block_k, loop_unroll_factor=TILE.num_stages):
        if TILE.by_chunk and CHUNK > 8:
            firsts = k + tl.arange(0, 8 * CHUNKS)[None, :] // 8 * CHUNK
            values = _load_chunks(vectors, vector_mask, firsts, w.depth, CHUNK)
            values = values.reshape(values.shape[0], TILE.block_k)
        else:
            depths = k + tl.arange(0, TILE.block_k)[None, :]
            values = tl.load(vectors + depths, vector_mask & (depths < w.depth), 0.0)
        # Triton keeps the later load's layout, and moves the other through shared memory.
        weights = w.load(w, first, stacked, present, k, TILE)
        products = _as_fp32(weights, w) * values.to(tl.float32)
        sums = tl.sum(products.reshape(rows.shape[0], CHUNKS, CHUNK), 2)
        if w.block_depth > 0 and not are_e4m3(w.scales):
            starts = k + tl.arange(0, CHUNKS)[None, :] * CHUNK
            mask = present[:, None] & (starts < w.depth)
            sums *= load_scales(w, experts, rows[:, None], starts, mask)
        total += sums
    if w.scales is not None and w.block_depth == 0:
        total *= load_scales(w, experts, rows[:, None], 0, present[:, None])
    if are_e4m3(w.scales):
        total *= E4M3_SHORTFALL
    if w.global_scales is not None:
        total *= load_global_scales(w, experts, rows[:, None], present[:, None])
    return total


@triton.jit(do_not_specialize=["count"])
def _up_kernel(
    x,
    w: Matrix,
    ids,
    hidden,
    count: int,
    ACTIVATE: tl.constexpr,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    WIDTH: tl.constexpr = TILE.block_n // w.parts
    pair, column = tl.program_id(0) % count, tl.program_id(0) // count * WIDTH
    expert = tl.load(ids + pair)
    if (expert >= 0) & (expert < experts):
        token = x + (pair // TOP_K).to(tl.int64) * w.depth
        rows, present = weight_rows(w, column, TILE)
        sums = _partial_sums(token, True, w, expert, rows, present, CHUNK, TILE)
        sums = add_bias(tl.sum(sums, 1), w, expert, rows, present)
        if w.parts == 2:
            gate, up = sums.reshape(2, WIDTH).T.split()
        else:
            gate, up = sums, sums
        columns = column + tl.arange(0, WIDTH)
        out = hidden + pair.to(tl.int64) * w.columns + columns
        tl.store(out, ACTIVATE(gate, up), columns < w.columns)


@triton.jit
def _weighted_sums(
    hidden,
    w: Matrix,
    topk_weights,
    pairs: tl.tensor,
    experts: tl.tensor,
    here: tl.tensor,
    columns: tl.tensor,
    present: tl.tensor,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`_partial_sums` of the pairs' hidden rows, with the bias, times the routing weights."""
    vectors = hidden + tl.cast(pairs, tl.int64) * w.depth
    gate = tl.load(topk_weights + pairs, here, 0.0).to(tl.float32)
    sums = _partial_sums(vectors, here, w, experts, columns, present, CHUNK, TILE)
    once = present[:, None] & (tl.arange(0, sums.shape[1]) == 0)[None, :]
    return gate * add_bias(sums, w, experts, columns[:, None], once)


@triton.jit(do_not_specialize=["tokens", "early", "sectors"])
def _down_kernel(
    hidden,
    w: Matrix,
    ids,
    topk_weights,
    out,
    tokens: int,
    early: int,
    sectors: int,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Takes `block_m` of a token's slots at a time. One at a time skips experts held elsewhere."""
    token, column = tl.program_id(0) % tokens, tl.program_id(0) // tokens * TILE.block_n
    if OVERLAP:
        if tl.program_id(0) < early:
            for slot in range(TOP_K):
                picked = tl.load(ids + token * TOP_K + slot)
                if (picked >= 0) & (picked < experts):
                    prefetch_tile(w, picked, column, sectors, TILE)
    await_inputs(OVERLAP)
    lanes = tl.arange(0, TILE.block_m * TILE.block_n)
    columns, end = column + lanes % TILE.block_n, token * TOP_K + TOP_K
    total = tl.zeros([TILE.block_m * TILE.block_n, TILE.block_k // CHUNK], tl.float32)
    for pair in range(token * TOP_K, end, TILE.block_m):
        if TILE.block_m == 1:
            expert = tl.load(ids + pair)
            if (expert >= 0) & (expert < experts):
                present = columns < w.columns
                total += _weighted_sums(
                    hidden, w, topk_weights, pair, expert, True, columns, present, CHUNK, TILE
                )
        else:
            pairs = (pair + lanes // TILE.block_n)[:, None]
            chosen = tl.load(ids + pairs, pairs < end, -1)
            here = (chosen >= 0) & (chosen < experts)
            present = here.reshape(columns.shape) & (columns < w.columns)
            total += _weighted_sums(
                hidden, w, topk_weights, pairs, chosen, here, columns, present, CHUNK, TILE
            )
    sums = tl.sum(tl.sum(total, 1).reshape(TILE.block_m, TILE.block_n), 0)
    written = column + tl.arange(0, TILE.block_n)
    tl.store(out + token.to(tl.int64) * w.columns + written, sums, written < w.columns)


def project_up(
    x: Tensor, w: Matrix, hidden: Tensor, activation: Activation, context: PassContext, tile: Tile
) -> None:
    """[T, H] -> [T*k, I], in the pairs' order."""
    ids, (count, width) = context.plan.ids, hidden.shape
    programs = count * cdiv(width * w.parts.value, tile.block_n)
    args = (x, w, ids, hidden, count, activation.value, *_sizes(w, context, tile))
    launch(_up_kernel, (programs,), context.gpu, *args, num_warps=tile.num_warps, num_stages=1)


def project_down(
    hidden: Tensor, w: Matrix, topk_weights: Tensor, out: Tensor, context: PassContext, tile: Tile
) -> None:
    """[T*k, I] -> [T, H], weighted and summed."""
    ids, width = context.plan.ids, context.shape.hidden_size
    programs = len(ids) * cdiv(width, tile.block_n)
    lead = vector_prefetch_sizes(w, context, tile)
    args = (hidden, w, ids, topk_weights, out, len(ids), *lead, *_sizes(w, context, tile))
    launch(_down_kernel, (programs,), context.gpu, *args, num_warps=tile.num_warps, num_stages=1)


def _sizes(w: Matrix, context: PassContext, tile: Tile) -> tuple[object, ...]:
    chunk = FORMATS[context.shape.format].chunk
    group = 0 if are_e4m3(w.scales) else w.block_depth.value
    chunk = min(chunk, group or chunk, tile.block_k)
    return size(context.shape.num_experts), context.shape.top_k, chunk, constants(tile)
