"""A weight's gradient: for each expert, a product that sums over its rows, in their order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.kernels import hopper
from moe.kernels.overlap import await_inputs
from moe.kernels.schedule import PassContext, split_tile
from moe.runtime.launch import cdiv, constants, launch, size
from moe.tiles.tile import Tile


@triton.jit
def _load_rows(
    source, rows: tl.tensor, present: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    mask = present[:, None] & (columns < width)[None, :]
    return tl.load(source + rows[:, None].to(tl.int64) * width + columns[None, :], mask, 0.0)


@triton.jit
def _pairs(order, rows: tl.tensor, end: tl.tensor) -> tl.tensor:
    return rows if order is None else tl.load(order + rows, rows < end, 0)


@triton.jit(do_not_specialize=["group_m"])
def _grad_weight_kernel(
    tokens,
    sorted_rows,
    order,
    offsets,
    out,
    token_width: tl.tensor,
    row_width: tl.tensor,
    stride_token: tl.tensor,
    stride_row: tl.tensor,
    group_m: int,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """block_m cuts the tokens' channels, block_n the sorted rows' channels, block_k the rows."""
    await_inputs(OVERLAP)
    row_blocks = (token_width + TILE.block_m - 1) // TILE.block_m
    column_blocks = (row_width + TILE.block_n - 1) // TILE.block_n
    expert = tl.program_id(0) // (row_blocks * column_blocks)
    i, j = split_tile(
        tl.program_id(0) % (row_blocks * column_blocks), row_blocks, column_blocks, group_m
    )
    token_columns = i * TILE.block_m + tl.arange(0, TILE.block_m)
    row_columns = j * TILE.block_n + tl.arange(0, TILE.block_n)
    first, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)

    acc = tl.zeros([TILE.block_m, TILE.block_n], tl.float32)
    PRECISION: tl.constexpr = "ieee" if tokens.dtype.element_ty == tl.float32 else None
    # Reading the order one step ahead keeps it from taking a stage of the pipeline.
    lanes = tl.arange(0, TILE.block_k)
    pairs = _pairs(order, first + lanes, end)
    for start in range(first, end, TILE.block_k):
        rows = start + lanes
        left = _load_rows(tokens, pairs // TOP_K, rows < end, token_columns, token_width)
        right = _load_rows(sorted_rows, rows, rows < end, row_columns, row_width)
        pairs = _pairs(order, rows + TILE.block_k, end)
        acc = tl.dot(left.T, right, acc, input_precision=PRECISION)

    out += expert.to(tl.int64) * token_width * row_width
    out += token_columns[:, None] * stride_token + row_columns[None, :] * stride_row
    tl.store(out, acc, (token_columns < token_width)[:, None] & (row_columns < row_width)[None, :])


def weight_gradient(
    tokens: Tensor,
    sorted_rows: Tensor,
    tokens_first: bool,
    context: PassContext,
    tile: Tile,
    gathers: bool = True,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`tokens` [T, H], `sorted_rows` [T*k, N] -> [E, H, N] if `tokens_first`, else [E, N, H].

    A portable tile can also give another `dtype`. Unless it `gathers`, `tokens` are sorted rows.
    """
    experts, token_width, row_width = (
        context.shape.num_experts,
        tokens.shape[1],
        sorted_rows.shape[1],
    )
    sizes = (token_width, row_width) if tokens_first else (row_width, token_width)
    out = torch.empty(experts, *sizes, dtype=dtype or tokens.dtype, device=tokens.device)
    if tile.kind.warp_specialized:
        hopper.run("weight_gradient", tokens, sorted_rows, out, tokens_first, context, tile)
        return out
    strides = (row_width, 1) if tokens_first else (1, token_width)
    order, top_k = (context.plan.order, context.shape.top_k) if gathers else (None, 1)
    launch(
        _grad_weight_kernel,
        (experts * cdiv(token_width, tile.block_m) * cdiv(row_width, tile.block_n),),
        context.gpu,
        tokens,
        sorted_rows,
        order,
        context.plan.offsets,
        out,
        *map(size, (token_width, row_width, *strides)),
        tile.group_m,
        top_k,
        constants(tile),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )
    return out
