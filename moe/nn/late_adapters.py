"""Refuses to train adapters that are newer than the optimiser or the data-parallel wrapper.

Both take a model's parameters once. The optimiser would never move the adapters, and the wrapper
would let each rank train its own.
"""

import gc
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

_WRAPPERS = {
    "torch.nn.parallel": "DistributedDataParallel",
    "torch.distributed.fsdp": "FullyShardedDataParallel",
    "deepspeed": "DeepSpeedEngine",
}
_unclaimed: WeakSet[nn.Module] = WeakSet()  # No optimiser is known to hold these layers' adapters.


def watch(layer: nn.Module) -> None:
    """Call this as a `MoELayer` gets adapters."""
    _watch_optimizers()
    _unclaimed.add(layer)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        kinds = (getattr(sys.modules.get(module), name, None) for module, name in _WRAPPERS.items())
        for wrapper in _instances(*filter(None, kinds)):
            if "_modules" in vars(wrapper) and layer in wrapper.modules():
                wrapper.register_forward_pre_hook(_check_wrapper)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)


def _check_wrapper(wrapper: nn.Module, inputs: Any) -> None:
    if torch.is_grad_enabled() and _adapters(wrapper):
        raise ValueError(
            f"a MoELayer's adapters are newer than {type(wrapper).__name__}, so each rank would "
            "train its own: add or load them first, and then wrap the model"
        )


def _check_optimizer(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not _unclaimed:
        return
    layers = [one for one in _unclaimed if any(p.grad is not None for p in _adapters(one))]
    held = _held(optimizer) if layers else set()
    layers = [layer for layer in layers if not held.isdisjoint(layer.parameters())]
    adapters = {adapter for layer in layers for adapter in _adapters(layer)}
    if not adapters <= held and not adapters <= _held(*_instances(Optimizer)):
        raise ValueError(
            f"{type(optimizer).__name__} holds a MoELayer's parameters, and no optimiser holds its "
            "adapters: make the optimiser after adding or loading them, or freeze them"
        )
    _unclaimed.difference_update(layers)


def _adapters(module: nn.Module) -> list[Tensor]:
    return [p for name, p in module.named_parameters() if "_lora_" in name and p.requires_grad]


def _held(*optimizers: Optimizer) -> set[Tensor]:
    groups = (group for one in optimizers for group in getattr(one, "param_groups", ()))
    return {parameter for group in groups for parameter in group["params"]}


def _instances(*kinds: type) -> list[Any]:
    """torch keeps no list of its optimisers or wrappers, but each object refers to its class."""
    classes = {one for kind in kinds for one in _subclasses(kind)}
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]


def _subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _subclasses(child)
