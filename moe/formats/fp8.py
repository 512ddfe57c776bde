"""Block fp8: a scale for each 128 x 128 weights, and for each 1 x 128 activations.

A tensor-parallel shard whose edge cuts a block repeats the scales onto a finer one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.base import Extent, Format, Scaling, block_size, spread
from moe.formats.operands import (
    Block,
    Matrix,
    Rows,
    load_activations,
    load_scales,
    load_values,
    load_weights,
    per_column,
    per_row,
    product,
    weight_rows,
    widening_step,
)
from moe.formats.packing import magnitudes

DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
BLOCK = 128
LARGEST = 448.0


def quantize_blocks(weight: Tensor, block: Extent) -> dict[str, Tensor]:
    weight = weight.float()
    scales = (magnitudes(weight, block) / LARGEST).clamp_min(1e-30)
    # torch 2.11 casts a value just past the largest to NaN.
    values = (weight / spread(scales, block, *weight.shape)).clamp(-LARGEST, LARGEST)
    return {"values": values.to(torch.float8_e4m3fn), "scales": scales}


def _quantize(weight: Tensor) -> dict[str, Tensor]:
    return quantize_blocks(weight, (BLOCK, BLOCK))


def _block(rows: int, depth: int, down: int, across: int) -> Extent | None:
    block = block_size(rows, down, BLOCK), block_size(depth, across, BLOCK)
    return None if 0 in block else block


@triton.jit
def _fp8_step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    tl.static_assert(TILE.block_k <= a.group, "one step must stay under one scale")
    groups = (w.depth + a.group - 1) // a.group
    row_scales = a.scales + block.sources.to(tl.int64) * groups
    row_scales = tl.load(row_scales + k // a.group, block.present, 0.0)
    partial = product(
        load_activations(a, w, block, k, TILE), load_weights(w, block, k, TILE), None, TILE
    )
    if w.parts == 1 and TILE.block_n <= w.block_rows:
        scales = per_row(row_scales * load_scales(w, block.expert, block.column, k, True), TILE)
    else:
        rows, present = weight_rows(w, block.column, TILE)
        column_scales = load_scales(w, block.expert, rows, k, present)
        scales = per_row(row_scales, TILE) * per_column(column_scales, TILE)
    return acc + partial * scales


FP8 = Format(
    "fp8",
    8,
    DTYPES,
    load_values,
    widening_step,
    fp8_step=_fp8_step,
    block=(BLOCK, BLOCK),
    scaling=Scaling(_block, "[E, rows / 128, depth / 128] rounded up, or a finer power of two"),
    quantize=_quantize,
)
