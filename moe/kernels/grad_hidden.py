"""The first step back: the output's gradient through the down weights and the activation.

A routing weight's gradient is <hidden, grad_out . down>, so no expert output is kept. The
activation has a kernel of its own: as the GEMM's epilogue, its five passes over memory would leave
the matrix units waiting.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.activations import IDENTITY, Activation
from moe.formats.base import Projection
from moe.kernels.overlap import await_inputs
from moe.kernels.schedule import PassContext
from moe.kernels.up import project_up
from moe.runtime.launch import cdiv, launch, power_of_two, size
from moe.tiles.tile import Tile

_ELEMENTS, _MOST_COLUMNS = 1024, 256  # of a program's step


class HiddenGradients(NamedTuple):
    saved: Tensor  # [T*k, 2I]: the pre-activation's gradient, in the order of gate_up's rows
    weighted: Tensor  # [T*k, I]: the hidden activations times their routing weights
    topk_weights: Tensor  # [T, k], fp32


@triton.jit(do_not_specialize=["count"])
def _differentiate_kernel(
    saved,
    topk_weights,
    position,
    out: HiddenGradients,
    count: int,
    width: tl.tensor,
    VALUE: tl.constexpr,
    SLOPES: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`out.weighted` comes in holding grad_out . down, and is overwritten."""
    await_inputs(OVERLAP)
    pairs = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    rows = tl.load(position + pairs, pairs < count, -1).to(tl.int64)[:, None]
    weight = tl.load(topk_weights + pairs, pairs < count, 0.0).to(tl.float32)[:, None]
    starts = rows * width * (2 if GATED else 1)
    total = tl.zeros([PAIRS, COLUMNS], tl.float32)
    for column in range(0, width, COLUMNS):
        columns = column + tl.arange(0, COLUMNS)[None, :]
        mask = (rows >= 0) & (columns < width)
        grad = tl.load(out.weighted + rows * width + columns, mask, 0.0).to(tl.float32)
        gate = tl.load(saved + starts + columns, mask, 0.0).to(tl.float32)
        if GATED:
            up = tl.load(saved + starts + width + columns, mask, 0.0).to(tl.float32)
        else:
            up = gate
        hidden = VALUE(gate, up)
        total += grad * hidden
        by_gate, by_up = SLOPES(gate, up)
        grad *= weight
        if INTERLEAVED:
            tl.store(out.saved + starts + 2 * columns, grad * by_gate, mask)
            tl.store(out.saved + starts + 2 * columns + 1, grad * by_up, mask)
        else:
            tl.store(out.saved + starts + columns, grad * by_gate, mask)
            if GATED:
                tl.store(out.saved + starts + width + columns, grad * by_up, mask)
        tl.debug_barrier()  # Another thread may hold a copy of an element that is still to be read.
        tl.store(out.weighted + rows * width + columns, hidden * weight, mask)
    tl.store(out.topk_weights + pairs, tl.sum(total, 1), pairs < count)


def through_down(grad_out: Tensor, down: Projection, context: PassContext, tile: Tile) -> Tensor:
    """[T, H] -> [T*k, I], in the plan's order."""
    return project_up(grad_out, down.transposed(), IDENTITY, context, tile).data


def through_activation(
    grad_hidden: Tensor,
    saved: Tensor,
    topk_weights: Tensor,
    activation: Activation,
    interleaved: bool,
    context: PassContext,
) -> HiddenGradients:
    """The unweighted `grad_hidden` becomes the result's `weighted`."""
    count, width = grad_hidden.shape
    out = HiddenGradients(
        torch.empty_like(saved), grad_hidden, torch.empty_like(topk_weights, dtype=torch.float32)
    )
    columns = min(power_of_two(width), _MOST_COLUMNS)
    pairs = _ELEMENTS // columns
    launch(
        _differentiate_kernel,
        (cdiv(count, pairs),),
        context.gpu,
        *(saved, topk_weights, context.plan.position, out, count, size(width)),
        *(activation.value, activation.slopes, activation.gated, interleaved, pairs, columns),
    )
    return out
