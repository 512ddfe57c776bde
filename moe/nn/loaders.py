"""Stops loaders that fill tensors by name from dropping what a checkpoint holds.

`dcp.load`, accelerate and transformers read only the keys that a module already has, and never show
it the others. Quantised values would arrive without their scales, and weights without their
adapters. None offers a hook, so this module checks the checkpoint before anything is written.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe import torch_compat
from moe.distributed.layouts import split_parameters
from moe.formats.scale_checks import check_set
from moe.nn import checkpoints
from moe.nn.checkpoints import SavedTensors


class Companions(NamedTuple):
    """Keys that change the meaning of others. All are named from the module that holds them.

    Attributes:
        anchors: The keys by which such a module is recognised.
        names: The keys that it must have if the checkpoint has them.
        remedy: What to do about a refusal.
        exact: The checkpoint must also have them if the module does, and with the same dtype.
        taken: `load_state_dict` takes them in any case, so `dcp.load` reads them for it.
    """

    anchors: tuple[str, ...]
    names: tuple[str, ...]
    remedy: str
    exact: bool = False
    taken: bool = False


_RULES: list[Companions] = []


def register(*rules: Companions) -> None:
    _RULES.extend(rule for rule in rules if rule not in _RULES)


def guard_loaders(state: Mapping[str, Any], prefix: str) -> None:
    """Call this as a module adds its entries, which begin with `prefix`, to a state dict.

    dcp and accelerate both ask for the state dict before they read.
    """
    _watch_checkpoints()
    if (saved := checkpoints.of_accelerate()) is not None:
        own = _under(prefix, state)
        if earlier := _as_saved_earlier(own, saved):
            _watch_accelerate()
        _check(own | earlier, saved)


def guard_from_pretrained(state: Mapping[str, Any], prefix: str) -> None:
    """The same for transformers, which also leaves what a checkpoint lacks uninitialised."""
    endings = {name for rule in _RULES for name in (*rule.anchors, *rule.names)}
    saved = checkpoints.of_transformers(prefix, tuple(endings))
    if saved is None or not saved.tensors:
        return
    _check(own := _under(prefix, state), saved)
    if lacking := [key for key in own if key not in saved.tensors and "_lora_" in key]:
        raise ValueError(
            f"the model has {lacking[0]}, and the checkpoint has not: call add_lora() after "
            "from_pretrained()"
        )


def watch_broadcasts() -> None:
    """For new modules, since `set_model_state_dict` never asks for a state dict."""
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        _watch_checkpoints()


@cache
def _watch_checkpoints() -> None:
    """Install the checks in `torch.distributed.checkpoint`, which takes a second to import."""
    if torch.distributed.is_available():
        planner = "torch.distributed.checkpoint:DefaultLoadPlanner.create_local_plan"
        torch_compat.intercept(planner, _plan_load, "checking what dcp.load leaves out")
        torch_compat.intercept(torch_compat.SET_MODEL_BROADCAST, _broadcast, "broadcast_from_rank0")


@cache
def _watch_accelerate() -> None:
    setter = "accelerate.utils.modeling:set_module_tensor_to_device"
    torch_compat.intercept(setter, _set_tensor, "packed experts that an earlier release saved")


def _set_tensor(
    set_tensor: Callable[..., Any], module: nn.Module, tensor_name: str, *args: Any, **keywords: Any
) -> Any:
    if isinstance(value := keywords.get("value"), Tensor) and value.dim() == 3:
        path, _, name = tensor_name.rpartition(".")
        if _lacks_axis(value, getattr(module.get_submodule(path), name)):
            keywords["value"] = value[:, None]
    return set_tensor(module, tensor_name, *args, **keywords)


def _lacks_axis(saved: Tensor, own: Tensor) -> bool:
    """`quantize_experts` gives 8-bit values an axis that earlier releases did not."""
    return saved.element_size() == 1 and own.shape == (*saved.shape[:1], 1, *saved.shape[1:])


def _as_saved_earlier(state: Mapping[str, Any], saved: SavedTensors) -> dict[str, Tensor]:
    """Views without that axis, of the tensors that the checkpoint holds so."""
    keys = {prefix + name for prefix, rule in _modules(state) for name in rule.anchors}
    keys &= saved.tensors.keys()
    return {k: state[k].squeeze(1) for k in keys if _lacks_axis(saved.tensors[k], state[k])}


def _under(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tensor for key, tensor in state.items() if key.startswith(prefix)}


def _modules(state: Mapping[str, Any]) -> Iterator[tuple[str, Companions]]:
    """Each rule with the prefix of each module in `state` to which it applies."""
    for rule in _RULES:
        first = rule.anchors[0]
        for key in [key for key in state if f".{key}".endswith(f".{first}")]:
            prefix = key.removesuffix(first)
            if all(prefix + anchor in state for anchor in rule.anchors):
                yield prefix, rule


def _check(state: Mapping[str, Any], saved: SavedTensors) -> None:
    _compare(state, saved.tensors)
    anchors = {prefix + name for prefix, rule in _modules(state) for name in rule.anchors}
    for key in sorted(key for key in anchors if {key, f"{key}_scales"} <= saved.tensors.keys()):
        scales, overall = saved.read(f"{key}_scales"), f"{key}_global_scales"
        global_scales = saved.read(overall) if overall in saved.tensors else None
        check_set(scales, global_scales, scales.shape[1:] == (2, 1), partial(saved.read, key), key)


def _compare(state: Mapping[str, Any], saved: Mapping[str, Tensor]) -> None:
    for prefix, rule in _modules(state):
        if prefix + rule.anchors[0] not in saved:
            continue
        keys = [prefix + name for name in rule.names]
        if rule.exact and any(key in saved for key in keys):
            keys += [prefix + anchor for anchor in rule.anchors]
        for key in keys:
            if problem := _difference(key, state.get(key), saved.get(key), rule.exact):
                raise ValueError(f"{problem}: {rule.remedy}")


def _difference(key: str, own: Any, saved: Tensor | None, exact: bool) -> str | None:
    if saved is None:
        return (
            f"the model has {key}, and the checkpoint has not"
            if exact and own is not None
            else None
        )
    if own is None:
        return f"the checkpoint has {key}, which the model lacks and this loader would drop"
    lossless = own.dtype == torch.float32 and saved.dtype in (torch.bfloat16, torch.float16)
    if own.shape != saved.shape or (exact and own.dtype != saved.dtype and not lossless):
        return (
            f"mismatch for {key}, which is {saved.dtype} {list(saved.shape)} in the checkpoint and "
            f"{own.dtype} {list(own.shape)} in the model"
        )
    return None


def _plan_load(plan: Callable[[Any], Any], planner: Any) -> Any:
    state = planner.state_dict
    rules = {p + name: (p, r) for p, r in _modules(state) for name in (*r.anchors, *r.names)}
    saved = checkpoints.of_dcp(planner.metadata, rules)
    state.update(_as_saved_earlier(state, saved))
    for key, like in saved.tensors.items():
        prefix, rule = rules[key]
        if rule.taken and key not in state:
            _ask_for(planner, key, like, beside=prefix + rule.anchors[0])
    _check(state, saved)
    return plan(planner)


def _ask_for(planner: Any, key: str, like: Tensor, beside: str) -> None:
    """Add an entry to the planner's flat state dict, and to the nested one behind it."""
    *path, last = planner.mappings.get(beside, (beside,))
    nested = planner.original_state_dict
    for step in path:
        nested = nested[step]
    name = key[len(beside) - len(last) :]
    planner.state_dict[key] = nested[name] = torch.zeros_like(like, device="cpu")
    planner.mappings[key] = (*path, name)


def _broadcast(
    broadcast: Callable[..., None], whole: Any, own: dict[str, Any], *args: Any, **keywords: Any
) -> None:
    """`set_model_state_dict` hands the other ranks only the keys that they already have.

    It would also take a split parameter under FSDP2 for the whole, so the layer cuts those itself.
    """
    placeholder, layouts = torch.empty(0, device="meta"), split_parameters()
    split = {key: t for key, t in own.items() if isinstance(t, Tensor) and t in layouts}
    added = {prefix + name for prefix, rule in _modules(own) for name in rule.names} - own.keys()
    own.update(dict.fromkeys([*split, *sorted(added)], placeholder))
    broadcast(whole, own, *args, **keywords)
    for key in [key for key, tensor in own.items() if tensor is placeholder]:
        if key in split:
            own[key] = split[key]
        else:
            del own[key]
