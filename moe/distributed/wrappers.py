"""Data-parallel wrappers around split layers.

A wrapper takes its ranks to hold copies of one model. Over ranks that split a layer it would
overwrite one rank's experts with another's, or average their gradients. torch's wrappers and
DeepSpeed are stopped as they take such tensors, and `prepare_for_ddp` makes DDP leave them alone.
"""

import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from moe import torch_compat
from moe.distributed.groups import Group
from moe.distributed.layouts import Layout, flattened, split_modules

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

    from moe.distributed.split_module import SplitModule

_Model = TypeVar("_Model", bound=nn.Module)
_gradient_hooks = WeakIdKeyDictionary()  # The hook that `prepare_for_ddp` put on each parameter.
_REPLICAS = "the ranks that hold the same experts, such as mesh['dp']"


def prepare_for_ddp(model: _Model, replicas: "ProcessGroup | DeviceMesh | None" = None) -> _Model:
    """Let `DistributedDataParallel` wrap `model` over ranks that also split its `MoELayer`s.

    Every gradient is then that of the ranks' mean loss. All ranks call this together.

    Args:
        model: The module that DDP will be given. It is changed in place, and returned.
        replicas: The ranks that hold the same experts as this one, if there are any.
    """
    group = Group.of(replicas, "replicas")
    parts = {name: module for name, module in model.named_modules() if module in split_modules}
    for module in parts.values():
        if common := _overlap(group.members(), (module.split.tp, module.split.ep)):
            raise ValueError(
                f"replicas holds the ranks {common}, which split a layer: pass {_REPLICAS}"
            )
    ignored = torch_compat.ignored_by_ddp(model)
    for prefix, module in parts.items():
        module.replicas, tensors = group, module.stored()
        cut = {name for name in tensors if module.cuts(name)}
        for name, tensor in tensors.items():
            # DDP would send quantised weights' scales again before every pass.
            if own := name in cut or (bool(cut) and not isinstance(tensor, nn.Parameter)):
                ignored.add(f"{prefix}.{name}".removeprefix("."))
                group.broadcast(tensor.detach())
            if tensor in _gradient_hooks:
                _gradient_hooks.pop(tensor).remove()
            if tensor.requires_grad:
                hook = partial(_average, group if own else Group(), module.split.token_group.size)
                _gradient_hooks[tensor] = tensor.register_hook(hook)
    torch_compat.ignore_in_ddp(model, ignored)
    return model


def install() -> None:
    """A wrapper registers a module as its child before it sends any tensor, which a hook sees."""
    register_module_module_registration_hook(_check_adoption)
    register_optimizer_step_pre_hook(_check_optimizer)


def check_deepspeed(module: "SplitModule") -> None:
    group: Any = torch_compat.group_of_deepspeed() or dist.group.WORLD
    ranks = _ranks(group)
    remedy = (
        "use DistributedDataParallel(moe.prepare_for_ddp(model)) or, if those ranks see the same "
        f"tokens, pass an mpu whose data-parallel group is {_REPLICAS}"
    )
    for name, tensor in module.stored().items():
        _check(module, name, ranks, "DeepSpeed", remedy)
        if module.cuts(name):  # Its clipping counts other parameters on the first rank alone.
            tensor.tensor_model_parallel = True  # type: ignore[attr-defined]


def check_mesh(module: "SplitModule", name: str, mesh: "DeviceMesh") -> None:
    """Refuse to make a parameter a DTensor, as FSDP2 does, over ranks that already split it."""
    remedy = "first call it on the layer alone, with a mesh of " + _REPLICAS
    _check(module, name, set(mesh.mesh.flatten().tolist()), "fully_shard", remedy)


def _average(replicas: Group, summed: int, grad: Tensor) -> Tensor:
    """The gradient of the ranks' mean loss. The layer has already added up `summed` of them."""
    count = replicas.size * summed
    return grad if count == 1 else replicas.sum(grad) / count


def _check_adoption(parent: nn.Module, name: str, child: Any) -> None:
    if child is None:
        return
    if isinstance(parent, DistributedDataParallel):
        _check_ddp(parent, child)
    elif _is_fsdp1(parent):
        _check_fsdp1(parent, child)


