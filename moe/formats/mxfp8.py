"""Weight-only MXFP8: e4m3 values, and a power of two for each 32 of a row, stored as in MXFP4."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.base import Format, Scaling
from moe.formats.device.operands import Block, Matrix, Rows
from moe.formats.device.scaled import load_widened, microscaled_step, widening_step
from moe.formats.fp8 import LARGEST, PAIRS, widen_fp8
from moe.formats.mxfp4 import GROUP, exponent_scales, scale_down
from moe.formats.packing import groups_up_to


def _quantize(weight: Tensor) -> dict[str, Tensor]:
    scaled, scales = scale_down(weight, LARGEST)
    return {"values": scaled.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn), "scales": scales}


def _dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    return values.float() * exponent_scales(scales)


@triton.jit
def _step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    if TILE.dot_scaled:
        acc = microscaled_step(acc, a, w, block, k, TILE)
    else:
        acc = widening_step(acc, a, w, block, k, TILE)
    return acc


MXFP8 = Format(
    "mxfp8",
    8,
    (torch.float8_e4m3fn,),
    load_widened,
    _step,
    widen=widen_fp8,
    pairs=PAIRS,
    widening_cost=2.3,
    block=(1, GROUP),
    scaling=Scaling(
        groups_up_to(GROUP, 1),
        "[E, rows, depth / 32] rounded up, or a finer power of two",
        (torch.uint8,),
    ),
    quantize=_quantize,
    dequantize=_dequantize,
)
