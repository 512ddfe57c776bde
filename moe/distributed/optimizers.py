"""Optimisers of split layers: their state dicts say which part of each moment a rank holds."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moe.distributed.layouts import Layout, split_parameters
from moe.distributed.shards import Shard, map_tensors, own_part, unplaced, unwrap

# torch's optimisers that compute on a whole tensor, or on all of them, and not element by element.
_NOT_ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in ("Adafactor", "LBFGS", "Muon")
    if name in dir(torch.optim)
)
# For each optimiser that has the hooks: its number of groups, and its split parameters.
_watched: WeakKeyDictionary[Optimizer, tuple[int, dict[Tensor, Layout]]] = WeakKeyDictionary()


class OptimizerState:
    """Stands for `optimizer` in a distributed checkpoint, with its state under `model`'s names.

    It calls torch's `get_optimizer_state_dict` and `set_optimizer_state_dict`.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.model, self.optimizer = model, optimizer

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        _watch(self.optimizer)
        return get_optimizer_state_dict(self.model, self.optimizer)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

        _watch(self.optimizer)
        set_optimizer_state_dict(self.model, self.optimizer, state)


def install() -> None:
    """An optimiser is first seen at a step. `get_state_dict` makes one if there was none yet."""
    register_optimizer_step_pre_hook(_keep_own_parts)


def _watch(optimizer: Optimizer) -> dict[Tensor, Layout]:
    """The optimiser's split parameters. If it has any, it gets the hooks for its state dicts."""
    count, held = _watched.get(optimizer, (0, {}))
    if count != len(groups := optimizer.param_groups):
        had_hooks, layouts = bool(held), split_parameters()
        held = {p: layouts[p] for group in groups for p in group["params"] if p in layouts}
        if held and isinstance(optimizer, _NOT_ELEMENTWISE):
            raise ValueError(
                f"{type(optimizer).__name__} would see only this rank's part of a split MoELayer: "
                "give its split parameters to an element-wise optimiser, such as AdamW"
            )
        if held and not had_hooks:
            optimizer.register_state_dict_post_hook(_mark_parts)
            optimizer.register_load_state_dict_post_hook(_keep_own_parts)
        _watched[optimizer] = len(groups), held
    return held


def _mark_parts(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    layouts, state = _watch(optimizer), saved["state"]
    for numbered, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        for number, parameter in zip(numbered["params"], group["params"], strict=True):
            if parameter in layouts and number in state:
                state[number] = _convert(_mark, state[number], parameter, layouts[parameter])


def _keep_own_parts(optimizer: Optimizer, *_: Any) -> None:
    """A loaded state may hold marked parts, or whole tensors."""
    for parameter, layout in _watch(optimizer).items():
        if state := optimizer.state.get(parameter):
            state.update(_convert(_take, state, parameter, layout))


def _convert(change: Callable[..., Tensor], state: Any, parameter: Tensor, layout: Layout) -> Any:
    return map_tensors(partial(change, parameter, layout), state)


def _mark(parameter: Tensor, layout: Layout, value: Tensor) -> Tensor:
    if isinstance(value, Shard) or not value.dim():
        return value
    if value.shape == parameter.shape:
        return Shard(value, *layout)
    return Shard(value, unplaced(layout.cuts))


def _take(parameter: Tensor, layout: Layout, value: Tensor) -> Tensor:
    name = "the optimiser's state"
    if isinstance(value, Shard):
        placed = value.local.shape == parameter.shape
        return unwrap(value, layout.cuts if placed else unplaced(layout.cuts), name)
    if value.shape == parameter.shape or not all(cut.parts for cut in layout.cuts):
        return value
    return own_part(value, parameter, layout.cuts, name)
