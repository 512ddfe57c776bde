"""The expert GEMM, warp-specialised: up with its activation, down, and their two transposes."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from moe.formats.device.operands import Matrix, Rows
from moe.kernels.grouped import add_bias
from moe.kernels.hopper import pipeline
from moe.kernels.hopper.compat import copy_async, tma_load
from moe.kernels.hopper.descriptors import store_rows
from moe.kernels.hopper.fp8 import Scales, allocate_scales, copy_scales, multiply_scaled
from moe.kernels.hopper.pipeline import Ring
from moe.kernels.overlap import await_inputs
from moe.kernels.prefetch import prefetch_sorted
from moe.kernels.quantize import to_fp8
from moe.kernels.schedule import Schedule, split_tile


class Outputs(NamedTuple):
    """Ragged descriptors, but for `scales`. All but the first may be None."""

    rows: Any
    scales: Any  # if `rows` are fp8
    saved_left: Any  # the pre-activation under a tile's left half
    saved_right: Any


@gluon.jit
def row_sources(
    schedule: Schedule, first: gl.tensor, end: gl.tensor, lanes: gl.tensor
) -> gl.tensor:
    """The row of the activations behind each of a block's rows; negative past the end."""
    rows = first + lanes
    if schedule.order is None:
        sources = gl.where(rows < end, rows, -1)
    else:
        absent = -schedule.pairs_per_source
        sources = gl.load(schedule.order + rows, rows < end, absent) // schedule.pairs_per_source
    return sources


