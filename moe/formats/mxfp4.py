"""Weight-only MXFP4: e2m1 codes, and a power of two for each 32 of a row.

A scale is a byte that stands for 2 ** (byte - 127). A tensor-parallel shard whose edge cuts a group
repeats the scales onto a finer one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats import e2m1
from moe.formats.base import Format, Scaling, spread
from moe.formats.device.bits import place_floats
from moe.formats.device.operands import (
    Block,
    Matrix,
    Rows,
    dequantized_product,
    load_activations,
    load_weights,
    weight_rows,
)
from moe.formats.device.scaled import (
    load_groups,
    load_widened,
    microscaled_step,
    scale_groups,
    widening_step,
)
from moe.formats.packing import groups_up_to, magnitudes

GROUP = 32
BIAS = 127


def scale_down(weight: Tensor, largest: float) -> tuple[Tensor, Tensor]:
    """The weight over its scales, and their bytes. Rounding up leaves no weight past `largest`."""
    weight, block = weight.float(), (1, GROUP)
    exponents = (magnitudes(weight, block) / largest).log2().ceil().clamp(1 - BIAS, BIAS)
    scaled = weight / spread(exponents.exp2(), block, *weight.shape)
    return scaled, (exponents + BIAS).to(torch.uint8)


def exponent_scales(scales: Tensor) -> Tensor:
    return (scales.float() - BIAS).exp2()


def _quantize(weight: Tensor) -> dict[str, Tensor]:
    scaled, scales = scale_down(weight, e2m1.LEVELS[-1])
    return {"values": e2m1.encode(scaled), "scales": scales}


def _dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    return e2m1.decode(values) * exponent_scales(scales)


@triton.jit
def _step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """With few rows dequantising sets the pace, so each weight is multiplied once, not twice.

    The codes' bits stand for 2 ** -126 of their values in bf16. A scale has no room for all of that
    factor, so it takes half and the far fewer partial products take the rest.
    """
    if TILE.dot_scaled:
        acc = microscaled_step(acc, a, w, block, k, TILE)
    elif a.data.dtype.element_ty == tl.bfloat16 and TILE.block_k >= 8 * TILE.block_m:
        rows, present = weight_rows(w, block.column, TILE)
        codes = place_floats(load_weights(w, block, k, TILE), 4, 1, tl.bfloat16, w.ptx)
        stored = load_groups(w.scales, w, block.expert, rows, present, k, TILE)
        exponents = tl.minimum(stored.to(tl.int32) + 63, 255)
        scales = (exponents << 7).to(tl.int16).to(tl.bfloat16, bitcast=True)
        weights = scale_groups(codes, scales, w)
        activations = load_activations(a, w, block, k, TILE)
        acc += dequantized_product(activations, weights, None, TILE) * 2.0**63
    else:
        acc = widening_step(acc, a, w, block, k, TILE)
    return acc


MXFP4 = Format(
    "mxfp4",
    4,
    (torch.uint8,),
    load_widened,
    _step,
    widen=e2m1.widen,
    pairs=e2m1.PAIRS,
    widening_cost=2.5,
    block=(1, GROUP),
    scaling=Scaling(
        groups_up_to(GROUP, 2),
        "[E, rows, depth / 32] rounded up, or a finer power of two",
        (torch.uint8,),
    ),
    quantize=_quantize,
    dequantize=_dequantize,
)
