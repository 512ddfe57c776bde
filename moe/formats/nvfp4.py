"""Weight-only NVFP4: e2m1 codes, an e4m3 scale for each 16 of a row, and one fp32 scale over all.

A tensor-parallel shard whose edge cuts a group repeats the scales onto a finer one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats import e2m1
from moe.formats.base import Format, Scaling, spread
from moe.formats.device.bits import constant, place_floats
from moe.formats.device.operands import (
    Block,
    Matrix,
    Rows,
    dequantized_product,
    load_activations,
    load_values,
    load_weights,
    weight_rows,
)
from moe.formats.device.scaled import E4M3_SHORTFALL, load_groups, scale_groups
from moe.formats.fp8 import LARGEST
from moe.formats.packing import groups_up_to, magnitudes

GROUP = 16
_LEAST_SCALE = 2.0**-9


def _quantize(weight: Tensor, parts: int = 1) -> dict[str, Tensor]:
    if type(parts) is not int or parts not in (1, 2) or len(weight) % parts:
        raise ValueError(
            f"parts={parts!r} for {len(weight)} rows: use 1, or 2 to scale gate and up apart"
        )
    weight, block = weight.float(), (1, GROUP)
    # In ModelOpt's order of operations, which gives its bytes.
    sizes, top = magnitudes(weight, block), e2m1.LEVELS[-1]
    overall = (sizes.view(parts, -1).amax(1, keepdim=True) / (top * LARGEST)).clamp_min(1e-30)
    by_row = overall.repeat_interleave(len(weight) // parts, 0)
    wanted = torch.where(sizes > 0, sizes / (top * by_row), 1.0)
    scales = wanted.clamp(_LEAST_SCALE, LARGEST).to(torch.float8_e4m3fn)
    scaled = weight / spread(scales.float() * by_row, block, *weight.shape)
    values = e2m1.encode(scaled, ties_to_even=True)
    return {"values": values, "scales": scales, "global_scales": overall}


def _dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    return e2m1.decode(values) * scales.float()


@triton.jit
def _scaled(
    codes: tl.tensor, stored_scales: tl.tensor, w: Matrix, DTYPE: tl.constexpr
) -> tl.tensor:
    """One exact product a weight: the scale also corrects the codes' exponent bias.

    The largest scale leaves no room for all of that, so the outputs take `E4M3_SHORTFALL`.
    """
    scales = place_floats(stored_scales, 8, 3, DTYPE, 2 if w.ptx > 0 else 0)
    scales *= constant(2.0 ** (DTYPE.exponent_bias - 7), DTYPE)
    scales *= constant(2.0 ** (DTYPE.exponent_bias - 1) / E4M3_SHORTFALL, DTYPE)
    return scale_groups(place_floats(codes, 4, 1, DTYPE, w.ptx), scales, w)


@triton.jit
def _load(
    w: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    scales = load_groups(w.scales, w, expert, rows, present, k, TILE)
    return _scaled(load_values(w, expert, rows, present, k, TILE), scales, w, tl.float16)


@triton.jit
def _step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    rows, present = weight_rows(w, block.column, TILE)
    activations = load_activations(a, w, block, k, TILE)
    codes = load_weights(w, block, k, TILE)
    scales = load_groups(w.scales, w, block.expert, rows, present, k, TILE)
    return dequantized_product(activations, _scaled(codes, scales, w, activations.dtype), acc, TILE)


NVFP4 = Format(
    "nvfp4",
    4,
    (torch.uint8,),
    _load,
    _step,
    widen=e2m1.widen,
    pairs=e2m1.PAIRS,
    widening_cost=2.6,
    block=(1, GROUP),
    scaling=Scaling(
        groups_up_to(GROUP, 2),
        "[E, rows, depth / 16] rounded up, or a finer power of two",
        (torch.float8_e4m3fn,),
        ("global_scales",),
    ),
    quantize=_quantize,
    dequantize=_dequantize,
)
