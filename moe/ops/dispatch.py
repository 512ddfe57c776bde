"""Runs a pass on the tiles that the look-up picks, or compiles all that it may pick."""

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from moe.inputs import Experts, Gradients, Routing, Settings
from moe.kernels import passes
from moe.kernels.hopper import HopperUnavailableError
from moe.kernels.sort import sort_thresholds
from moe.ops.library import on_device
from moe.runtime.compile import compile_only, load
from moe.runtime.tape import Tape, can_replay_on
from moe.tables.lookup import tiles_for, token_counts
from moe.tiles.gpu import Gpu
from moe.tiles.kinds import UNSORTED, WARP_SPECIALIZED
from moe.tiles.tile import Tile, Tiles

_Result = TypeVar("_Result")
_unbuildable: set[str] = set()  # kernel kinds that this Triton cannot compile
_replaying = True  # until Triton's launcher refuses a tape's arguments


def forward(x: Tensor, routing: Routing, experts: Experts, saved: Tensor | None = None) -> Tensor:
    def run(tiles: Tiles, gpu: Gpu) -> Tensor:
        weights, settings = experts.flatten()
        tensors = x, *routing, saved, *weights
        if x.is_meta or not _replaying or not can_replay_on(tensors):
            return passes.forward(x, routing, experts, tiles, gpu, saved)
        layouts = tuple(None if t is None else (t.shape, t.dtype) for t in tensors)
        try:
            return _tape(layouts, settings, tiles["up"], tiles["down"], gpu, x.device)(tensors)
        except (TypeError, AttributeError) as error:
            # A fault of the pass itself raises again here.
            out = passes.forward(x, routing, experts, tiles, gpu, saved)
            _stop_replaying(error)
            return out

    return _on_tiles(run, routing, experts, "forward", frozenset() if saved is None else UNSORTED)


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
            rows, ids, topk_weights = (
                torch.empty(tokens, t.shape[1], dtype=t.dtype, device="meta") for t in (x, *routing)
            )
            sized = Routing(ids, topk_weights)
            forward(rows, sized, experts)
            if training:
                saved = passes.empty_saved(rows, sized, experts)
                forward(rows, sized, experts, saved)
                wanted = frozenset(Gradients._fields) - {
                    "topk_weights"
                }  # That one needs no kernel.
                backward(rows, rows, saved, sized, experts, wanted)
    distinct = {id(kernel): kernel for kernel in kernels}
    with on_device(device):
        for kernel in distinct.values():
            load(kernel)
    return len(distinct)


@lru_cache(maxsize=1024)
def _tape(
    layouts: tuple[Any, ...],
    settings: Settings,
    up: Tile,
    down: Tile,
    gpu: Gpu,
    device: torch.device,  # A binary is loaded on one device.
) -> Tape:
    """The forward pass for tensors of these shapes and dtypes. All of a model's layers share it."""

    def run(x: Tensor, ids: Tensor, topk_weights: Tensor, saved: Any, *weights: Any) -> Tensor:
        routing, experts = Routing(ids, topk_weights), Experts.unflatten(weights, settings)
        return passes.forward(x, routing, experts, {"up": up, "down": down}, gpu, saved)

    return Tape(run, [it and torch.empty(it[0], dtype=it[1], device="meta") for it in layouts])


def _stop_replaying(error: Exception) -> None:
    global _replaying
    _replaying = False
    warnings.warn(
        f"Triton {triton.__version__}'s launcher does not take recorded launches ({error}); "
        "launching directly, which takes the host longer",
        stacklevel=2,
    )


def _on_tiles(
    run: Callable[[Tiles, Gpu], _Result],
    routing: Routing,
    experts: Experts,
    pass_name: str,
    without: frozenset[str],
) -> _Result:
    device, (tokens, top_k) = experts.down.values.device, routing.ids.shape
    gpu, shape = Gpu.of(device), experts.shape(top_k)
    with on_device(device):
        try:
            return run(tiles_for(shape, tokens, gpu, pass_name, without | _unbuildable), gpu)
        except HopperUnavailableError as error:
            _unbuildable.update(WARP_SPECIALIZED)
            warnings.warn(f"{error}; using the portable kernels, which are slower", stacklevel=2)
            return run(tiles_for(shape, tokens, gpu, pass_name, without | _unbuildable), gpu)
