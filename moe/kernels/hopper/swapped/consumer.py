"""A consumer's main loop. An accumulator is [a slab's weight rows, tokens]."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from moe.formats.device.operands import Matrix
from moe.kernels.hopper import pipeline
from moe.kernels.hopper.compat import barrier
from moe.kernels.hopper.matmul import Outputs
from moe.kernels.hopper.pipeline import Ring, mma_layout
from moe.kernels.hopper.swapped.chained import multiply_chained
from moe.kernels.hopper.swapped.epilogue import factors_and_bias, scaled, write
from moe.kernels.hopper.swapped.fp8 import add_fp8_stage
from moe.kernels.hopper.swapped.fragments import load_piece, widen_piece
from moe.kernels.hopper.swapped.stages import (
    PIECE,
    SLAB,
    Extras,
    Storage,
    weight_row,
)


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


@gluon.constexpr_function
def _carries(bits: int, block_m: int) -> bool:
    """Products may run on into the next step, unless ptxas would have to keep their registers."""
    return bits == 16 and block_m >= 128


@gluon.constexpr_function
def _right_line(left: int, parts: int, block_n: int) -> int:
    return left + (block_n // 2 if parts == 2 else SLAB.value)


@gluon.jit
def _multiply_stage(
    w: Matrix,
    storage: Storage,
    ring: Ring,
    extras: Extras,
    step: gl.tensor,
    k: gl.tensor,
    sums: gl.tuple,
    GATHERED: gl.constexpr,
    LEFT: gl.constexpr,
    DEPTH: gl.constexpr,
    TILE: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """Add the first DEPTH of step `k` of the tile that began at `step`."""
    RIGHT: gl.constexpr = _right_line(LEFT, w.parts, TILE.block_n)
    stage, group = pipeline.await_full(ring, step + k), k * TILE.block_k // storage.group
    if GATHERED:  # Threads, and not TMA, wrote the gathered rows.
        fence_async_shared()
    if ring.a.dtype.primitive_bitwidth == 8:
        left, right = add_fp8_stage(
            w, storage, ring, extras, stage, group, sums, LEFT, RIGHT, DEPTH, TILE
        )
    else:
        left, right = _add_stage(
            w, storage, ring, extras, stage, group, step, k, sums, LEFT, RIGHT, DEPTH, TILE
        )
    if not _carries(storage.bits, TILE.block_m):
        barrier()  # One thread releases for all.
        pipeline.release(ring, step + k, True)
    return left, right


@gluon.jit
def _add_stage(
    w: Matrix,
    storage: Storage,
    ring: Ring,
    extras: Extras,
    stage: gl.tensor,
    group: gl.tensor,
    step: gl.tensor,
    k: gl.tensor,
    sums: gl.tuple,
    LEFT: gl.constexpr,
    RIGHT: gl.constexpr,
    DEPTH: gl.constexpr,
    TILE: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """On 16-bit activations, each slab is dequantised while the other is multiplied."""
    CARRIES: gl.constexpr = _carries(storage.bits, TILE.block_m)
    DTYPE: gl.constexpr = ring.a.dtype
    left, right = sums
    of_left, of_right = (), ()
    if storage.early:
        of_left = load_piece(w, storage, ring, extras, stage, group, of_left, LEFT, 0, TILE)
    for at in gl.static_range(0, DEPTH, PIECE):
        tokens = ring.a.index(stage).reshape([TILE.block_m, TILE.block_k]).slice(at, PIECE, 1)
        if not storage.early:
            of_left = load_piece(w, storage, ring, extras, stage, group, of_left, LEFT, at, TILE)
        weights = widen_piece(of_left, storage, at, DTYPE)
        if storage.early:
            of_right = load_piece(w, storage, ring, extras, stage, group, of_right, RIGHT, at, TILE)
        left = _add_product(weights, tokens, left)
        if CARRIES and at == 0:
            pipeline.release(ring, step + k + TILE.num_stages - 1, k > 0)
        if not storage.early:
            of_right = load_piece(w, storage, ring, extras, stage, group, of_right, RIGHT, at, TILE)
        weights = widen_piece(of_right, storage, at, DTYPE)
        if storage.early and at + PIECE < DEPTH:
            of_left = load_piece(
                w, storage, ring, extras, stage, group, of_left, LEFT, at + PIECE, TILE
            )
        right = _add_product(weights, tokens, right)
    if not CARRIES:
        left, right = _finish(left, right)
    return left, right


@gluon.jit
def _multiply(
    w: Matrix,
    storage: Storage,
    ring: Ring,
    extras: Extras,
    step: gl.tensor,
    zeros: gl.tuple,
    GATHERED: gl.constexpr,
    LEFT: gl.constexpr,
    TILE: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """Both slabs' sums over the tile that begins at `step`."""
    steps = (w.depth + TILE.block_k - 1) // TILE.block_k
    sums = zeros, zeros
    for k in range(steps - (storage.last_depth > 0)):
        sums = _multiply_stage(
            w, storage, ring, extras, step, k, sums, GATHERED, LEFT, TILE.block_k, TILE
        )
    if storage.last_depth > 0:
        sums = _multiply_stage(
            w,
            storage,
            ring,
            extras,
            step,
            steps - 1,
            sums,
            GATHERED,
            LEFT,
            storage.last_depth,
            TILE,
        )
    left, right = sums
    if _carries(storage.bits, TILE.block_m):
        left, right = _finish(left, right)
        barrier()
        pipeline.release(ring, step + steps - 1, True)
    return left, right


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
        zeros = (_zeros(TOKENS // 3 * 2), _zeros(TOKENS // 3))
    else:
        zeros = (_zeros(TOKENS),)  # type: ignore[assignment]
    LEFT: gl.constexpr = CONSUMER * 2 * SLAB // w.parts
    RIGHT: gl.constexpr = _right_line(LEFT, w.parts, TILE.block_n)
    left_rows = factors_and_bias(w, storage, expert, column + LEFT, ring.a.dtype)
    right_rows = factors_and_bias(
        w, storage, expert, weight_row(w, column, RIGHT, TILE), ring.a.dtype
    )
    GATHERED: gl.constexpr = ACTIVATE is not None
    if storage.chained:
        slabs = multiply_chained(
            w, storage, ring, extras, step, zeros, GATHERED, (LEFT, RIGHT), TILE
        )
        left, left_rows = slabs[0][0], (left_rows[0] * slabs[0][1], left_rows[1])
        right, right_rows = slabs[1][0], (right_rows[0] * slabs[1][1], right_rows[1])
    else:
        left, right = _multiply(w, storage, ring, extras, step, zeros, GATHERED, LEFT, TILE)
    left = [scaled(acc, left_rows) for acc in left]  # type: ignore[assignment]
    right = [scaled(acc, right_rows) for acc in right]  # type: ignore[assignment]
    write(out, left, right, w, first, end, column + LEFT, staging, ACTIVATE)


@gluon.jit
def consume(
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
