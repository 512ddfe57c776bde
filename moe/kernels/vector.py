"""Kernels for a few tokens: matrix-vector products, one pair at a time.

Nothing is sorted or quantised, and the second kernel also combines, so a call is two launches.
Programs on the same weights run side by side, so an expert that tokens share is read from memory
once.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe.activations import Activation
from moe.formats.operands import Matrix, load_scales, weight_rows
from moe.kernels.grouped import Call, add_bias
from moe.kernels.launch import await_inputs, cdiv, constants, launch
from moe.tiles.tile import Tile

_PREFETCHED_SHARE = 0.4  # of the L2 cache; more would evict weights before they are used


@triton.jit
def _partial_sums(
    vector, w: Matrix, expert: tl.tensor, column: tl.tensor, CHUNK: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The product of a tile of weight rows with a vector, as sums [block_n, block_k / CHUNK].

    A chunk is what one thread loads, so nothing crosses threads before the caller's last sum.
    """
    CHUNKS: tl.constexpr = TILE.block_k // CHUNK
    rows, present = weight_rows(w, column, TILE)
    total = tl.zeros([TILE.block_n, CHUNKS], tl.float32)
    for k in tl.range(0, w.depth, TILE.block_k, loop_unroll_factor=TILE.num_stages):
        depths = k + tl.arange(0, TILE.block_k)
        weights = w.load(w, expert, rows, present, k, TILE)
        values = tl.load(vector + depths, depths < w.depth, 0.0)
        products = weights.to(tl.float32) * values.to(tl.float32)[None, :]
        sums = tl.sum(products.reshape(TILE.block_n, CHUNKS, CHUNK), 2)
        if w.block_depth > 0:
            starts = k + tl.arange(0, CHUNKS)[None, :] * CHUNK
            mask = present[:, None] & (starts < w.depth)
            sums *= load_scales(w, expert, rows[:, None], starts, mask)
        total += sums
    if w.scales is not None and w.block_depth == 0:
        total *= load_scales(w, expert, rows, 0, present)[:, None]
    return total


@triton.jit(do_not_specialize=["count"])
def _up_kernel(
    x,
    w: Matrix,
    ids,
    hidden,
    count: int,
    ACTIVATE: tl.constexpr,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    WIDTH: tl.constexpr = TILE.block_n // w.parts
    pair, column = tl.program_id(0) % count, tl.program_id(0) // count * WIDTH
    expert = tl.load(ids + pair)
    if (expert >= 0) & (expert < E):
        token = x + (pair // TOP_K).to(tl.int64) * w.depth
        sums = tl.sum(_partial_sums(token, w, expert, column, CHUNK, TILE), 1)
        rows, present = weight_rows(w, column, TILE)
        sums = add_bias(sums, w, expert, rows, present)
        if w.parts == 2:
            gate, up = sums.reshape(2, WIDTH).T.split()
        else:
            gate, up = sums, sums
        columns = column + tl.arange(0, WIDTH)
        out = hidden + pair.to(tl.int64) * w.columns + columns
        tl.store(out, ACTIVATE(gate, up), columns < w.columns)


@triton.jit
def _prefetch(
    w: Matrix,
    ids,
    column: tl.tensor,
    budget: tl.tensor,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Ask L2 for the first `budget` bytes of the weights that this program will read."""
    BYTES: tl.constexpr = w.data.dtype.element_ty.primitive_bitwidth // 8
    length = tl.minimum(w.columns - column, TILE.block_n) * w.stride_row * BYTES
    for slot in tl.static_range(TOP_K):
        expert = tl.load(ids + slot)
        asked = tl.where((expert >= 0) & (expert < E), tl.minimum(length, budget), 0)
        budget -= asked
        first = w.data + expert.to(tl.int64) * w.stride_expert + column.to(tl.int64) * w.stride_row
        tl.inline_asm_elementwise(
            """{
            .reg .pred ask;
            mov.u32 $0, %tid.x;
            setp.eq.u32 ask, $0, 0;
            setp.gt.and.s32 ask, $2, 0, ask;
            @ask cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            "=&r,l,r",
            [first.to(tl.int64), asked],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit(do_not_specialize=["tokens", "budget"])
def _down_kernel(
    hidden,
    w: Matrix,
    ids,
    gates,
    out,
    tokens: int,
    budget: int,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, column = tl.program_id(0) % tokens, tl.program_id(0) // tokens * TILE.block_n
    if OVERLAP:  # The ids were complete before the up kernel let this one start.
        _prefetch(w, ids + token * TOP_K, column, budget, E, TOP_K, TILE)
    await_inputs(OVERLAP)
    columns, present = weight_rows(w, column, TILE)
    total = tl.zeros([TILE.block_n, TILE.block_k // CHUNK], tl.float32)
    biases = tl.zeros([TILE.block_n], tl.float32)
    for pair in range(token * TOP_K, token * TOP_K + TOP_K):
        expert, gate = tl.load(ids + pair), tl.load(gates + pair).to(tl.float32)
        if (expert >= 0) & (expert < E):
            row = hidden + tl.cast(pair, tl.int64) * w.depth
            total += gate * _partial_sums(row, w, expert, column, CHUNK, TILE)
            if w.bias is not None:
                biases += gate * add_bias(tl.zeros_like(biases), w, expert, columns, present)
    tl.store(out + token.to(tl.int64) * w.columns + columns, tl.sum(total, 1) + biases, present)


def project_up(x: Tensor, w: Matrix, activation: Activation, call: Call, tile: Tile) -> Tensor:
    """[T, H] -> [T*k, I], in the pairs' order."""
    ids, shape = call.plan.ids, call.shape
    hidden = x.new_empty(ids.numel(), shape.intermediate_size)
    programs = ids.numel() * cdiv(shape.gemm("up").columns, tile.block_n)
    args = (x, w, ids, hidden, ids.numel(), activation.value, *_constants(w, call, tile))
    launch(_up_kernel, (programs,), call.gpu, *args, num_warps=tile.num_warps, num_stages=1)
    return hidden


def project_down(hidden: Tensor, w: Matrix, gates: Tensor, call: Call, tile: Tile) -> Tensor:
    """[T*k, I] -> [T, H], weighted and summed."""
    ids, width = call.plan.ids, call.shape.hidden_size
    out = hidden.new_empty(len(ids), width)
    programs = len(ids) * cdiv(width, tile.block_n)
    budget = int(call.gpu.cache_bytes * _PREFETCHED_SHARE) // programs // 128 * 128
    args = (hidden, w, ids, gates, out, len(ids), budget, *_constants(w, call, tile))
    launch(_down_kernel, (programs,), call.gpu, *args, num_warps=tile.num_warps, num_stages=1)
    return out


def _constants(w: Matrix, call: Call, tile: Tile) -> tuple[object, ...]:
    chunk = 16 * int(w.depth) // (w.data.shape[2] * w.data.element_size())
    chunk = min(chunk, w.block_depth.value or chunk, tile.block_k)
    return call.shape.num_experts, call.shape.top_k, chunk, constants(tile)
