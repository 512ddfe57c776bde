"""TMA descriptors, and the device functions that address the ragged kind."""

from functools import cache
from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moe.kernels.hopper.compat import barrier, tma_load, tma_store

_FAR = gl.constexpr(2**30)


@cache
def shared_layout(columns: int, element_size: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(min(columns * element_size, 128), 8 * element_size, rank)


def plain(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Blocks [rows, columns] of a contiguous tensor whose leading dimensions count as one."""
    width = matrix.shape[-1]
    layout = shared_layout(columns, matrix.element_size(), 2)
    return TensorDescriptor(
        matrix, [matrix.numel() // width, width], [width, 1], [rows, columns], layout
    )


def by_part(weights: Tensor, parts: int, rows: int, columns: int) -> TensorDescriptor:
    """Blocks of contiguous weights that take their `rows` evenly from each of an expert's parts."""
    experts, height, width = weights.shape
    shape, block = [experts * parts, height // parts, width], [parts, rows // parts, columns]
    layout = shared_layout(columns, weights.element_size(), 3)
    return TensorDescriptor(weights, shape, [height // parts * width, width, 1], block, layout)


def ragged(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Blocks [rows, columns] that the hardware cuts off after any number of rows.

    Index (FAR, end, FAR - i) is row `end - i`, and TMA clips at i = 0, so a block covers no row of
    the next expert. The first index takes FAR rows off the address, by overflowing it. A base that
    lay so far before the buffer would do the same, but a load that is clipped still faults on it.
    """
    stride, far = matrix.stride(0), _FAR.value
    shape = [far + 1, len(matrix) + 1, far, matrix.shape[1]]
    strides = [2**64 // far - stride, stride, stride, 1]
    layout = shared_layout(columns, matrix.element_size(), 4)
    return TensorDescriptor(matrix, shape, strides, [1, 1, rows, columns], layout)


@gluon.jit
def _ragged_index(
    descriptor: tma.tensor_descriptor, first: gl.tensor, end: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    count = gl.minimum(end - first, descriptor.block_shape[2])
    return first + count, _FAR - count


@gluon.jit
def load_rows(
    descriptor: tma.tensor_descriptor,
    first: gl.tensor,
    end: gl.tensor,
    column: gl.tensor,
    arrived: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """Start loading a ragged block; rows from `end` on are zeros."""
    outer, inner = _ragged_index(descriptor, first, end)
    tma_load(descriptor, [_FAR, outer, inner, column], arrived, buffer)


@gluon.jit
def store_rows(
    descriptor: tma.tensor_descriptor,
    values: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    column: gl.tensor,
    staging: gl.shared_memory_descriptor,
    PIECE: gl.constexpr,
) -> None:
    """Start storing `values` to the rows below `end`, through the staging buffer for `PIECE`.

    The write drains while the next tile is multiplied.
    """
    values = values.to(descriptor.dtype)
    buffer = free_buffer(staging, PIECE)
    buffer.reshape(values.shape).store(values)
    send_rows(descriptor, buffer, first, end, column)


@gluon.jit
def free_buffer(
    staging: gl.shared_memory_descriptor, PIECE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The staging buffer for `PIECE`, once what it held has left."""
    tma.store_wait(staging.shape[0] - 1)
    barrier()
    return staging.index(PIECE % staging.shape[0])


@gluon.jit
def send_rows(
    descriptor: tma.tensor_descriptor,
    buffer: gl.shared_memory_descriptor,
    first: gl.tensor,
    end: gl.tensor,
    column: gl.tensor,
) -> None:
    fence_async_shared()
    barrier()
    outer, inner = _ragged_index(descriptor, first, end)
    tma_store(descriptor, [_FAR, outer, inner, column], buffer)
