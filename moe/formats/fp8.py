"""Block fp8: a scale for each 128 x 128 weights, and for each 1 x 128 activations.

A tensor-parallel shard whose edge cuts a block repeats the scales onto a finer one.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.base import Format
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

BLOCK = 128
LARGEST = 448.0


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    experts, rows, depth = weight.shape
    values = weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn)
    scales = weight.new_empty(experts, -(-rows // BLOCK), -(-depth // BLOCK), dtype=torch.float32)
    for expert in range(experts):
        padded = F.pad(weight[expert].float(), (0, -depth % BLOCK, 0, -rows % BLOCK))
        blocks = padded.view(-1, BLOCK, scales.shape[2], BLOCK)
        scale = (blocks.abs().amax((1, 3), keepdim=True) / LARGEST).clamp_min(1e-30)
        # torch 2.11 casts a value just past the largest to NaN.
        scaled = (blocks / scale).clamp(-LARGEST, LARGEST).view_as(padded)
        values[expert], scales[expert] = scaled[:rows, :depth], scale[:, 0, :, 0]
    return values, scales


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
    (torch.float8_e4m3fn, torch.float8_e4m3fnuz),
    load_values,
    widening_step,
    fp8_step=_fp8_step,
    block=(BLOCK, BLOCK),
    quantize=_quantize,
)