def _check_ddp(wrapper: Any, model: nn.Module) -> None:
    ranks = _ranks(wrapper.process_group)
    named = chain(model.named_parameters(), model.named_buffers())
    taken = (tensor for name, tensor in named if name not in wrapper.parameters_to_ignore)
    remedy = f"pass it moe.prepare_for_ddp(model), or wrap over {_REPLICAS}"
    for module, name in _owners(chain(taken, torch_compat.delayed_by_ddp(wrapper))):
        _check(module, name, ranks, "DistributedDataParallel", remedy)
    for module, name in _owners(model.parameters()):
        if module.replicas is None:
            continue
        if (parameter := getattr(module, name)).requires_grad and parameter not in _gradient_hooks:
            raise ValueError(f"{name} is newer than moe.prepare_for_ddp(model): call that again")
        split = module.split
        copies = len(ranks) // (len(ranks & split.tp.members()) * len(ranks & split.ep.members()))
        if not split.token_group.members() <= ranks:
            raise ValueError(
                f"DistributedDataParallel lacks some of the ranks {sorted(split.ep.members())}, "
                "which bring different tokens: give it a process_group that holds them all"
            )
        if copies != module.replicas.size or not module.replicas.members() <= ranks:
            raise ValueError(
                f"{copies} of DistributedDataParallel's ranks hold each expert, but "
                f"prepare_for_ddp was given {sorted(module.replicas.members())}: pass it as "
                f"replicas {_REPLICAS}"
            )


def _is_fsdp1(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # It is slow to import.
    return isinstance(module, getattr(fsdp, "FullyShardedDataParallel", ()))


def _check_fsdp1(wrapper: Any, model: nn.Module) -> None:
    inner = filter(_is_fsdp1, model.modules())
    ignored_modules, ignored_parameters = torch_compat.ignored_by_fsdp1(wrapper)
    spared = {t for module in (*inner, *ignored_modules) for t in _tensors(module)}
    taken = set(_tensors(model)) - spared - ignored_parameters
    remedy = "first wrap the layer alone, with a process_group of " + _REPLICAS
    for group in torch_compat.groups_of_fsdp1(wrapper):
        for module, name in _owners(taken):
            _check(module, name, _ranks(group), "FullyShardedDataParallel", remedy)
    for module, name in _owners(taken):
        if cuts := module.cuts(name):
            flattened[wrapper] = Layout(cuts, tuple(module.cut_by(name)))
    if any(module in split_modules for module in model.modules()):
        wrapper.clip_grad_norm_ = _refuse_to_clip


def _refuse_to_clip(*args: Any, **keywords: Any) -> NoReturn:
    raise ValueError(
        "FullyShardedDataParallel's norm would leave out the other ranks' parts of a split "
        "MoELayer: use fully_shard, and torch.nn.utils.clip_grad_norm_"
    )


def _check_optimizer(optimizer: Any, *_: Any) -> None:
    if (kind := type(optimizer).__name__) == "ZeroRedundancyOptimizer":
        ranks = _ranks(optimizer.process_group)
        for module, name in _owners(p for each in optimizer.param_groups for p in each["params"]):
            _check(module, name, ranks, kind, "give it a process_group of " + _REPLICAS)


def _check(module: "SplitModule", name: str, ranks: set[int], wrapper: str, remedy: str) -> None:
    if common := _overlap(ranks, module.cut_by(name)):
        raise ValueError(
            f"{wrapper} would mix up the ranks {common}, which hold different parts of a "
            f"MoELayer's {name}: {remedy}"
        )


def _overlap(ranks: set[int], groups: Iterable[Group]) -> list[int]:
    """Those of `ranks` that are in one of `groups`, if there is any besides this rank."""
    common = ranks & {rank for group in groups for rank in group.members()}
    return sorted(common) if len(common) > 1 else []


def _owners(tensors: Iterable[Tensor]) -> list[tuple["SplitModule", str]]:
    """The split module and name of each tensor that has one. Some wrappers get only tensors."""
    known = {t: (module, name) for module in split_modules for name, t in module.stored().items()}
    return [known[tensor] for tensor in tensors if tensor in known]


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(), module.buffers())


def _ranks(group: "ProcessGroup") -> set[int]:
    return set(dist.get_process_group_ranks(group))
