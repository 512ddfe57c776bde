"""Runs a pass on the tiles that the look-up picks, or compiles all that it may pick."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from moe.inputs import Experts, FlatExperts, Routing, differentiable
from moe.kernels import passes
from moe.kernels.hopper import HopperUnavailableError
from moe.kernels.sort import sort_thresholds
from moe.ops.library import on_device
from moe.ops.replay import Arguments, ByToken, PassFacts, Result, top_of_range
from moe.runtime.compile import warm_up
from moe.tables.lookup import tiles_for, token_counts
from moe.tiles.frozen import frozen_thresholds, frozen_tiles
from moe.tiles.gpu import Gpu
from moe.tiles.invariant import invariant_tiles
from moe.tiles.kinds import GLUON, UNSORTED, WITHOUT_MATRIX_UNITS
from moe.tiles.shape import Shape
from moe.tiles.tile import Tile, Tiles

_unbuildable: set[str] = set()  # kernel kinds that this Triton cannot compile
_Request = TypeVar("_Request")
_FrozenTiles = tuple[tuple[str, Tile], ...]  # A tape's key must be hashable.


class ForwardRows(NamedTuple):
    """The forward pass's tensors that grow with the token count."""

    x: Tensor  # [T, H]
    ids: Tensor  # [T, k]
    topk_weights: Tensor  # [T, k]
    out: Tensor | None = None  # [T, H], dense: it receives the output


class BackwardRows(NamedTuple):
    """The backward pass's tensors that grow with the token count."""

    x: Tensor
    ids: Tensor
    topk_weights: Tensor
    saved: Tensor  # [T*k, 2I], from `forward_saving`
    grad_out: Tensor  # [T, H]


def forward(rows: ForwardRows, experts: FlatExperts) -> Tensor:
    return _run(_forward, forward_tiles, rows, experts, False)  # type: ignore[return-value]


def forward_saving(rows: ForwardRows, experts: FlatExperts) -> tuple[Tensor, Tensor]:
    """The output, and the pre-activation that `backward` needs."""
    return _run(_forward, forward_tiles, rows, experts, True)  # type: ignore[return-value]


def backward(rows: BackwardRows, experts: FlatExperts, wanted: tuple[str, ...]) -> Sequence[Tensor]:
    """The gradients of the inputs that `wanted` names, in that order."""
    return _run(_backward, backward_tiles, rows, experts, wanted)


def forward_tiles(
    experts: FlatExperts, shape: Shape, tokens: int, gpu: Gpu, saves: bool = False
) -> Tiles:
    """The tiles that a call runs on. It `saves` the pre-activation if it needs a gradient."""
    adapted = experts.gate_up_lora_a is not None or experts.down_lora_a is not None
    without = (UNSORTED if adapted or saves else frozenset()) | _unbuildable
    if not experts.batch_invariant:
        return tiles_for(shape, tokens, gpu, "forward", without)
    barred = without | WITHOUT_MATRIX_UNITS
    usual = tiles_for(shape, tokens, gpu, "forward", barred)
    return invariant_tiles(usual, shape, tokens, gpu, barred)


def backward_tiles(
    experts: FlatExperts, shape: Shape, tokens: int, gpu: Gpu, wanted: Sequence[str] = ()
) -> Tiles:
    """The tiles of a call's backward pass. They are the same whichever gradients are `wanted`."""
    if experts.down_scales is not None:
        return frozen_tiles(shape, tokens, gpu)
    return tiles_for(shape, tokens, gpu, "backward", frozenset(_unbuildable))


def run_by_token(
    launcher: Callable[..., Result], by_token: tuple[Tensor | None, ...], fixed: tuple[Any, ...]
) -> Result:
    """`launcher(*by_token, *fixed, gpu)`, for matrices that have a row for each token."""
    arguments = Arguments(by_token, fixed)
    device = arguments.signature.device
    with on_device(device):
        return arguments.replay(_launch, (launcher, Gpu.of(device)), top_of_range(arguments.tokens))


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

    def dry_run() -> None:
        for tokens in sorted(counts, reverse=True):
            _launch_all(tokens, x, routing, experts, training)

    return warm_up(dry_run, device)


