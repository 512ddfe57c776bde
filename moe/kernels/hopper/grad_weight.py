"""A weight's gradient, warp-specialised: out[e] = left[rows of e].T @ right[rows of e].

One operand is gathered from the tokens; the other is already sorted and comes by TMA.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from moe.kernels.hopper import pipeline
from moe.kernels.hopper.compat import copy_async
from moe.kernels.hopper.descriptors import load_rows, store_rows
from moe.kernels.hopper.pipeline import Ring
from moe.kernels.overlap import await_inputs
from moe.kernels.schedule import split_tile


class Problem(NamedTuple):
    tokens: Any
    order: Any
    offsets: Any
    queue: Any
    height: Any  # of one expert's gradient
    width: Any
    # Constants.
    experts: Any
    top_k: Any
    tokens_first: Any  # the tokens are the left operand


@gluon.jit
def _produce(
    problem: Problem,
    sorted_rows: tma.tensor_descriptor,
    ring: Ring,
    group_m: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    GATHER: gl.constexpr = pipeline.gather_layout(128, 16)
    CHANNELS: gl.constexpr = TILE.block_m if problem.tokens_first else TILE.block_n
    hidden_size = problem.height if problem.tokens_first else problem.width
    gathered = ring.a if problem.tokens_first else ring.b
    loaded = ring.b if problem.tokens_first else ring.a
    row_blocks = (problem.height + TILE.block_m - 1) // TILE.block_m
    column_blocks = (problem.width + TILE.block_n - 1) // TILE.block_n
    lanes = gl.arange(0, TILE.block_k, gl.SliceLayout(1, GATHER))
    tile, step = gl.program_id(0), 0
    while tile < problem.experts * row_blocks * column_blocks:
        expert = tile // (row_blocks * column_blocks)
        row, column = split_tile(
            tile % (row_blocks * column_blocks), row_blocks, column_blocks, group_m
        )
        row, column = row * TILE.block_m, column * TILE.block_n
        channels = gl.arange(0, CHANNELS, gl.SliceLayout(0, GATHER))[None, :]
        channels += row if problem.tokens_first else column
        first, end = gl.load(problem.offsets + expert), gl.load(problem.offsets + expert + 1)
        pairs = gl.load(problem.order + first + lanes, first + lanes < end, -1)
        # An idle expert takes one step of zeros.
        steps = gl.maximum(gl.cdiv(end - first, TILE.block_k), 1)
        pipeline.post_job(ring, step, (expert, row, column, steps))
        for start in range(first, first + steps * TILE.block_k, TILE.block_k):
            ahead = start + TILE.block_k + lanes
            upcoming = gl.load(problem.order + ahead, ahead < end, -1)
            stage = pipeline.await_empty(ring, step)
            arrived = ring.full.index(stage)
            mbarrier.expect(arrived, TILE.block_k * (TILE.block_m + TILE.block_n - CHANNELS) * 2)
            at = column if problem.tokens_first else row
            load_rows(sorted_rows, start, end, at, arrived, loaded.index(stage))
            starts = (pairs // problem.top_k * hidden_size)[:, None]
            mask = (pairs >= 0)[:, None] & (channels < hidden_size)
            copy_async(gathered.index(stage), problem.tokens + (starts + channels), mask)
            async_copy.mbarrier_arrive(arrived, increment_count=False)
            pairs = upcoming
            step += 1
        tile = pipeline.next_tile(problem.queue, problem.experts * row_blocks * column_blocks)
    pipeline.post_end(ring, step, True)


@gluon.jit
def _operands(
    ring: Ring, stage: gl.tensor, HALF: gl.constexpr, TILE: gl.constexpr
) -> tuple[gl.shared_memory_descriptor, ...]:
    ROWS: gl.constexpr = TILE.block_m // 2
    a = ring.a.index(stage).reshape([TILE.block_k, TILE.block_m])
    b = ring.b.index(stage).reshape([TILE.block_k, TILE.block_n])
    return a.slice(HALF * ROWS, ROWS, dim=1).permute((1, 0)), b


@gluon.jit
def _consume(
    out: tma.tensor_descriptor,
    height: gl.tensor,
    ring: Ring,
    staging: gl.shared_memory_descriptor,
    HALF: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    step = 0
    expert, row, column, steps = pipeline.await_job(ring, step)
    while expert >= 0:
        first, end = expert * height + row + HALF * TILE.block_m // 2, (expert + 1) * height
        if first >= end:
            pipeline.skip(ring, step, steps)
        else:
            left, right = pipeline.multiply(ring, step, steps, _operands, HALF, True, TILE)
            store_rows(out, left, first, end, column, staging, 0)
            store_rows(out, right, first, end, column + TILE.block_n // 2, staging, 1)
        step += steps
        expert, row, column, steps = pipeline.await_job(ring, step)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["group_m"])
def grad_weight_kernel(
    problem: Problem,
    sorted_rows: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    group_m: int,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    CHANNELS: gl.constexpr = TILE.block_m if problem.tokens_first else TILE.block_n
    GATHERED: gl.constexpr = [TILE.num_stages, TILE.block_k, CHANNELS]
    gathered = gl.allocate_shared_memory(out.dtype, GATHERED, gl.NVMMASharedLayout(128, 16, 2))
    loaded = pipeline.allocate_blocks(sorted_rows, TILE.num_stages)
    if problem.tokens_first:
        ring = pipeline.make_ring(gathered, loaded, True)
    else:
        ring = pipeline.make_ring(loaded, gathered, True)
    upper, lower = pipeline.allocate_blocks(out, 1), pipeline.allocate_blocks(out, 1)
    await_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_consume, (out, problem.height, ring, upper, 0, TILE)),
            (_consume, (out, problem.height, ring, lower, 1, TILE)),
            (_produce, (problem, sorted_rows, ring, group_m, TILE)),
        ],
        [4, 4],
        [216, 72],
    )
