"""Low-rank adapters: rows go through one factor, and through the other onto a GEMM's output.

The gradient for the rows is the same product, with the factors transposed and exchanged.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moe.activations import Activation
from moe.inputs import LoRA
from moe.kernels.grad_hidden import load_gate_and_up
from moe.kernels.grad_weight import weight_gradient
from moe.kernels.overlap import await_inputs
from moe.kernels.schedule import PassContext
from moe.kernels.sort import most_blocks
from moe.runtime.launch import cdiv, launch, power_of_two, size
from moe.tiles.tile import Tile

_ROWS = 32  # A program takes this many rows, at any token count.
_MOST_RANKS = 64  # A program takes this much of the rank at a time.
_ACTIVATED = 4, 256  # A program activates this many rows and columns.


class _Factor(NamedTuple):
    """[E, rank, channels]."""

    data: Any
    channels: Any
    stride_expert: Any
    stride_rank: Any
    stride_channel: Any


@triton.jit
def _load_factor(
    factor: _Factor, expert: tl.tensor, ranks: tl.tensor, channels: tl.tensor, RANK: tl.constexpr
) -> tl.tensor:
    first = factor.data + expert.to(tl.int64) * factor.stride_expert
    first += ranks.to(tl.int64)[:, None] * factor.stride_rank
    mask = (ranks < RANK)[:, None] & (channels < factor.channels)
    return tl.load(first + channels.to(tl.int64) * factor.stride_channel, mask, 0.0)


@triton.jit(do_not_specialize=["block_m"])
def _low_rank_kernel(
    source,
    shrink: _Factor,
    expand: _Factor,
    narrow,
    target,
    blocks,
    order,
    block_m: int,
    scale,
    RANK: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    DTYPE: tl.constexpr = source.dtype.element_ty
    PRECISION: tl.constexpr = "ieee" if tl.float32 == DTYPE else None
    pieces = tl.cdiv(block_m, ROWS)
    index = tl.program_id(0) // pieces
    entry, listed = blocks + 4 * (1 + index), index < tl.load(blocks)
    expert, first = tl.load(entry, listed, 0), tl.load(entry + 1, listed, 0)
    end = tl.minimum(tl.load(entry + 2, listed, 0), first + block_m)
    first += tl.program_id(0) % pieces * ROWS
    if first < end:
        rows = first + tl.arange(0, ROWS)
        sources = rows if order is None else tl.load(order + rows, rows < end, 0) // TOP_K
        present = (rows < end)[:, None]
        starts = source + sources.to(tl.int64)[:, None] * shrink.channels
        for first_rank in range(0, RANK, RANKS):
            ranks = first_rank + tl.arange(0, RANKS)
            acc = tl.zeros([ROWS, RANKS], tl.float32)
            for k in tl.range(0, shrink.channels, STEP, num_stages=3):
                depths = k + tl.arange(0, STEP)[None, :]
                values = tl.load(starts + depths, present & (depths < shrink.channels), 0.0)
                a = _load_factor(shrink, expert, ranks, depths, RANK).to(DTYPE)
                acc = tl.dot(values, a.T, acc, input_precision=PRECISION)
            low = (acc * scale).to(DTYPE)
            if narrow is not None:
                places = narrow + rows.to(tl.int64)[:, None] * RANK + ranks[None, :]
                tl.store(places, low, present & (ranks < RANK)[None, :])
            if target is not None:
                outputs = target + rows.to(tl.int64)[:, None] * expand.channels
                for n in tl.range(0, expand.channels, STEP, num_stages=3):
                    columns = n + tl.arange(0, STEP)[None, :]
                    mask = present & (columns < expand.channels)
                    b = _load_factor(expand, expert, ranks, columns, RANK).to(DTYPE)
                    total = tl.load(outputs + columns, mask, 0.0).to(tl.float32)
                    total += tl.dot(low, b, input_precision=PRECISION)
                    tl.store(outputs + columns, total, mask)
                if RANK > RANKS:
                    tl.debug_barrier()  # The next ranks add to what other threads have written.


@triton.jit(do_not_specialize=["count"])
def _activate_kernel(
    projected,
    hidden,
    count: int,
    width: tl.tensor,
    VALUE: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    column_blocks = (width + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // column_blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(0) % column_blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (rows < count) & (columns < width)
    gate, up = load_gate_and_up(projected, rows, columns, mask, width, GATED, INTERLEAVED)
    tl.store(hidden + rows * width + columns, VALUE(gate, up), mask)


def add_low_rank(
    source: Tensor, lora: LoRA, target: Tensor, context: PassContext, gathers: bool
) -> None:
    """Add the adapters' term to `target` [T*k, rows]. `source` holds tokens if it `gathers`."""
    _multiply(source, lora, None, target, context, gathers)