def _launch_all(tokens: int, x: Tensor, routing: Routing, experts: Experts, training: bool) -> None:
    """Run the passes on meta tensors that are like the examples, with that many rows."""
    x, ids, topk_weights = (
        torch.empty(tokens, t.shape[1], dtype=t.dtype, device="meta") for t in (x, *routing)
    )
    rows, flat = ForwardRows(x, ids, topk_weights), experts.flatten()
    forward(rows, flat)
    if training:
        _, saved = forward_saving(rows, flat)
        both = BackwardRows(x, ids, topk_weights, saved, grad_out=x)
        wanted = tuple(differentiable(x, Routing(ids, topk_weights), experts))
        backward(both, flat, wanted)
        if experts.gate_up_lora is not None:  # A first layer's input has no gradient.
            backward(both, flat, tuple(name for name in wanted if name != "x"))


def _launch(
    by_token: tuple[Tensor | None, ...],
    fixed: tuple[Any, ...],
    settings: tuple[Callable[..., Result], Gpu],
) -> Result:
    launcher, gpu = settings
    return launcher(*by_token, *fixed, gpu)


def _forward(
    rows: ForwardRows, flat: FlatExperts, settings: tuple[bool, _FrozenTiles, Gpu]
) -> Tensor | tuple[Tensor, Tensor]:
    saves, tiles, gpu = settings
    routing, experts = Routing(rows.ids, rows.topk_weights), flat.unflatten()
    saved = passes.empty_saved(rows.x, routing, experts) if saves else None
    out = passes.forward(rows.x, routing, experts, dict(tiles), gpu, saved, rows.out)
    return out if saved is None else (out, saved)


def _backward(
    rows: BackwardRows, flat: FlatExperts, settings: tuple[tuple[str, ...], _FrozenTiles, Gpu]
) -> tuple[Tensor, ...]:
    wanted, tiles, gpu = settings
    routing, experts = Routing(rows.ids, rows.topk_weights), flat.unflatten()
    found = passes.gradients(
        rows.grad_out, rows.x, rows.saved, routing, experts, dict(tiles), gpu, wanted
    )
    return tuple(found.values())


def _run(
    function: Callable[[ByToken, FlatExperts, tuple[_Request, _FrozenTiles, Gpu]], Result],
    choose_tiles: Callable[[FlatExperts, Shape, int, Gpu, _Request], Tiles],
    rows: ByToken,
    experts: FlatExperts,
    request: _Request,
) -> Result:
    """Run a pass. `request` is what it is asked for: to save or not, or which gradients."""
    arguments, device = Arguments(rows, experts), experts.down.device
    signature, tokens, gpu = arguments.signature, arguments.tokens, Gpu.of(device)
    if signature.facts is None:
        signature.facts = _facts(experts.unflatten(), top_k=rows.ids.shape[1])  # type: ignore[attr-defined]
    shape, thresholds, recordable = signature.facts
    top = top_of_range(tokens)
    for threshold in thresholds:  # All counts that share a tape must sort with the same kernel.
        if tokens < threshold <= top:
            top = threshold - 1

    def attempt() -> Result:
        settings = request, tuple(choose_tiles(experts, shape, tokens, gpu, request).items()), gpu
        if recordable:
            return arguments.replay(function, settings, top)
        return arguments.run(function, settings)

    with on_device(device):
        try:
            return attempt()
        except HopperUnavailableError as error:
            _unbuildable.update(GLUON)
            warnings.warn(f"{error}; using the portable kernels, which are slower", stacklevel=2)
            return attempt()


def _facts(experts: Experts, top_k: int) -> PassFacts:
    # Non-contiguous scales or biases need a copy, which a tape cannot record.
    recordable = all(
        tensor is None or tensor.is_contiguous()
        for it in (experts.gate_up, experts.down)
        for tensor in (it.scales, it.bias, it.zeros, it.input_scale, it.global_scales)
    )
    return PassFacts(experts.shape(top_k), sort_thresholds(top_k), recordable)
