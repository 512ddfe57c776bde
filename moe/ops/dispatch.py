"""Runs a pass on the tiles that the look-up picks, or compiles all that it may pick."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from moe.inputs import Experts, FlatExperts, Routing, differentiable
from moe.kernels import passes
from moe.kernels.hopper import HopperUnavailableError
from moe.kernels.sort import sort_thresholds
from moe.ops.library import dense, on_device
from moe.ops.replay import replay, top_of_range
from moe.runtime.compile import compile_only, load
from moe.tables.lookup import tiles_for, token_counts
from moe.tiles.frozen import frozen_thresholds, frozen_tiles
from moe.tiles.gpu import Gpu
from moe.tiles.invariant import WITHOUT_MATRIX_UNITS, invariant_tiles
from moe.tiles.kinds import UNSORTED, WARP_SPECIALIZED
from moe.tiles.shape import Shape
from moe.tiles.tile import Tiles

_unbuildable: set[str] = set()  # kernel kinds that this Triton cannot compile
_sort_thresholds = cache(sort_thresholds)


def forward(
    x: Tensor,
    routing: Routing,
    experts: Experts,
    saved: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    adapted = experts.gate_up_lora is not None or experts.down_lora is not None
    without = UNSORTED if adapted or saved is not None else frozenset()

    def choose(shape: Shape, tokens: int, gpu: Gpu) -> Tiles:
        if not experts.batch_invariant:
            return tiles_for(shape, tokens, gpu, "forward", without | _unbuildable)
        barred = without | _unbuildable | WITHOUT_MATRIX_UNITS
        usual = tiles_for(shape, tokens, gpu, "forward", barred)
        return invariant_tiles(usual, shape, tokens, gpu, barred)

    return _run(_forward, (x, *routing, saved, out), experts, choose)


def backward(
    grad_out: Tensor,
    x: Tensor,
    saved: Tensor,
    routing: Routing,
    experts: Experts,
    wanted: tuple[str, ...],
) -> Sequence[Tensor]:
    def choose(shape: Shape, tokens: int, gpu: Gpu) -> Tiles:
        if experts.down.scales is not None:
            return frozen_tiles(shape, tokens, gpu)
        return tiles_for(shape, tokens, gpu, "backward", frozenset(_unbuildable))

    return _run(_backward, (x, *routing, saved, grad_out), experts, choose, wanted)


def run_by_token(launcher: Callable[..., Any], by_token: Sequence[Tensor], fixed: Any) -> Any:
    """`launcher(*by_token, *fixed, gpu)`, for matrices that have a row for each token."""
    device, top = by_token[0].device, top_of_range(len(by_token[0]))
    with on_device(device):
        return replay(launcher, [dense(t) for t in by_token], (*fixed, Gpu.of(device)), top)


def compile_all(
    x: Tensor, routing: Routing, experts: Experts, training: bool, max_tokens: int | None
) -> int:
    """Compile and load the kernels for every token count; return how many there are.

    `x` and `routing` are examples: only their dtypes and last dimensions count.
    """
    device, top_k = experts.down.values.device, routing.ids.shape[1]
    shape = experts.shape(top_k)
    edges = *sort_thresholds(top_k), *frozen_thresholds(shape)
    counts = set(token_counts(shape, Gpu.of(device)))
    counts |= {count + step for count in edges for step in (-1, 0) if count > 1}
    if max_tokens is not None:
        counts = {min(count, max_tokens) for count in counts}
    with compile_only() as kernels:
        for tokens in sorted(counts):
            rows, ids, topk_weights = (
                torch.empty(tokens, t.shape[1], dtype=t.dtype, device="meta") for t in (x, *routing)
            )
            sized = Routing(ids, topk_weights)
            forward(rows, sized, experts)
            if training:
                saved = passes.empty_saved(rows, sized, experts)
                forward(rows, sized, experts, saved)
                wanted = tuple(differentiable(rows, sized, experts))
                backward(rows, rows, saved, sized, experts, wanted)
                if experts.gate_up_lora is not None:  # A first layer's input has no gradient.
                    backward(rows, rows, saved, sized, experts, wanted[1:])
    distinct = {id(kernel): kernel for kernel in kernels}
    with on_device(device):
        for kernel in distinct.values():
            load(kernel)
    return len(distinct)


def _forward(x: Tensor, ids: Tensor, weights: Tensor, saved: Any, out: Any, *rest: Any) -> Tensor:
    tiles, gpu, *flat = rest
    experts = FlatExperts(*flat).unflatten()
    return passes.forward(x, Routing(ids, weights), experts, dict(tiles), gpu, saved, out)


def _backward(
    x: Tensor, ids: Tensor, weights: Tensor, saved: Tensor, grad_out: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    wanted, tiles, gpu, *flat = rest
    inputs = grad_out, x, saved, Routing(ids, weights), FlatExperts(*flat).unflatten()
    return tuple(passes.gradients(*inputs, dict(tiles), gpu, wanted).values())


def _run(
    function: Callable[..., Any],
    by_token: tuple[Any, ...],
    experts: Experts,
    choose: Callable[[Shape, int, Gpu], Tiles],
    *settings: Any,
) -> Any:
    device, (tokens, top_k) = experts.down.values.device, by_token[1].shape
    gpu, shape, top = Gpu.of(device), experts.shape(top_k), top_of_range(tokens)
    for threshold in _sort_thresholds(top_k):  # A range keeps to one kernel of the sort.
        if tokens < threshold <= top:
            top = threshold - 1
    tables = experts.gate_up[2:] + experts.down[2:]  # Launchers copy those that have gaps.
    taped = all(t is None or t.is_contiguous() for t in tables)

    def attempt() -> Any:
        fixed = *settings, tuple(choose(shape, tokens, gpu).items()), gpu, *experts.flatten()
        return replay(function, by_token, fixed, top) if taped else function(*by_token, *fixed)

    with on_device(device):
        try:
            return attempt()
        except HopperUnavailableError as error:
            _unbuildable.update(WARP_SPECIALIZED)
            warnings.warn(f"{error}; using the portable kernels, which are slower", stacklevel=2)
            return attempt()
