"""The ring of shared-memory stages between one producer and two consumer warp groups.

The producer draws tiles from a queue, posts each tile's job with its first stage, and fills one
stage a step. Each consumer multiplies half the tile's rows. `step` counts stages since the launch.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from moe.kernels.hopper.compat import barrier

JOB_FIELDS = gl.constexpr(4)  # The first is negative when there is no more work.


class Ring(NamedTuple):
    a: Any
    b: Any
    full: Any
    empty: Any
    jobs: Any


@gluon.constexpr_function
def mma_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def gather_layout(row_bytes: int, bits: int) -> gl.BlockedLayout:
    """16 bytes a thread, and at most 128 of one row a warp, so that a thread holds few rows."""
    column_blocks = min(row_bytes, 128) // 16
    return gl.BlockedLayout([1, 128 // bits], [32 // column_blocks, column_blocks], [4, 1], [1, 0])


@gluon.constexpr_function
def line_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.constexpr_function
def _counted(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def allocate_lines(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, LENGTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [COUNT, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def allocate_blocks(
    descriptor: tma.tensor_descriptor, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Room for COUNT of a descriptor's blocks."""
    SHAPE: gl.constexpr = _counted(COUNT, descriptor.block_shape)
    return gl.allocate_shared_memory(descriptor.dtype, SHAPE, descriptor.layout)


@gluon.jit
def make_ring(
    a: gl.shared_memory_descriptor,
    b: gl.shared_memory_descriptor,
    COPIES: gl.constexpr,
    CONSUMERS: gl.constexpr = 2,
) -> Ring:
    """COPIES: whether the producer's 128 threads copy data themselves, beside TMA."""
    STAGES: gl.constexpr = a.shape[0]
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=129 if COPIES else 1)
        mbarrier.init(empty.index(stage), count=CONSUMERS)
    fence_async_shared()
    return Ring(a, b, full, empty, allocate_lines(gl.int32, STAGES * JOB_FIELDS, 1))


@gluon.jit
def next_tile(queue, tiles: gl.tensor) -> gl.tensor:
    """Draw a tile, having finished one. The last draw resets the queue for the next launch."""
    ticket = gl.atomic_add(queue, 1, sem="relaxed")
    gl.store(queue, 0, ticket == tiles - 1)
    return gl.num_programs(0) + ticket


@gluon.jit
def await_empty(ring: Ring, step: gl.tensor) -> gl.tensor:
    STAGES: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.empty.index(step % STAGES), (step // STAGES & 1) ^ 1)
    return step % STAGES


@gluon.jit
def await_full(ring: Ring, step: gl.tensor) -> gl.tensor:
    STAGES: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.full.index(step % STAGES), step // STAGES & 1)
    return step % STAGES


@gluon.jit
def release(ring: Ring, step: gl.tensor, really: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(step % ring.full.shape[0]), pred=really)


@gluon.jit
def post_job(ring: Ring, step: gl.tensor, job: gl.tuple) -> None:
    stage = await_empty(ring, step)
    for field in gl.static_range(len(job)):
        value = gl.full([1], job[field], gl.int32, line_layout(gl.num_warps()))
        ring.jobs.index(stage * JOB_FIELDS + field).store(value)
    barrier()


@gluon.jit
def post_end(ring: Ring, step: gl.tensor, COPIES: gl.constexpr) -> None:
    post_job(ring, step, (-1,))
    arrived = ring.full.index(step % ring.full.shape[0])
    mbarrier.arrive(arrived)
    if COPIES:
        async_copy.mbarrier_arrive(arrived, increment_count=False)
        await_full(ring, step)  # No thread may exit with an arrival outstanding.


@gluon.jit
def _field(ring: Ring, index: gl.tensor) -> gl.tensor:
    return gl.max(ring.jobs.index(index).load(line_layout(4)), 0)


@gluon.jit
def await_job(ring: Ring, step: gl.tensor) -> tuple[gl.tensor, ...]:
    at = await_full(ring, step) * JOB_FIELDS
    return _field(ring, at), _field(ring, at + 1), _field(ring, at + 2), _field(ring, at + 3)


@gluon.jit
def skip(ring: Ring, step: gl.tensor, steps: gl.tensor) -> None:
    """Let a tile's stages pass, for a consumer whose half has no rows."""
    for passing in range(step, step + steps):
        await_full(ring, passing)
        barrier()  # One thread releases for all, so none may still be waiting.
        release(ring, passing, True)


@gluon.jit
def halves(acc: gl.tensor, BITS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The left and right columns. Nothing moves between threads."""
    WIDTH: gl.constexpr = acc.shape[1] // 2
    left, right = acc.reshape([acc.shape[0], 2, WIDTH]).permute([0, 2, 1]).split()
    return (
        gl.convert_layout(left, mma_layout(WIDTH, BITS), assert_trivial=True),
        gl.convert_layout(right, mma_layout(WIDTH, BITS), assert_trivial=True),
    )


@gluon.jit
def multiply(
    ring: Ring,
    step: gl.tensor,
    steps: gl.tensor,
    OPERANDS: gl.constexpr,
    HALF: gl.constexpr,
    FENCE: gl.constexpr,
    TILE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """One consumer's 16-bit product, as its left and right columns.

    `OPERANDS(ring, stage, HALF, TILE)` gives a stage as [block_m / 2, block_k] and
    [block_k, block_n]. FENCE is needed if threads, and not only TMA, wrote it.
    """
    zeros = gl.zeros([TILE.block_m // 2, TILE.block_n], gl.float32, mma_layout(TILE.block_n, 16))
    acc = warpgroup_mma_init(zeros)
    for current in range(step, step + steps):
        a, b = OPERANDS(ring, await_full(ring, current), HALF, TILE)
        if FENCE:
            fence_async_shared()
        acc = warpgroup_mma(a, b, acc, is_async=True)
        acc = warpgroup_mma_init(warpgroup_mma_wait(1, [acc]))
        release(ring, current + ring.full.shape[0] - 1, current > step)
    total = warpgroup_mma_wait(0, [acc])
    release(ring, step + steps - 1, True)
    return halves(total, 16)
