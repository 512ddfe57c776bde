"""Tells `torch.distributed.checkpoint` of split tensors that did not come from `state_dict()`.

It would take the ranks' parameters for copies of one tensor, and keep one rank's part for all.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from moe.distributed.layouts import split_modules
from moe.distributed.shards import Shard, map_tensors
from moe.torch_compat import find, intercept

_DCP = "torch.distributed.checkpoint:"


def install() -> None:
    feature = "checkpoints of a split layer"
    for planner in ("DefaultSavePlanner", "DefaultLoadPlanner"):
        intercept(f"{_DCP}{planner}.set_up_planner", _set_up, feature)
    intercept(f"{_DCP}async_save", _async_save, feature)
    if find(f"{_DCP}HuggingFaceStorageWriter"):
        intercept(f"{_DCP}HuggingFaceStorageWriter.prepare_local_plan", _plan_files, feature)


def _set_up(set_up: Callable[..., None], planner: Any, *args: Any, **keywords: Any) -> None:
    set_up(planner, *args, **keywords)
    state = planner.state_dict
    state.update(_marked({key: t for key, t in state.items() if isinstance(t, Tensor)}))


def _async_save(save: Callable[..., Any], state_dict: Any, **keywords: Any) -> Any:
    """It copies the tensors before any planner sees them."""
    return save(_marked(state_dict), **keywords)


def _plan_files(prepare: Callable[..., Any], writer: Any, plan: Any) -> Any:
    names = [item.index.fqn for item in plan.items]
    if len(set(names)) < len(names):
        raise ValueError(
            "HuggingFaceStorageWriter keeps one piece of a tensor for each rank, and a "
            "tensor-parallel MoELayer has two of gate_up: use dcp's default writer, or gather "
            "the state with full_state_dict=True"
        )
    return prepare(writer, plan)


def _marked(state: Any) -> Any:
    owners = {
        _identity(tensor): (module, name)
        for module in split_modules
        for name, tensor in (*module.stored().items(), *module.sharded.items())
        if module.cuts(name)
    }

    def mark(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Shard) or _identity(tensor) not in owners:
            return tensor
        module, name = owners[_identity(tensor)]
        return module.mark(name, tensor.detach())

    return map_tensors(mark, state)


def _identity(tensor: Any) -> Hashable:
    """The same for a tensor and its `detach()`."""
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if type(local) not in (Tensor, nn.Parameter) or local.layout != torch.strided:
        return id(tensor)
    return (local.data_ptr(), local.device, local.shape) if local.data_ptr() else id(tensor)
