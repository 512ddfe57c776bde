"""Turns tensors into the operands that a tile's kernel takes."""

import triton.language as tl

from moe.formats.base import Projection
from moe.formats.operands import Matrix, Rows
from moe.kernels.launch import size
from moe.kernels.quantize import quantize_rows
from moe.tiles.gpu import Gpu
from moe.tiles.tile import Tile


def fp8_group(weights: Projection, tile: Tile) -> int:
    """How many activations share a scale under this tile; 0 if they are not quantised."""
    if weights.format.fp8_step is None or tile.widen or tile.kernel == "vector":
        return 0
    return weights.block[1]


def prepare(a: Rows, weights: Projection, parts: int, tile: Tile, gpu: Gpu) -> tuple[Rows, Matrix]:
    """Quantise `a` if the tile needs it so and it is not yet, and describe the weights."""
    group = fp8_group(weights, tile)
    if group and a.scales is None:
        a = quantize_rows(a.data, group, weights.values.dtype, gpu)
    _, rows, depth = weights.shape
    stride_expert, stride_row, stride_depth = weights.values.stride()
    block_rows, block_depth = weights.block
    constant = tl.constexpr
    return a, Matrix(
        weights.values,
        None if weights.scales is None else weights.scales.contiguous(),
        None if weights.bias is None else weights.bias.contiguous(),
        size(stride_expert),
        size(stride_row),
        size(stride_depth),
        size(rows // parts),
        size(depth),
        parts=constant(parts),
        transposed=constant(stride_row == 1 and stride_depth != 1),
        block_rows=constant(block_rows),
        block_depth=constant(block_depth),
        even_columns=constant(rows % tile.block_n == 0),
        even_depth=constant(depth % tile.block_k == 0),
        load=weights.format.load,
        step=weights.format.fp8_step if group else weights.format.step,
    )
