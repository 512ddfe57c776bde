"""The base model's values of tensors that train beside the adapters, such as the router's.

A module keeps them on the CPU. With them `save_lora` writes only what has changed, and `load_lora`
undoes what an earlier adapter changed. What `load_state_dict` brings is the base from then on.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from moe.distributed.shards import shape_of
from moe.distributed.split_module import SplitModule
from moe.formats.weight import shard
from moe.nn.routed_experts import FACTORS

# Attributes of a module: its base values by name, and the names that the last adapter replaced.
_BASE = "_lora_base"
_REPLACED = "_lora_replaced"


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    if isinstance(module, SplitModule):
        return dict(module.named_parameters(recurse=False)) | _selection_bias(module)
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def remember(module: nn.Module, names: Iterable[str]) -> None:
    """Take the present values of these tensors for their base, unless they have one."""
    if _BASE not in vars(module):
        vars(module).update({_BASE: {}, _REPLACED: set()})
        module.register_load_state_dict_pre_hook(_forget_loaded)
    base = vars(module)[_BASE]
    for name in names:
        tensor = getattr(module, name)
        is_sharded = hasattr(tensor, "to_local") or hasattr(tensor, "ds_shape")  # FSDP, ZeRO-3
        if name not in base and not tensor.is_meta and not is_sharded:
            base[name] = tensor.detach().to("cpu", copy=True)


def remember_trainable(layer: nn.Module) -> None:
    """Remember what can train in a layer that has just been given adapters."""
    for part in layer.modules():
        names = [n for n, t in own_tensors(part).items() if t.requires_grad and "_lora_" not in n]
        if names := names + list(_selection_bias(part)):
            remember(part, names)


def forget(layer: nn.Module) -> None:
    for part in layer.modules():
        for attribute in (_BASE, _REPLACED):
            vars(part).get(attribute, {}).clear()


def base_values(module: nn.Module) -> dict[str, Tensor]:
    return dict(vars(module).get(_BASE, {}))


def check_gathered(module: nn.Module, names: Iterable[str]) -> None:
    """ZeRO-3 empties large parameters between their uses, and FSDP1 flattens or removes all."""
    held = own_tensors(module)
    for name in names:
        tensor = held.get(name)
        is_flat = tensor is None or (name in FACTORS and tensor.dim() != 3)
        if is_flat or held[name].shape != shape_of(held[name]):
            raise ValueError(
                f"{type(module).__name__} holds only a part of {name}: save inside "
                "deepspeed.zero.GatheredParameters(model.parameters()) under ZeRO-3, or "
                "FullyShardedDataParallel.summon_full_params(model) under FSDP1"
            )


def trained_values(module: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """All of these tensors, whole and on the CPU, if any of them may differ from the base model's.

    All ranks that hold a part of the module call this together.
    """
    base, replaced = base_values(module), vars(module).get(_REPLACED, ())
    if any(tensor.is_meta for tensor in tensors.values()):  # Offloaded modules do not train.
        return {}
    suspects = [n for n, t in tensors.items() if t.requires_grad or n in base or n in replaced]
    check_gathered(module, tensors if suspects else ())
    whole = {name: _whole(module, name) for name in tensors} if suspects else {}
    if any(n not in base or _differs(module, n, whole[n], base[n]) for n in suspects):
        return {name: tensor.cpu() for name, tensor in whole.items()}
    return {}


def replace(adapter: dict[nn.Module, dict[str, Tensor]]) -> None:
    """Give each module an adapter's values, and the base's where the adapter has none."""
    for module, values in adapter.items():  # All come first, since modules may share a tensor.
        if values:
            remember(module, values)
    for module, values in adapter.items():
        if _BASE not in vars(module):
            continue
        base = base_values(module)
        if isinstance(module, SplitModule):  # It cuts whole tensors down to this rank's part.
            module.load_state_dict(base | values, strict=False)
        else:
            for name, value in (base | values).items():
                getattr(module, name).detach().copy_(value)
        vars(module).update({_BASE: base, _REPLACED: set(values)})


def _selection_bias(module: nn.Module) -> dict[str, Tensor]:
    """It is the one buffer of a layer that training moves."""
    bias = getattr(module, "selection_bias", None)
    return {} if bias is None else {"selection_bias": bias}


def _whole(module: nn.Module, name: str) -> Tensor:
    if not isinstance(module, SplitModule):
        tensor = getattr(module, name).detach()
        return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    # Under FSDP, a router that was trained in fp32 keeps its weight's low bits apart.
    tensor, remainder = module.gather(name), getattr(module, f"{name}_remainder", None)
    return tensor if remainder is None else tensor + remainder.to(tensor.device)


def _differs(module: nn.Module, name: str, whole: Tensor, base: Tensor) -> bool:
    """Whether any rank's part does. A cast of the module alone is no change."""
    own, groups = whole, []
    if isinstance(module, SplitModule):
        groups = module.cut_by(name)
        for cut in module.cuts(name):
            own = shard(own, *cut)
    differs = whole.new_tensor([not torch.equal(own.cpu(), base.to(own.dtype))], dtype=torch.int32)
    for group in groups:
        differs = group.sum(differs)
    return bool(differs)


def _forget_loaded(module: nn.Module, state: Any, prefix: str, *rest: Any) -> None:
    """Pickled layers refer to this hook by its name."""
    base = vars(module)[_BASE]
    for name in [name for name in base if prefix + name in state]:
        del base[name]
