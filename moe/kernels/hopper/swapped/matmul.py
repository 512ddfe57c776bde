"""The kernel: its shared memory, and who does what."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from moe.formats.device.operands import Matrix, Rows
from moe.kernels.hopper import pipeline
from moe.kernels.hopper.matmul import Outputs
from moe.kernels.hopper.swapped.consumer import consume
from moe.kernels.hopper.swapped.stages import Extras, Storage, Table, produce
from moe.kernels.overlap import await_inputs
from moe.kernels.prefetch import prefetch_sorted
from moe.kernels.schedule import Schedule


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
        SHAPE: gl.constexpr = [TILE.num_stages, TILE.block_n // table.rows, table.copies]
        lines = gl.allocate_shared_memory(gl.int32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    return lines


@gluon.jit
def _allocate_token_scales(a: Rows, TILE: gl.constexpr) -> gl.shared_memory_descriptor:
    if a.scales is None:
        lines = pipeline.allocate_lines(gl.float32, 1, 1)
    else:
        COUNT: gl.constexpr = TILE.num_stages * TILE.block_k // a.group
        lines = pipeline.allocate_lines(gl.float32, COUNT, TILE.block_m)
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
    COPIES: gl.constexpr = storage.copies
    if a_descriptor is None:
        SHAPE: gl.constexpr = [TILE.num_stages, TILE.block_m, TILE.block_k]
        DTYPE: gl.constexpr = a.data.dtype.element_ty
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth, 2)
        tokens = gl.allocate_shared_memory(DTYPE, SHAPE, LAYOUT)
    else:
        tokens = pipeline.allocate_blocks(a_descriptor, TILE.num_stages)
    ring = pipeline.make_ring(
        tokens, _allocate_slabs(w_descriptor, TILE), COPIES, TILE.block_n // 128
    )
    extras = Extras(
        _allocate_slabs(rest_descriptor, TILE),
        _allocate_table(storage.scales, TILE),
        _allocate_table(storage.zeros, TILE),
        _allocate_token_scales(a, TILE),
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
                    consume,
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
                    consume,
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
                    consume,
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
