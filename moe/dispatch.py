"""Runs a pass on the tiles that the look-up picks, or compiles all that it may pick."""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from moe import experts as passes
from moe.activations import ACTIVATIONS
from moe.experts import Experts, Gradients, Routing
from moe.formats.base import Projection
from moe.formats.registry import FORMATS
from moe.kernels.hopper import HopperUnavailableError
from moe.kernels.launch import compile_only
from moe.kernels.sort import sort_thresholds
from moe.kernels.tape import Tape, can_replay_on
from moe.tiles.gpu import Gpu
from moe.tiles.lookup import tiles_for, token_counts
from moe.tiles.tile import Tile, Tiles

_Result = TypeVar("_Result")
_UNSORTED = frozenset({"direct", "vector"})
_broken: set[str] = set()  # kernels that this Triton cannot compile


def forward(x: Tensor, routing: Routing, experts: Experts, saved: Tensor | None = None) -> Tensor:
    def run(tiles: Tiles, gpu: Gpu) -> Tensor:
        tensors = x, *routing, saved, *experts.gate_up[1:], *experts.down[1:]
        if x.is_meta or not can_replay_on(tensors):
            return passes.forward(x, routing, experts, tiles, gpu, saved)
        kinds = tuple(None if t is None else (t.shape, t.dtype) for t in tensors)
        names = experts.down.format.name, experts.activation.name
        tape = _tape(kinds, *names, experts[3:], tiles["up"], tiles["down"], gpu, x.device)
        return tape(tensors)

    return _on_tiles(run, routing, experts, "forward", frozenset() if saved is None else _UNSORTED)


def backward(
    grad_out: Tensor,
    x: Tensor,
    saved: Tensor,
    routing: Routing,
    experts: Experts,
    wanted: frozenset[str],
) -> Gradients:
    def run(tiles: Tiles, gpu: Gpu) -> Gradients:
        return passes.backward(grad_out, x, saved, routing, experts, tiles, gpu, wanted)

    return _on_tiles(run, routing, experts, "backward", frozenset())


def compile_all(
    x: Tensor, routing: Routing, experts: Experts, training: bool, max_tokens: int | None
) -> int:
    """Compile and load the kernels for every token count; return how many there are.

    `x` and `routing` are examples: only their dtypes and last dimensions count.
    """
    device, top_k = experts.down.values.device, routing.ids.shape[1]
    counts = set(token_counts(experts.shape(top_k), Gpu.of(device)))
    counts |= {count + step for count in sort_thresholds(top_k) for step in (-1, 0) if count > 1}
    if max_tokens is not None:
        counts = {min(count, max_tokens) for count in counts}
    with compile_only() as kernels:
        for tokens in sorted(counts):
            rows, ids, gates = (
                torch.empty(tokens, t.shape[1], dtype=t.dtype, device="meta") for t in (x, *routing)
            )
            sized = Routing(ids, gates)
            forward(rows, sized, experts)
            if training:
                saved = passes.empty_saved(rows, sized, experts)
                forward(rows, sized, experts, saved)
                wanted = frozenset(Gradients._fields) - {"gates"}  # That one needs no kernel.
                backward(rows, rows, saved, sized, experts, wanted)
    distinct = {id(kernel): kernel for kernel in kernels}
    with torch.cuda.device(device):
        for kernel in distinct.values():
            kernel._init_handles()  # This builds the launcher, with a C compiler in Triton 3.6.
    return len(distinct)


@lru_cache(maxsize=1024)
def _tape(
    kinds: tuple[Any, ...],
    format: str,
    activation: str,
    settings: tuple[Any, ...],
    up: Tile,
    down: Tile,
    gpu: Gpu,
    device: torch.device,  # A binary is loaded on one device.
) -> Tape:
    """The forward pass for tensors of these shapes and dtypes. All of a model's layers share it."""

    def run(x: Tensor, ids: Tensor, gates: Tensor, saved: Tensor | None, *weights: Any) -> Tensor:
        halves = weights[: len(weights) // 2], weights[len(weights) // 2 :]
        first, second = (Projection(FORMATS[format], *half) for half in halves)
        experts = Experts(first, second, ACTIVATIONS[activation], *settings)
        return passes.forward(x, Routing(ids, gates), experts, {"up": up, "down": down}, gpu, saved)

    return Tape(
        run, [kind and torch.empty(kind[0], dtype=kind[1], device="meta") for kind in kinds]
    )


def _on_tiles(
    run: Callable[[Tiles, Gpu], _Result],
    routing: Routing,
    experts: Experts,
    pass_name: str,
    without: frozenset[str],
) -> _Result:
    device, (tokens, top_k) = experts.down.values.device, routing.ids.shape
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device.
            return _on_tiles(run, routing, experts, pass_name, without)
    gpu, shape = Gpu.of(device), experts.shape(top_k)
    try:
        return run(tiles_for(shape, tokens, gpu, pass_name, without | _broken), gpu)
    except HopperUnavailableError as error:
        _broken.add("hopper")
        warnings.warn(f"{error}; using the portable kernels, which are slower", stacklevel=2)
        return run(tiles_for(shape, tokens, gpu, pass_name, without | _broken), gpu)
