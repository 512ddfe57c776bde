"""A dense product that sums straight along K, so that a row's bits ignore the batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.device.operands import product
from moe.kernels.overlap import await_inputs
from moe.runtime.launch import cdiv, constants, launch, size
from moe.tiles.gpu import Gpu
from moe.tiles.tile import Tile


@triton.jit(do_not_specialize=["tokens"])
def _linear_kernel(
    x,
    weight,
    out,
    tokens: int,
    width: tl.tensor,
    depth: tl.tensor,
    stride_row: tl.tensor,
    stride_depth: tl.tensor,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    column_blocks = (width + TILE.block_n - 1) // TILE.block_n
    first = tl.program_id(0) // column_blocks * TILE.block_m
    if first < tokens:
        rows = (first + tl.arange(0, TILE.block_m)).to(tl.int64)[:, None]
        columns = tl.program_id(0) % column_blocks * TILE.block_n + tl.arange(0, TILE.block_n)
        weight_rows = weight + columns[:, None].to(tl.int64) * stride_row
        acc = tl.zeros([TILE.block_n, TILE.block_m], tl.float32)
        for k in range(0, depth, TILE.block_k):
            depths = k + tl.arange(0, TILE.block_k)[None, :]
            left = tl.load(x + rows * depth + depths, (rows < tokens) & (depths < depth), 0.0)
            mask = (columns < width)[:, None] & (depths < depth)
            right = tl.load(weight_rows + depths.to(tl.int64) * stride_depth, mask, 0.0)
            acc = product(left, right, acc, TILE)
        mask = (rows < tokens) & (columns < width)[None, :]
        tl.store(out + rows * width + columns[None, :], acc.T, mask)


def linear(x: Tensor, weight: Tensor, dtype: torch.dtype, tile: Tile, gpu: Gpu) -> Tensor:
    """Contiguous [T, K] by [N, K] -> [T, N], on a tile that swaps."""
    tokens, (width, depth) = len(x), weight.shape
    out = x.new_empty(tokens, width, dtype=dtype)
    launch(
        _linear_kernel,
        (cdiv(tokens, tile.block_m) * cdiv(width, tile.block_n),),
        gpu,
        x,
        weight,
        out,
        tokens,
        *map(size, (width, depth, *weight.stride())),
        constants(tile),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out
