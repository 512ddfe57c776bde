"""The second GEMM, back to the hidden size."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.base import Projection
from moe.formats.device.operands import Block, Matrix, Rows
from moe.kernels import hopper, vector
from moe.kernels.grouped import grouped_matmul, store_block
from moe.kernels.prepare import prepare
from moe.kernels.schedule import PassContext
from moe.tiles.tile import Tile


class _Store(NamedTuple):
    write: Any
    out: Any


@triton.jit
def _write(epilogue: _Store, acc: tl.tensor, w: Matrix, block: Block, TILE: tl.constexpr) -> None:
    columns = block.column + tl.arange(0, TILE.block_n)
    store_block(epilogue.out, acc, block, columns, w.columns, w.columns)


def project_down(
    hidden: Rows, weights: Projection, dtype: torch.dtype, context: PassContext, tile: Tile
) -> Tensor:
    """[T*k, depth] -> [T*k, H], in the plan's order."""
    a, w = prepare(hidden, weights, 1, tile, context.gpu)
    out = a.data.new_empty(len(a.data), context.shape.hidden_size, dtype=dtype)
    if tile.kind.warp_specialized:
        hopper.run("project_down", a, w, out, context, tile)
    else:
        grouped_matmul(a, w, _Store(_write, out), context, tile, gathers=False)
    return out


def project_and_combine(
    hidden: Rows,
    weights: Projection,
    topk_weights: Tensor,
    context: PassContext,
    tile: Tile,
    out: Tensor | None = None,
) -> Tensor:
    """[T*k, I] -> [T, H] in one launch, for a tile that `combines`."""
    a, w = prepare(hidden, weights, 1, tile, context.gpu)
    if out is None:
        out = a.data.new_empty(len(context.plan.ids), context.shape.hidden_size)
    if tile.kind.gluon:
        hopper.run("project_and_combine", a, w, topk_weights, out, context, tile)
    else:
        vector.project_down(a.data, w, topk_weights, out, context, tile)
    return out
