"""The first step back: the output's gradient through the down weights and the activation.

A routing weight's gradient is <hidden, grad_out . down>, so no expert output is kept. The
activation has a kernel of its own: as the GEMM's epilogue, its five passes over memory would leave
the matrix units waiting.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.inputs import Experts
from moe.kernels.overlap import await_inputs
from moe.kernels.schedule import PassContext
from moe.runtime.launch import cdiv, launch, power_of_two, size

_ELEMENTS, _MOST_COLUMNS = 1024, 256  # These bound what a program takes in one step.


class HiddenGradients(NamedTuple):
    saved: Tensor  # [T*k, 2I]: the pre-activation's gradient, in the order of gate_up's rows
    weighted: Tensor  # [T*k, I]: the hidden activations times their routing weights
    topk_weights: Tensor  # [T, k]


class _DownBias(NamedTuple):
    """A routing weight multiplies it too, so its gradient has the term <bias, grad_out>."""

    bias: Any
    grad_out: Any
    ids: Any
    width: Any
    top_k: Any


@triton.jit
def load_gate_and_up(
    projected,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    width: tl.tensor,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """In fp32, from the pre-activation [rows, 2 * width], or [rows, width] if not gated."""
    gates = projected + rows * width * (2 if GATED else 1) + columns * (2 if INTERLEAVED else 1)
    gate = tl.load(gates, mask, 0.0).to(tl.float32)
    if GATED:
        up = tl.load(gates + (1 if INTERLEAVED else width), mask, 0.0).to(tl.float32)
    else:
        up = gate
    return gate, up


@triton.jit
def _add_bias_terms(
    total: tl.tensor, down: _DownBias, pairs: tl.tensor, present: tl.tensor
) -> tl.tensor:
    biases = down.bias + tl.load(down.ids + pairs, present, 0).to(tl.int64) * down.width
    grads = down.grad_out + (pairs // down.top_k).to(tl.int64) * down.width
    for column in range(0, down.width, total.shape[1]):
        columns = column + tl.arange(0, total.shape[1])[None, :]
        mask = present & (columns < down.width)
        bias = tl.load(biases + columns, mask, 0.0).to(tl.float32)
        total += bias * tl.load(grads + columns, mask, 0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["count"])
def _differentiate_kernel(
    saved,
    topk_weights,
    position,
    down_bias: _DownBias,
    out: HiddenGradients,
    count: int,
    width: tl.tensor,
    VALUE: tl.constexpr,
    SLOPES: tl.constexpr,
    GATED: tl.constexpr,
    SAVED_INTERLEAVED: tl.constexpr,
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
        gate, up = load_gate_and_up(saved, rows, columns, mask, width, GATED, SAVED_INTERLEAVED)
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
    if down_bias is not None:
        total = _add_bias_terms(total, down_bias, pairs[:, None], rows >= 0)
    tl.store(out.topk_weights + pairs, tl.sum(total, 1), pairs < count)


def through_activation(
    grad_hidden: Tensor,
    grad_out: Tensor,
    saved: Tensor,
    topk_weights: Tensor,
    experts: Experts,
    context: PassContext,
) -> HiddenGradients:
    """The unweighted `grad_hidden` becomes the result's `weighted`."""
    (count, width), activation, plan = grad_hidden.shape, experts.activation, context.plan
    out = HiddenGradients(torch.empty_like(saved), grad_hidden, torch.empty_like(topk_weights))
    columns = min(power_of_two(width), _MOST_COLUMNS)
    pairs, bias = _ELEMENTS // columns, None
    if experts.down.bias is not None:
        sizes = size(grad_out.shape[1]), tl.constexpr(context.shape.top_k)
        bias = _DownBias(experts.down.bias.contiguous(), grad_out, plan.ids, *sizes)
    # Under adapters, the pre-activation is saved in the order of the weights' rows.
    orders = experts.interleaved and experts.gate_up_lora is not None, experts.interleaved
    launch(
        _differentiate_kernel,
        (cdiv(count, pairs),),
        context.gpu,
        saved,
        topk_weights,
        plan.position,
        bias,
        out,
        count,
        size(width),
        activation.value,
        activation.slopes,
        activation.gated,
        *orders,
        pairs,
        columns,
    )
    return out
