"""Weight-only MXFP4: e2m1 codes, and a power of two for each 32 of a row.

A scale is a byte that stands for 2 ** (byte - 127). A tensor-parallel shard whose edge cuts a group
repeats the scales onto a finer one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.base import Extent, Format, Scaling, block_size, spread
from moe.formats.device.bits import place_bits, widen_floats
from moe.formats.device.operands import (
    Block,
    Matrix,
    Rows,
    load_activations,
    load_weights,
    product,
    weight_rows,
)
from moe.formats.device.scaled import load_groups, load_widened, scale_groups, widening_step
from moe.formats.packing import magnitudes, pack_nibbles, unpack_nibbles

GROUP = 32
BIAS = 127
LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # Codes 8 to 15 are their negatives.


def _quantize(weight: Tensor) -> dict[str, Tensor]:
    weight, block = weight.float(), (1, GROUP)
    # Rounding the exponent up leaves no weight past the largest level.
    exponents = (magnitudes(weight, block) / LEVELS[-1]).log2().ceil().clamp(1 - BIAS, BIAS)
    scaled = weight.abs() / spread(exponents.exp2(), block, *weight.shape)
    levels = weight.new_tensor(LEVELS)
    codes = torch.bucketize(scaled.contiguous(), (levels[1:] + levels[:-1]) / 2) + 8 * (weight < 0)
    return {"values": pack_nibbles(codes), "scales": (exponents + BIAS).to(torch.uint8)}


def _dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    levels = values.new_tensor((*LEVELS, *(-level for level in LEVELS)), dtype=torch.float32)
    return levels[unpack_nibbles(values).int()] * (scales.float() - BIAS).exp2()


def _block(rows: int, depth: int, row_blocks: int, column_blocks: int) -> Extent | None:
    group = block_size(depth, column_blocks, GROUP)
    return (1, group) if row_blocks == rows and group > 1 else None


@triton.jit
def _widen(stored: tl.tensor, zeros: tl.tensor, w: Matrix, DTYPE: tl.constexpr) -> tl.tensor:
    return widen_floats(stored, 4, 1, 1, DTYPE, w.ptx)


@triton.jit
def _step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """With few rows, unpacking sets the pace, so one product a weight replaces the usual two.

    The codes' bits stand for 2 ** -126 of their values in bf16. A scale has no room for all of that
    factor, so it takes half and the far fewer partial products take the rest.
    """
    if a.data.dtype.element_ty == tl.bfloat16 and TILE.block_k >= 8 * TILE.block_m:
        rows, present = weight_rows(w, block.column, TILE)
        codes = place_bits(load_weights(w, block, k, TILE), 4, 6, 0x81C0, 0, tl.bfloat16, w.ptx)
        stored = load_groups(w.scales, w, block.expert, rows, present, k, TILE)
        exponents = tl.minimum(stored.to(tl.int32) + 63, 255)
        scales = (exponents << 7).to(tl.int16).to(tl.bfloat16, bitcast=True)
        weights = scale_groups(codes, scales, w)
        acc += product(load_activations(a, w, block, k, TILE), weights, None, TILE) * 2.0**63
    else:
        acc = widening_step(acc, a, w, block, k, TILE)
    return acc


MXFP4 = Format(
    "mxfp4",
    4,
    (torch.uint8,),
    load_widened,
    _step,
    widen=_widen,
    widening_cost=2.5,
    block=(1, GROUP),
    scaling=Scaling(
        _block, "[E, rows, depth / 32] rounded up, or a finer power of two", (torch.uint8,)
    ),
    quantize=_quantize,
    dequantize=_dequantize,
)