@gluon.jit
def _right_row(w: Matrix, column: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """The weight row at which a tile's right half begins."""
    return column + (w.columns if w.parts == 2 else TILE.block_n // 2)


@gluon.jit
def _produce(
    a: Rows,
    w: Matrix,
    a_descriptor: tma.tensor_descriptor,
    w_descriptor: tma.tensor_descriptor,
    schedule: Schedule,
    ring: Ring,
    scales: Scales,
    group_m: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    BITS: gl.constexpr = w_descriptor.dtype.primitive_bitwidth
    GATHER: gl.constexpr = pipeline.gather_layout(TILE.block_k * BITS // 8, BITS)
    COPIES: gl.constexpr = a_descriptor is None or w.scales is not None
    TMA_ROWS: gl.constexpr = TILE.block_n + (0 if a_descriptor is None else TILE.block_m)
    WIDTH: gl.constexpr = TILE.block_n // w.parts
    HALF: gl.constexpr = TILE.block_n // 2
    row_blocks, column_blocks = gl.load(schedule.blocks), (w.columns + WIDTH - 1) // WIDTH
    tile, step = gl.program_id(0), 0
    while tile < row_blocks * column_blocks:
        index, column = split_tile(tile, row_blocks, column_blocks, group_m)
        entry = schedule.blocks + 4 * (1 + index)
        expert, first, end = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        column *= WIDTH
        right = _right_row(w, column, TILE)
        if a_descriptor is None:
            lanes = gl.arange(0, TILE.block_m, gl.SliceLayout(1, GATHER))
            starts = (row_sources(schedule, first, end, lanes) * w.depth)[:, None]
            depths = gl.arange(0, TILE.block_k, gl.SliceLayout(0, GATHER))[None, :]
        if w.scales is not None:
            sources = row_sources(
                schedule, first, end, gl.arange(0, TILE.block_m, pipeline.line_layout(4))
            )
        pipeline.post_job(ring, step, (expert, first, end, column))
        for k in range(0, w.depth, TILE.block_k):
            stage = pipeline.await_empty(ring, step)
            arrived, b = ring.full.index(stage), ring.b.index(stage)
            mbarrier.expect(arrived, TMA_ROWS * TILE.block_k * BITS // 8)
            if w.transposed:
                tma_load(w_descriptor, [expert * w.depth + k, column], arrived, b)
            else:
                base = expert * w.parts * w.columns
                tma_load(w_descriptor, [base + column, k], arrived, b.slice(0, HALF))
                tma_load(w_descriptor, [base + right, k], arrived, b.slice(HALF, HALF))
            if a_descriptor is None:
                copy_async(ring.a.index(stage), a.data + (starts + (depths + k)), starts >= 0)
            else:
                tma_load(a_descriptor, [first, k], arrived, ring.a.index(stage))
            if w.scales is not None:
                copy_scales(scales, stage, a, w, sources, expert, column, right, k)
            if COPIES:
                async_copy.mbarrier_arrive(arrived, increment_count=False)
            step += 1
        tile = pipeline.next_tile(schedule.blocks + 1, row_blocks * column_blocks)
    pipeline.post_end(ring, step, COPIES)


@gluon.jit
def _operands(
    ring: Ring, stage: gl.tensor, HALF: gl.constexpr, TILE: gl.constexpr
) -> tuple[gl.shared_memory_descriptor, ...]:
    ROWS: gl.constexpr = TILE.block_m // 2
    a = ring.a.index(stage).slice(HALF * ROWS, ROWS)
    if ring.b.shape[1] == TILE.block_k:  # Transposed weights; block_n is never this small.
        b = ring.b.index(stage)
    else:
        b = ring.b.index(stage).permute((1, 0))
    return a, b


@gluon.jit
def _biased(acc: gl.tensor, w: Matrix, expert: gl.tensor, row: gl.tensor) -> gl.tensor:
    rows = (row + gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout)))[None, :]
    return add_bias(acc, w, expert, rows, rows < w.parts * w.columns)


@gluon.jit
def _write(
    out: Outputs,
    left: gl.tensor,
    right: gl.tensor,
    w: Matrix,
    first: gl.tensor,
    end: gl.tensor,
    column: gl.tensor,
    staging: gl.shared_memory_descriptor,
    ACTIVATE: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = left.shape[1]
    right_column = column if w.parts == 2 else column + WIDTH
    if out.saved_left is not None:
        store_rows(out.saved_left, left, first, end, column, staging, 0)
        store_rows(out.saved_right, right, first, end, right_column, staging, 1)
    if w.parts == 2:
        hidden = ACTIVATE(left, right)
        if out.scales is not None:
            hidden, scales = to_fp8(hidden, out.rows.dtype)
            rows = first + gl.arange(0, scales.shape[0], scales.type.layout)
            gl.store(out.scales + rows * (w.columns // WIDTH) + column // WIDTH, scales, rows < end)
        store_rows(out.rows, hidden, first, end, column, staging, 0)
    else:
        if ACTIVATE is not None:
            left, right = ACTIVATE(left, left), ACTIVATE(right, right)
        store_rows(out.rows, left, first, end, column, staging, 0)
        store_rows(out.rows, right, first, end, right_column, staging, 1)


@gluon.jit
def _consume(
    w: Matrix,
    out: Outputs,
    ring: Ring,
    scales: Scales,
    staging: gl.shared_memory_descriptor,
    ACTIVATE: gl.constexpr,
    HALF: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    GATHERED: gl.constexpr = ACTIVATE is not None
    step, steps = 0, (w.depth + TILE.block_k - 1) // TILE.block_k
    expert, first, end, column = pipeline.await_job(ring, step)
    while expert >= 0:
        first += HALF * TILE.block_m // 2
        if first >= end:
            pipeline.skip(ring, step, steps)
        else:
            if w.scales is None:
                left, right = pipeline.multiply(ring, step, steps, _operands, HALF, GATHERED, TILE)
            else:
                left, right = multiply_scaled(ring, scales, step, steps, HALF, GATHERED, TILE)
            left = _biased(left, w, expert, column)
            right = _biased(right, w, expert, _right_row(w, column, TILE))
            _write(out, left, right, w, first, end, column, staging, ACTIVATE)
        step += steps
        expert, first, end, column = pipeline.await_job(ring, step)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["group_m", "expected", "early", "sectors"])
def matmul_kernel(
    a: Rows,
    w: Matrix,
    a_descriptor: tma.tensor_descriptor,
    w_descriptor: tma.tensor_descriptor,
    schedule: Schedule,
    out: tma.tensor_descriptor,
    out_scales,
    saved_left: tma.tensor_descriptor,
    saved_right: tma.tensor_descriptor,
    group_m: int,
    expected: int,
    early: int,
    sectors: int,
    ACTIVATE: gl.constexpr,
    BUFFERS: gl.constexpr,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """Without `a_descriptor`, the rows are gathered. BUFFERS: staging buffers a consumer."""
    COPIES: gl.constexpr = a_descriptor is None or a.scales is not None
    A: gl.constexpr = [TILE.num_stages, TILE.block_m, TILE.block_k]
    if w.transposed:
        B: gl.constexpr = [TILE.num_stages, TILE.block_k, TILE.block_n]
    else:
        B: gl.constexpr = [TILE.num_stages, TILE.block_n, TILE.block_k]  # type: ignore[no-redef]
    ring = pipeline.make_ring(
        gl.allocate_shared_memory(w_descriptor.dtype, A, w_descriptor.layout),
        gl.allocate_shared_memory(w_descriptor.dtype, B, w_descriptor.layout),
        COPIES,
    )
    scales = allocate_scales(TILE)
    upper = pipeline.allocate_blocks(out, BUFFERS)
    lower = pipeline.allocate_blocks(out, BUFFERS)
    if gl.program_id(0) < early:
        prefetch_sorted(w, schedule, expected, group_m, sectors, TILE)
    await_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (
                _consume,
                (
                    w,
                    Outputs(out, out_scales, saved_left, saved_right),
                    ring,
                    scales,
                    upper,
                    ACTIVATE,
                    0,
                    TILE,
                ),
            ),
            (
                _consume,
                (
                    w,
                    Outputs(out, out_scales, saved_left, saved_right),
                    ring,
                    scales,
                    lower,
                    ACTIVATE,
                    1,
                    TILE,
                ),
            ),
            (_produce, (a, w, a_descriptor, w_descriptor, schedule, ring, scales, group_m, TILE)),
        ],
        [4, 4 if COPIES else 1],
        [216, 72] if a.scales is None else [232, 40],
    )
