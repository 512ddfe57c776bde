"""The first GEMM: gather the tokens, project them up, activate."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.activations import Activation
from moe.formats.base import Projection
from moe.formats.device.operands import Block, Matrix, Rows
from moe.kernels import hopper, vector
from moe.kernels.grouped import grouped_matmul, store_block
from moe.kernels.prepare import prepare
from moe.kernels.quantize import fp8_rows, to_fp8
from moe.kernels.schedule import PassContext
from moe.tiles.tile import Tile


class _Activate(NamedTuple):
    write: Any
    hidden: Any  # Rows
    saved: Any  # the pre-activation, gate columns first; or None
    value: Any
    interleaved: Any  # constant: the weight rows alternate gate, up


@triton.jit
def _write(
    epilogue: _Activate, acc: tl.tensor, w: Matrix, block: Block, TILE: tl.constexpr
) -> None:
    hidden, width, column = epilogue.hidden, w.columns, block.column
    GATED: tl.constexpr = w.parts == 2 or epilogue.interleaved
    WIDTH: tl.constexpr = TILE.block_n // 2 if GATED else TILE.block_n
    if epilogue.interleaved:
        gate, up = acc.reshape(TILE.block_m, WIDTH, 2).split()
        width, column = width // 2, column // 2
    elif GATED:
        gate, up = acc.reshape(TILE.block_m, 2, WIDTH).permute(0, 2, 1).split()
    else:
        gate, up = acc, acc
    columns = column + tl.arange(0, WIDTH)
    if epilogue.saved is not None:
        store_block(epilogue.saved, gate, block, columns, width, 2 * width if GATED else width)
        if GATED:
            store_block(epilogue.saved + width, up, block, columns, width, 2 * width)
    values = epilogue.value(gate, up)
    if hidden.scales is not None:
        values, scales = to_fp8(values, hidden.data.dtype.element_ty)
        first = hidden.scales + block.rows.to(tl.int64) * ((width + WIDTH - 1) // WIDTH)
        tl.store(first + column // WIDTH, scales, block.present)
    store_block(hidden.data, values, block, columns, width, width)


def project_up(
    x: Tensor,
    weights: Projection,
    activation: Activation,
    context: PassContext,
    tile: Tile,
    *,
    interleaved: bool = False,
    group: int = 0,
    saved: Tensor | None = None,
    out: Tensor | None = None,
    fp8: Rows | None = None,
) -> Rows:
    """[T, H] -> [T*k, I], in the plan's order, also writing the pre-activation to `saved`.

    The result is quantised if the next GEMM wants a `group` as wide as this tile. Otherwise a
    tile that sorts can write it to `out`. `fp8` is `x`, if that is already quantised for the tile.
    """
    parts = 2 if activation.gated and not interleaved else 1
    a, w = prepare(fp8 or Rows(x), weights, parts, tile, context.gpu)
    quantizes = tile.kind.matrix_units and group == tile.block_n // (1 + activation.gated)
    if tile.kind.warp_specialized:  # It stages one type of output, and half a tile at a time.
        quantizes &= activation.gated and saved is None and not tile.kind.swapped
    dtype: torch.dtype = context.gpu.fp8_dtype if quantizes else x.dtype
    sizes = context.plan.ids.numel(), context.shape.intermediate_size
    values = x.new_empty(sizes, dtype=dtype) if out is None else out
    hidden = fp8_rows(values, group) if quantizes else Rows(values)
    if tile.kind.gluon:
        hopper.run("project_up", a, w, hidden, saved, activation, context, tile)
    elif not tile.kind.matrix_units:
        vector.project_up(x, w, values, activation, context, tile)
    else:
        epilogue = _Activate(_write, hidden, saved, activation.value, tl.constexpr(interleaved))
        grouped_matmul(a, w, epilogue, context, tile, gathers=True)
    return hidden
