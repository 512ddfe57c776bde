"""The gradient through quantised weights: [rows, N] x [N, depth], dequantised step by step.

The sum runs across the scales' rows, so each weight is scaled before the product.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe.formats.base import Projection
from moe.formats.device.operands import Matrix, Rows, load_global_scales, load_values, scale_value
from moe.formats.device.scaled import load_groups, scale_groups
from moe.kernels.overlap import await_inputs
from moe.kernels.prepare import prepare
from moe.kernels.schedule import PassContext, Schedule, schedule_of, sorted_rows, split_tile
from moe.kernels.sort import most_blocks
from moe.runtime.launch import cdiv, constants, launch
from moe.tiles.tile import Tile


@triton.jit
def _factors(
    w: Matrix, expert: tl.tensor, first: tl.tensor, column: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A step's scales, zero points and global scales, as stored. 0 stands for what is absent."""
    rows = first + tl.arange(0, TILE.block_n)
    present = rows < w.columns
    scales = load_groups(w.scales, w, expert, rows, present, column, TILE)
    zeros, overall = 0, 0
    if w.zeros is not None:
        zeros = load_groups(w.zeros, w, expert, rows, present, column, TILE)
    if w.global_scales is not None:
        overall = load_global_scales(w, expert, rows[:, None], present[:, None])
    return scales, zeros, overall


@triton.jit(do_not_specialize=["group_m"])
def _through_kernel(
    grad,
    w: Matrix,
    schedule: Schedule,
    out,
    group_m: int,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    DTYPE: tl.constexpr = grad.dtype.element_ty
    row_blocks, column_blocks = (
        tl.load(schedule.blocks),
        (w.depth + TILE.block_k - 1) // TILE.block_k,
    )
    if tl.program_id(0) < row_blocks * column_blocks:
        index, column = split_tile(tl.program_id(0), row_blocks, column_blocks, group_m)
        expert, _first, rows, sources, present = sorted_rows(schedule, index, TILE)
        column *= TILE.block_k
        starts = grad + sources[:, None].to(tl.int64) * w.columns
        acc = tl.zeros([TILE.block_m, TILE.block_k], tl.float32)
        # Triton does not pipeline loads this narrow, so they are read one step ahead.
        stored_scales, zeros, overall = _factors(w, expert, 0, column, TILE)
        for first in range(0, w.columns, TILE.block_n):
            lanes = first + tl.arange(0, TILE.block_n)
            here = tl.full([TILE.block_n], True, tl.int1) if w.even_columns else lanes < w.columns
            left = tl.load(starts + lanes[None, :], present[:, None] & here[None, :], 0.0)
            if w.widen is None:
                weights = w.load(w, expert, lanes, here, column, TILE).to(DTYPE)
            elif w.zeros is None:
                weights = w.widen(load_values(w, expert, lanes, here, column, TILE), None, w, DTYPE)
            else:
                weights = w.widen(
                    load_values(w, expert, lanes, here, column, TILE), zeros, w, DTYPE
                )
            scales = scale_value(stored_scales)
            if w.global_scales is not None:
                scales *= overall
            if tl.bfloat16 == DTYPE:  # fp16 would lose the digits of a small scale.
                scales = scales.to(DTYPE)
            weights = scale_groups(weights, scales, w)
            stored_scales, zeros, overall = _factors(w, expert, first + TILE.block_n, column, TILE)
            acc = tl.dot(left, weights, acc)
        columns = column + tl.arange(0, TILE.block_k)[None, :]
        mask = present[:, None] & (columns < w.depth)
        tl.store(out + rows[:, None].to(tl.int64) * w.depth + columns, acc, mask)


def through_frozen(
    grad: Tensor, weights: Projection, context: PassContext, tile: Tile, gathers: bool
) -> Tensor:
    """Sorted rows [T*k, N], or tokens [T, N] if it `gathers` -> [T*k, depth], on a `widen` tile."""
    _, w = prepare(Rows(grad), weights._replace(bias=None), 1, tile, context.gpu)
    count, (experts, _, depth) = context.plan.ids.numel(), weights.shape
    out = grad.new_empty(count, depth)
    launch(
        _through_kernel,
        (most_blocks(count, experts, tile.block_m) * cdiv(depth, tile.block_k),),
        context.gpu,
        grad,
        w,
        schedule_of(context, tile, gathers),
        out,
        tile.group_m,
        constants(tile),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out
