"""The two kernels and their launches. A program takes `block_n` weight rows."""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe.activations import Activation
from moe.formats import fp8
from moe.formats.base import Pairs
from moe.formats.device.operands import Matrix
from moe.formats.device.quads import SPAN
from moe.formats.registry import FORMATS
from moe.kernels.grouped import add_bias
from moe.kernels.hopper.vector.loads import Chunks
from moe.kernels.hopper.vector.products import (
    partial_sums,
    rows_layout,
    thread_numbers,
    total,
)
from moe.kernels.overlap import await_inputs
from moe.kernels.schedule import PassContext
from moe.runtime.launch import cdiv, constants, launch, size
from moe.tiles.tile import Tile


@gluon.jit
def _half_of_rows(TILE: gl.constexpr) -> gl.tensor:
    return gl.arange(0, TILE.block_n // 2, gl.SliceLayout(0, rows_layout(gl.num_warps())))


@gluon.jit
def _for_each_thread(rows: gl.tensor) -> gl.tensor:
    return rows[None, :] + 0 * thread_numbers()


@gluon.jit
def _up_kernel(
    x,
    w: Matrix,
    chunks: Chunks,
    ids,
    hidden,
    ACTIVATE: gl.constexpr,
    experts: gl.tensor,
    TOP_K: gl.constexpr,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """If it is gated, the left rows are gate's and the right ones up's."""
    await_inputs(OVERLAP)
    pair, column = gl.program_id(0), gl.program_id(1) * (TILE.block_n // w.parts)
    expert = gl.load(ids + pair)
    if (expert >= 0) & (expert < experts):
        left = column + _half_of_rows(TILE)
        right = left + (w.columns if w.parts == 2 else TILE.block_n // 2)
        has_left, has_right = left < w.columns, right < w.parts * w.columns
        rows = _for_each_thread(left), _for_each_thread(right)
        token = x + (pair // TOP_K).to(gl.int64) * w.depth
        present = has_left[None, :], has_right[None, :]
        sums = partial_sums(token, w, chunks, expert, True, rows, present, False, TILE)
        of_left = add_bias(total(sums[0]), w, expert, left, has_left)
        of_right = add_bias(total(sums[1]), w, expert, right, has_right)
        out = hidden + pair.to(gl.int64) * w.columns
        if w.parts == 2:
            gl.store(out + left, ACTIVATE(of_left, of_right), has_left)
        else:
            gl.store(out + left, ACTIVATE(of_left, of_left), has_left)
            gl.store(out + right, ACTIVATE(of_right, of_right), has_right)


@gluon.jit
def _down_kernel(
    hidden,
    w: Matrix,
    chunks: Chunks,
    ids,
    topk_weights,
    out,
    experts: gl.tensor,
    TOP_K: gl.constexpr,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """It takes `block_m` of a token's slots at a time, and skips those that are all elsewhere."""
    ALONG_K: gl.constexpr = TILE.block_k // chunks.length
    token, column = gl.program_id(0), gl.program_id(1) * TILE.block_n
    left = column + _half_of_rows(TILE)
    right = left + TILE.block_n // 2
    rows = _for_each_thread(left), _for_each_thread(right)
    present = (left < w.columns)[None, :], (right < w.columns)[None, :]
    of_left = gl.zeros_like(rows[0], dtype=gl.float32)
    of_right = gl.zeros_like(rows[1], dtype=gl.float32)
    for first in range(0, TOP_K, TILE.block_m):
        slots = first + thread_numbers() // ALONG_K
        pairs = token * TOP_K + slots
        chosen = gl.load(ids + pairs, slots < TOP_K, -1)
        here = (chosen >= 0) & (chosen < experts)
        wanted = True
        if TILE.block_m == 1:
            expert = gl.load(ids + token * TOP_K + first)
            wanted = (expert >= 0) & (expert < experts)
        if wanted:
            gates = gl.load(topk_weights + pairs, here, 0.0).to(gl.float32)
            vectors = hidden + pairs.to(gl.int64) * w.depth
            sums = partial_sums(vectors, w, chunks, chosen, here, rows, present, OVERLAP, TILE)
            once = here & (thread_numbers() % ALONG_K < 4)  # A slot's first quad adds its bias.
            of_left += gates * add_bias(sums[0], w, chosen, rows[0], once & present[0])
            of_right += gates * add_bias(sums[1], w, chosen, rows[1], once & present[1])
    await_inputs(OVERLAP)  # The output may be the tokens, which the up kernel is reading.
    row = out + token.to(gl.int64) * w.columns
    gl.store(row + left, total(of_left), left < w.columns)
    gl.store(row + right, total(of_right), right < w.columns)


def project_up(
    x: Tensor, w: Matrix, hidden: Tensor, activation: Activation, context: PassContext, tile: Tile
) -> None:
    ids, shape = context.plan.ids, context.shape
    launch(
        _up_kernel,
        (ids.numel(), cdiv(hidden.shape[1] * w.parts.value, tile.block_n)),
        context.gpu,
        x,
        w,
        _chunks(w, context),
        ids,
        hidden,
        activation.value,
        size(shape.num_experts),
        shape.top_k,
        constants(tile),
        num_warps=tile.num_warps,
        # An SM divides its memory between L1 and shared memory only while it is idle. After an
        # overlapped start, both kernels would keep the small L1 that the router's GEMM leaves.
        launch_pdl=False,
    )


def project_down(
    hidden: Tensor, w: Matrix, topk_weights: Tensor, out: Tensor, context: PassContext, tile: Tile
) -> None:
    ids, shape = context.plan.ids, context.shape
    launch(
        _down_kernel,
        (len(ids), cdiv(shape.hidden_size, tile.block_n)),
        context.gpu,
        hidden,
        w,
        _chunks(w, context),
        ids,
        topk_weights,
        out,
        size(shape.num_experts),
        shape.top_k,
        constants(tile),
        num_warps=tile.num_warps,
    )


def _chunks(w: Matrix, context: PassContext) -> Chunks:
    format, group = FORMATS[context.shape.format], w.block_depth.value
    unpack, pairs, groups = None, format.pairs, cdiv(format.chunk, group) if group else 0
    if pairs is None and format.fp8 is not None and format.fp8.quads is not None:
        unpack, pairs, groups = format.fp8.quads.unpack_runs, fp8.PAIRS, 1 + (group < SPAN)
    widen, gain, by_lane = pairs or Pairs(None, 1.0)
    return Chunks(
        bits=tl.constexpr(format.bits),
        length=tl.constexpr(format.chunk),
        unpack=unpack,
        widen=widen,
        gain=tl.constexpr(gain),
        by_lane=tl.constexpr(by_lane),
        groups=tl.constexpr(groups),
        scales_sums=tl.constexpr(group >= 4 * format.chunk),
    )
