"""Unquantised weights."""

import torch
import triton
import triton.language as tl

from moe.formats.base import Format
from moe.formats.device.operands import (
    Block,
    Matrix,
    Rows,
    load_activations,
    load_values,
    load_weights,
    product,
)


@triton.jit
def _step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    return product(
        load_activations(a, w, block, k, TILE), load_weights(w, block, k, TILE), acc, TILE
    )


BF16 = Format("bf16", 16, (torch.bfloat16,), load_values, _step)
FP16 = Format("fp16", 16, (torch.float16,), load_values, _step)
FP32 = Format("fp32", 32, (torch.float32,), load_values, _step)