def through_low_rank(
    grad: Tensor, lora: LoRA, grad_source: Tensor | None, context: PassContext, gathers: bool
) -> Tensor:
    """Add the adapters' term to `grad_source` [T*k, depth]; return the gradient at the rank.

    `grad` holds tokens if it `gathers`.
    """
    narrow = grad.new_empty(context.plan.ids.numel(), lora.a.shape[1])
    _multiply(grad, LoRA(lora.b.mT, lora.a.mT, lora.scale), narrow, grad_source, context, gathers)
    return narrow


def a_gradient(
    source: Tensor, grad_narrow: Tensor, lora: LoRA, context: PassContext, gathers: bool
) -> Tensor:
    tile = _gradient_tile(source, lora)
    return weight_gradient(source, grad_narrow, False, context, tile, gathers, lora.a.dtype)


def b_gradient(
    source: Tensor, grad: Tensor, lora: LoRA, context: PassContext, gathers: bool
) -> Tensor:
    """Of `source` and `grad`, one holds tokens: `source` if it `gathers`."""
    narrow = source.new_empty(context.plan.ids.numel(), lora.a.shape[1])
    _multiply(source, lora, narrow, None, context, gathers)
    tile = _gradient_tile(source, lora)
    return weight_gradient(grad, narrow, True, context, tile, not gathers, lora.b.dtype)


def activate(
    projected: Tensor, activation: Activation, interleaved: bool, context: PassContext
) -> Tensor:
    """[T*k, 2I] -> [T*k, I], where the adapters come between the GEMM and its activation."""
    count, width = len(projected), context.shape.intermediate_size
    hidden, (rows, columns) = projected.new_empty(count, width), _ACTIVATED
    launch(
        _activate_kernel,
        (cdiv(count, rows) * cdiv(width, columns),),
        context.gpu,
        projected,
        hidden,
        count,
        size(width),
        activation.value,
        activation.gated,
        interleaved,
        *_ACTIVATED,
    )
    return hidden


def _multiply(
    source: Tensor,
    lora: LoRA,
    narrow: Tensor | None,
    target: Tensor | None,
    context: PassContext,
    gathers: bool,
) -> None:
    plan, (experts, rank, _) = context.plan, lora.a.shape
    assert plan.blocks is not None
    block_m, ranks = max(plan.blocks), _ranks(lora)
    shrink, expand = (
        _Factor(factor, *map(size, (factor.shape[2], *factor.stride())))
        for factor in (lora.a, lora.b.mT)
    )
    step = 128 if ranks <= 32 and source.element_size() == 2 else 64
    launch(
        _low_rank_kernel,
        (most_blocks(plan.ids.numel(), experts, block_m) * cdiv(block_m, _ROWS),),
        context.gpu,
        source,
        shrink,
        expand,
        narrow,
        target,
        plan.blocks[block_m],
        plan.order if gathers else None,
        block_m,
        float(lora.scale),
        rank,
        context.shape.top_k,
        _ROWS,
        ranks,
        step,
    )


def _ranks(lora: LoRA) -> int:
    """A matrix instruction takes at least 16."""
    return min(max(power_of_two(lora.a.shape[1]), 16), _MOST_RANKS)


def _gradient_tile(source: Tensor, lora: LoRA) -> Tile:
    return Tile(128, _ranks(lora), 128 // source.element_size(), 8)
