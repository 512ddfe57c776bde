"""fp8 with one scale an expert, or one for its gate rows and one for its up rows.

Activations take the static `input_scale` if there is one, and else a scale for each token.
"""

import math

import torch
from torch import Tensor

from moe.formats.base import Extent, Format, Fp8Activations, Scaling
from moe.formats.device.scaled import load_widened, widening_step
from moe.formats.fp8 import DTYPES, PAIRS, quantize_blocks, unscaled_step, widen_fp8


def _quantize(
    weight: Tensor, parts: int = 1, input_scale: float | Tensor | None = None
) -> dict[str, Tensor]:
    if type(parts) is not int or parts not in (1, 2) or len(weight) % parts:
        raise ValueError(f"parts={parts!r} with {len(weight)} rows: use 1, or 2 for equal halves")
    tensors = quantize_blocks(weight, (len(weight) // parts, 0))
    if input_scale is None:
        return tensors
    scale = torch.as_tensor(input_scale, dtype=torch.float32, device="cpu").detach()
    if scale.numel() != 1 or not 0 < float(scale) < math.inf:
        raise ValueError(f"input_scale={input_scale}: pass one positive number")
    return tensors | {"input_scale": scale.reshape(()).to(weight.device)}


def _block(rows: int, depth: int, row_blocks: int, column_blocks: int) -> Extent | None:
    return (
        (0, 0) if column_blocks == 1 and row_blocks in (1, 2) and rows % row_blocks == 0 else None
    )


FP8_TENSOR = Format(
    "fp8_tensor",
    8,
    DTYPES,
    load_widened,
    widening_step,
    fp8=Fp8Activations(unscaled_step),
    widen=widen_fp8,
    pairs=PAIRS,
    widening_cost=2.0,
    block=(0, 0),
    scaling=Scaling(
        _block, "[E, 1, 1], or [E, 2, 1] for two halves of the rows", optional=("input_scale",)
    ),
    quantize=_quantize,
)
