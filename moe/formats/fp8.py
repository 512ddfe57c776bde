"""Block fp8: a scale for each 128 x 128 weights, and for each 1 x 128 activations.

A tensor-parallel shard whose edge cuts a block repeats the scales onto a finer one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.base import (
    Extent,
    Format,
    Fp8Activations,
    Pairs,
    Quads,
    Scaling,
    block_size,
    spread,
)
from moe.formats.device.bits import widen_floats
from moe.formats.device.operands import (
    Block,
    Matrix,
    Rows,
    load_activation_scales,
    load_activations,
    load_scales,
    load_weights,
    per_column,
    per_row,
    product,
    weight_rows,
)
from moe.formats.device.pairs import LIFT, pick_bytes, small_floats
from moe.formats.device.scaled import load_widened, widening_step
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


def _block(rows: int, depth: int, row_blocks: int, column_blocks: int) -> Extent | None:
    block = block_size(rows, row_blocks, BLOCK), block_size(depth, column_blocks, BLOCK)
    return None if 0 in block else block


@triton.jit
def widen_fp8(stored: tl.tensor, zeros: tl.tensor, w: Matrix, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.float16 == DTYPE and stored.dtype == tl.float8e4nv:  # The one fast conversion.
        weights = stored.to(DTYPE)
    else:
        weights = widen_floats(stored, 8, 3, 8 if w.fnuz else 7, DTYPE, w.ptx)
    return weights


@triton.jit
def _widen_pairs(
    words: tl.tuple, lane: tl.tensor, zeros: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    codes = pick_bytes(words[0], words[1], 0x9180 + 0x2222 * lane)
    return small_floats(codes, 8, 3, 7, factors, DTYPE)


@triton.jit
def halved_as_fnuz(codes: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """The bytes of e4m3fn numbers as e4m3fnuz, in which -0 would otherwise be NaN."""
    return tl.where(codes == -128, 0, codes).to(FNUZ, bitcast=True)


@triton.jit
def unscaled_step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The step on fp8 activations for scales that cover whole rows."""
    activations = load_activations(a, w, block, k, TILE)
    weights = load_weights(w, block, k, TILE)
    if weights.dtype.is_int():
        weights = halved_as_fnuz(weights, activations.dtype)
    return product(activations, weights, acc, TILE)


@triton.jit
def _fp8_step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    row_scales = load_activation_scales(a, w, block, k)
    partial = unscaled_step(None, a, w, block, k, TILE)
    return add_block_scaled(acc, partial, row_scales, w, block, k, TILE)


@triton.jit
def add_block_scaled(
    acc: tl.tensor,
    partial: tl.tensor,
    row_scales: tl.tensor,
    w: Matrix,
    block: Block,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`acc` plus a step's `partial` sums, times the activations' and the weights' scales."""
    tl.static_assert(TILE.block_k <= w.block_depth, "one step must stay under one scale")
    if w.parts == 1 and TILE.block_n <= w.block_rows:
        scales = per_row(row_scales * load_scales(w, block.expert, block.column, k, True), TILE)
    elif TILE.specialize and w.even_columns and TILE.block_n <= w.parts * w.block_rows:
        # A thread reads a whole row from tensor memory, and has no room for a scale a column.
        gate = row_scales * load_scales(w, block.expert, block.column, k, True)
        up = row_scales * load_scales(w, block.expert, w.columns + block.column, k, True)
        gates = per_column(tl.arange(0, TILE.block_n) < TILE.block_n // 2, TILE)
        scales = tl.where(gates, per_row(gate, TILE), per_row(up, TILE))
    else:
        rows, present = weight_rows(w, block.column, TILE)
        column_scales = load_scales(w, block.expert, rows, k, present)
        scales = per_row(row_scales, TILE) * per_column(column_scales, TILE)
    return acc + partial * scales


PAIRS = Pairs(_widen_pairs, 2.0**120 / LIFT)
FP8 = Format(
    "fp8",
    8,
    DTYPES,
    load_widened,
    widening_step,
    fp8=Fp8Activations(_fp8_step, quads=Quads(None)),
    widen=widen_fp8,
    pairs=PAIRS,
    widening_cost=2.0,
    block=(BLOCK, BLOCK),
    scaling=Scaling(_block, "[E, rows / 128, depth / 128] rounded up, or a finer power of two"),
    quantize=_quantize,
)
