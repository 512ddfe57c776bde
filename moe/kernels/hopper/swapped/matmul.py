"""The consumers, and the kernel. An accumulator is [a slab's weight rows, tokens]."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from moe.formats.device.operands import Matrix, Rows, load_global_scales, load_scales
from moe.kernels.grouped import add_bias
from moe.kernels.hopper import pipeline
from moe.kernels.hopper.compat import barrier
from moe.kernels.hopper.descriptors import free_buffer, send_rows
from moe.kernels.hopper.matmul import Outputs
from moe.kernels.hopper.pipeline import Ring, mma_layout
from moe.kernels.hopper.swapped.fragments import weights_at
from moe.kernels.hopper.swapped.stages import (
    PIECE,
    SLAB,
    Extras,
    Storage,
    Table,
    produce,
    weight_row,
)
from moe.kernels.overlap import await_inputs
from moe.kernels.prefetch import prefetch_sorted
from moe.kernels.schedule import Schedule


@gluon.jit
def _zeros(TOKENS: gl.constexpr) -> gl.tensor:
    return gl.zeros([SLAB, TOKENS], gl.float32, mma_layout(TOKENS, 16))


@gluon.jit
def _start(
    weights: gl.tensor, tokens: gl.shared_memory_descriptor, acc: gl.tensor, FIRST: gl.constexpr
) -> gl.tensor:
    if isinstance(weights, gl.tensor):
        OPERAND: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
        weights = gl.convert_layout(weights, OPERAND, assert_trivial=True)
    operand = tokens.slice(FIRST, acc.shape[1]).permute((1, 0))
    return warpgroup_mma(weights, operand, warpgroup_mma_init(acc), is_async=True)


@gluon.jit
def _add_product(
    weights: gl.tensor, tokens: gl.shared_memory_descriptor, accs: gl.tuple
) -> gl.tuple:
    """Start one slab's product, and wait for the other's, whose registers are then free."""
    first = _start(weights, tokens, accs[0], 0)
    if len(accs) == 1:
        running = (warpgroup_mma_wait(1, [first]),)
    else:
        running = warpgroup_mma_wait(2, [first, _start(weights, tokens, accs[1], accs[0].shape[1])])
    return running


@gluon.jit
def _finish(left: gl.tuple, right: gl.tuple) -> tuple[gl.tuple, gl.tuple]:
    done = warpgroup_mma_wait(0, left + right)
    return done[: len(left)], done[len(left) :]


@gluon.jit
def _row_factors(
    w: Matrix, storage: Storage, expert: gl.tensor, row: gl.tensor, DTYPE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """What a slab's sums are multiplied by, and what is then added."""
    rows = row + gl.arange(0, SLAB, gl.SliceLayout(1, mma_layout(8, 16)))
    present = rows < w.parts * w.columns
    factors = gl.full_like(rows, storage.gain if gl.bfloat16 == DTYPE else 1.0, dtype=gl.float32)
    if w.scales is not None and w.block_depth == 0:
        factors *= load_scales(w, expert, rows, 0, present)
    if w.global_scales is not None:
        factors *= load_global_scales(w, expert, rows, present)
    return factors, add_bias(gl.full_like(factors, -0.0), w, expert, rows, present)


@gluon.jit
def _scaled(acc: gl.tensor, by_row: gl.tuple) -> gl.tensor:
    ROWS: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    factors = gl.convert_layout(by_row[0], ROWS, assert_trivial=True)[:, None]
    return acc * factors + gl.convert_layout(by_row[1], ROWS, assert_trivial=True)[:, None]


@gluon.jit
def _store(
    descriptor: tma.tensor_descriptor,
    values: gl.tuple,
    first: gl.tensor,
    end: gl.tensor,
    column: gl.tensor,
    staging: gl.shared_memory_descriptor,
    SIDE: gl.constexpr,
) -> None:
    buffer = free_buffer(staging, SIDE)
    rows = buffer.reshape([buffer.shape[2], SLAB])
    for index in gl.static_range(len(values)):
        part = rows.slice(index * values[0].shape[1], values[index].shape[1])
        part.store(values[index].to(descriptor.dtype).permute(1, 0))
    send_rows(descriptor, buffer, first, end, column)


