"""From a consumer's sums, [a slab's weight rows, tokens], to rows in memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from moe.formats.device.operands import Matrix
from moe.kernels.grouped import add_bias
from moe.kernels.hopper.descriptors import free_buffer, send_rows
from moe.kernels.hopper.factors import row_factors
from moe.kernels.hopper.matmul import Outputs
from moe.kernels.hopper.pipeline import mma_layout
from moe.kernels.hopper.swapped.stages import SLAB, Storage


@gluon.jit
def factors_and_bias(
    w: Matrix, storage: Storage, expert: gl.tensor, row: gl.tensor, DTYPE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """What a slab's sums are multiplied by, and what is then added."""
    rows = row + gl.arange(0, SLAB, gl.SliceLayout(1, mma_layout(8, 16)))
    present = rows < w.parts * w.columns
    factors = row_factors(w, expert, rows, present, storage.gain, DTYPE)
    return factors, add_bias(gl.full_like(factors, -0.0), w, expert, rows, present)


@gluon.jit
def scaled(acc: gl.tensor, by_row: gl.tuple) -> gl.tensor:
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
def write(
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
