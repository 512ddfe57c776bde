"""Descriptors and launches for the Hopper kernels."""

import triton.language as tl
from torch import Tensor

from moe.activations import Activation
from moe.formats.device.operands import Matrix, Rows
from moe.kernels.hopper.descriptors import plain, ragged
from moe.kernels.hopper.grad_weight import Problem, grad_weight_kernel
from moe.kernels.hopper.matmul import matmul_kernel
from moe.kernels.hopper.swapped import launcher as swapped
from moe.kernels.hopper.vector import kernels as vector
from moe.kernels.prefetch import prefetch_sizes
from moe.kernels.schedule import PassContext, schedule_of
from moe.runtime.launch import constants, launch, size
from moe.tiles.kinds.hopper import STAGING_BYTES
from moe.tiles.tile import Tile


def project_up(
    a: Rows,
    w: Matrix,
    hidden: Rows,
    saved: Tensor | None,
    activation: Activation,
    context: PassContext,
    tile: Tile,
) -> None:
    if not tile.kind.matrix_units:
        return vector.project_up(a.data, w, hidden.data, activation, context, tile)
    piece, width = _piece(tile), hidden.data.shape[1]
    halves = (None, None) if saved is None else (saved[:, :width], saved[:, -width:])
    if tile.kind.swapped:
        return swapped.multiply(a, w, hidden.data, halves, activation.value, context, tile)
    launch(
        matmul_kernel,
        (context.gpu.multiprocessors,),
        context.gpu,
        a,
        w,
        None,
        _weights(w, tile),
        schedule_of(context, tile, gathers=True),
        ragged(hidden.data, *piece),
        hidden.scales,
        *(half if half is None else ragged(half, *piece) for half in halves),
        tile.group_m,
        *prefetch_sizes(w, context, tile, gathers=True),
        activation.value,
        1,
        constants(tile),
    )


def project_down(a: Rows, w: Matrix, out: Tensor, context: PassContext, tile: Tile) -> None:
    if tile.kind.swapped:
        return swapped.multiply(a, w, out, (None, None), None, context, tile)
    # With room for both halves of a tile, a consumer need not wait for the first to leave.
    ring = (tile.block_m + tile.block_n) * tile.block_k * a.data.element_size() * tile.num_stages
    buffers = 2 if context.gpu.shared_memory - ring > 2 * STAGING_BYTES + 4096 else 1
    launch(
        matmul_kernel,
        (context.gpu.multiprocessors,),
        context.gpu,
        a,
        w,
        plain(a.data, tile.block_m, tile.block_k),
        _weights(w, tile),
        schedule_of(context, tile, gathers=False),
        ragged(out, *_piece(tile)),
        None,
        None,
        None,
        tile.group_m,
        *prefetch_sizes(w, context, tile, gathers=False),
        None,
        buffers,
        constants(tile),
    )


def project_and_combine(
    a: Rows, w: Matrix, topk_weights: Tensor, out: Tensor, context: PassContext, tile: Tile
) -> None:
    vector.project_down(a.data, w, topk_weights, out, context, tile)


def weight_gradient(
    tokens: Tensor,
    sorted_rows: Tensor,
    out: Tensor,
    tokens_first: bool,
    context: PassContext,
    tile: Tile,
) -> None:
    plan, (experts, height, width) = context.plan, out.shape
    assert plan.blocks is not None
    queue = next(iter(plan.blocks.values()))[1:]
    fixed = map(tl.constexpr, (experts, context.shape.top_k, tokens_first))
    launch(
        grad_weight_kernel,
        (context.gpu.multiprocessors,),
        context.gpu,
        Problem(tokens, plan.order, plan.offsets, queue, size(height), size(width), *fixed),
        ragged(sorted_rows, tile.block_k, tile.block_n if tokens_first else tile.block_m),
        ragged(out.view(-1, width), *_piece(tile)),
        tile.group_m,
        constants(tile),
    )


def _piece(tile: Tile) -> tuple[int, int]:
    """What a consumer stores at a time: the left or right half of its rows."""
    return tile.block_m // 2, tile.block_n // 2


def _weights(w: Matrix, tile: Tile) -> object:
    if w.transposed.value:
        return plain(w.data.transpose(1, 2), tile.block_k, tile.block_n)
    return plain(w.data, tile.block_n // 2, tile.block_k)