@gluon.jit
def _write(
    out: Outputs,
    left: gl.tuple,
    right: gl.tuple,
    w: Matrix,
    first: gl.tensor,
    end: gl.tensor,
    column: gl.tensor,
    staging: gl.shared_memory_descriptor,
    ACTIVATE: gl.constexpr,
) -> None:
    right_column = column if w.parts == 2 else column + SLAB
    if out.saved_left is not None:
        _store(out.saved_left, left, first, end, column, staging, 0)
        _store(out.saved_right, right, first, end, right_column, staging, 1)
    if w.parts == 2:
        hidden = (ACTIVATE(left[0], right[0]),)
        if len(left) == 2:
            hidden += (ACTIVATE(left[1], right[1]),)  # type: ignore[assignment]
        _store(out.rows, hidden, first, end, column, staging, 0)
    else:
        if ACTIVATE is not None:
            left = [ACTIVATE(values, values) for values in left]
            right = [ACTIVATE(values, values) for values in right]
        _store(out.rows, left, first, end, column, staging, 0)
        _store(out.rows, right, first, end, right_column, staging, 1)


@gluon.jit
def _compute(
    w: Matrix,
    storage: Storage,
    out: Outputs,
    ring: Ring,
    extras: Extras,
    staging: gl.shared_memory_descriptor,
    step: gl.tensor,
    job: gl.tuple,
    ACTIVATE: gl.constexpr,
    CONSUMER: gl.constexpr,
    TOKENS: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """One tile, on its first TOKENS rows: a power of two, or one and a half times one."""
    expert, first, end, column = job
    if TOKENS % 3 == 0:
        left = (_zeros(TOKENS // 3 * 2), _zeros(TOKENS // 3))
    else:
        left = (_zeros(TOKENS),)  # type: ignore[assignment]
    right = left
    # Products may run on into the next step, unless ptxas would have to keep their registers.
    CARRIES: gl.constexpr = storage.widen is None and TILE.block_m >= 128
    LEFT: gl.constexpr = CONSUMER * 2 * SLAB // w.parts
    RIGHT: gl.constexpr = LEFT + (TILE.block_n // 2 if w.parts == 2 else SLAB)
    left_rows = _row_factors(w, storage, expert, column + LEFT, ring.a.dtype)
    right_rows = _row_factors(w, storage, expert, weight_row(w, column, RIGHT, TILE), ring.a.dtype)
    steps = (w.depth + TILE.block_k - 1) // TILE.block_k
    for k in range(steps):
        stage, group = pipeline.await_full(ring, step + k), k * TILE.block_k // storage.group
        if ACTIVATE is not None:  # Threads, and not TMA, wrote the gathered rows.
            fence_async_shared()
        for at in gl.static_range(0, TILE.block_k, PIECE):
            tokens = ring.a.index(stage).reshape([TILE.block_m, TILE.block_k]).slice(at, PIECE, 1)
            weights = weights_at(w, storage, ring, extras, stage, group, LEFT, at, TILE)
            left = _add_product(weights, tokens, left)
            if CARRIES and at == 0:
                pipeline.release(ring, step + k + TILE.num_stages - 1, k > 0)
            weights = weights_at(w, storage, ring, extras, stage, group, RIGHT, at, TILE)
            right = _add_product(weights, tokens, right)
        if not CARRIES:
            left, right = _finish(left, right)
            barrier()  # One thread releases for all.
            pipeline.release(ring, step + k, True)
    if CARRIES:
        left, right = _finish(left, right)
        barrier()
        pipeline.release(ring, step + steps - 1, True)
    left = [_scaled(acc, left_rows) for acc in left]  # type: ignore[assignment]
    right = [_scaled(acc, right_rows) for acc in right]  # type: ignore[assignment]
    _write(out, left, right, w, first, end, column + LEFT, staging, ACTIVATE)


@gluon.jit
def _consume(
    w: Matrix,
    storage: Storage,
    out: Outputs,
    ring: Ring,
    extras: Extras,
    staging: gl.shared_memory_descriptor,
    ACTIVATE: gl.constexpr,
    CONSUMER: gl.constexpr,
    HEIGHTS: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    step, steps = 0, (w.depth + TILE.block_k - 1) // TILE.block_k
    job = pipeline.await_job(ring, step)
    while job[0] >= 0:
        rows = gl.minimum(job[2] - job[1], TILE.block_m)
        if CONSUMER > 0:
            if job[3] + 2 * SLAB // w.parts >= w.columns:
                pipeline.skip(ring, step, steps)
                rows = 0
        for i in gl.static_range(1, len(HEIGHTS)):
            if (rows > HEIGHTS[i - 1]) & (rows <= HEIGHTS[i]):
                _compute(
                    w,
                    storage,
                    out,
                    ring,
                    extras,
                    staging,
                    step,
                    job,
                    ACTIVATE,
                    CONSUMER,
                    HEIGHTS[i],
                    TILE,
                )
        step += steps
        job = pipeline.await_job(ring, step)
    tma.store_wait(0)


@gluon.jit
def _allocate_slabs(
    descriptor: tma.tensor_descriptor, TILE: gl.constexpr
) -> gl.shared_memory_descriptor:
    if descriptor is None:
        slabs = pipeline.allocate_lines(gl.int32, 1, 1)
    else:
        slabs = pipeline.allocate_blocks(descriptor, TILE.num_stages)
    return slabs


@gluon.jit
def _allocate_table(table: Table, TILE: gl.constexpr) -> gl.shared_memory_descriptor:
    if table is None:
        lines = pipeline.allocate_lines(gl.int32, 1, 1)
    else:
        lines = pipeline.allocate_lines(gl.int32, TILE.num_stages * table.copies, TILE.block_n)
    return lines


@gluon.jit(do_not_specialize=["group_m", "run", "expected", "early", "sectors"])
def swapped_kernel(
    a: Rows,
    w: Matrix,
    storage: Storage,
    a_descriptor: tma.tensor_descriptor,
    w_descriptor: tma.tensor_descriptor,
    rest_descriptor: tma.tensor_descriptor,
    schedule: Schedule,
    out: tma.tensor_descriptor,
    saved_left: tma.tensor_descriptor,
    saved_right: tma.tensor_descriptor,
    group_m: int,
    run: int,
    expected: int,
    early: int,
    sectors: int,
    ACTIVATE: gl.constexpr,
    BUFFERS: gl.constexpr,
    HEIGHTS: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    PRODUCER_REGISTERS: gl.constexpr,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """HEIGHTS: 0, then the row counts that have code of their own."""
    COPIES: gl.constexpr = (
        a_descriptor is None or storage.scales is not None or storage.zeros is not None
    )
    if a_descriptor is None:
        SHAPE: gl.constexpr = [TILE.num_stages, TILE.block_m, TILE.block_k]
        tokens = gl.allocate_shared_memory(out.dtype, SHAPE, gl.NVMMASharedLayout(128, 16, 2))
    else:
        tokens = pipeline.allocate_blocks(a_descriptor, TILE.num_stages)
    ring = pipeline.make_ring(
        tokens, _allocate_slabs(w_descriptor, TILE), COPIES, TILE.block_n // 128
    )
    extras = Extras(
        _allocate_slabs(rest_descriptor, TILE),
        _allocate_table(storage.scales, TILE),
        _allocate_table(storage.zeros, TILE),
    )
    staging = pipeline.allocate_blocks(out, BUFFERS)
    if gl.program_id(0) < early:
        prefetch_sorted(w, schedule, expected, group_m, sectors, TILE, run)
    await_inputs(OVERLAP)
    # Triton 3.6 turns the constants in a tuple into tensors if the tuple is given a name.
    if TILE.block_n == 128:
        gl.warp_specialize(
            [
                (
                    _consume,
                    (
                        w,
                        storage,
                        Outputs(out, None, saved_left, saved_right),
                        ring,
                        extras,
                        staging,
                        ACTIVATE,
                        0,
                        HEIGHTS,
                        TILE,
                    ),
                ),
                (
                    produce,
                    (
                        a,
                        w,
                        storage,
                        a_descriptor,
                        w_descriptor,
                        rest_descriptor,
                        schedule,
                        ring,
                        extras,
                        group_m,
                        run,
                        TILE,
                    ),
                ),
            ],
            [4 if COPIES else 1],
            [PRODUCER_REGISTERS],
        )
    else:
        second = pipeline.allocate_blocks(out, BUFFERS)
        gl.warp_specialize(
            [
                (
                    _consume,
                    (
                        w,
                        storage,
                        Outputs(out, None, saved_left, saved_right),
                        ring,
                        extras,
                        staging,
                        ACTIVATE,
                        0,
                        HEIGHTS,
                        TILE,
                    ),
                ),
                (
                    _consume,
                    (
                        w,
                        storage,
                        Outputs(out, None, saved_left, saved_right),
                        ring,
                        extras,
                        second,
                        ACTIVATE,
                        1,
                        HEIGHTS,
                        TILE,
                    ),
                ),
                (
                    produce,
                    (
                        a,
                        w,
                        storage,
                        a_descriptor,
                        w_descriptor,
                        rest_descriptor,
                        schedule,
                        ring,
                        extras,
                        group_m,
                        run,
                        TILE,
                    ),
                ),
            ],
            [4, 4 if COPIES else 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
        )
