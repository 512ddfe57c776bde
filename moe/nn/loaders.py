"""Stops loaders that fill tensors by name from dropping what a checkpoint holds.

`dcp.load` and accelerate read only the keys that a module already has, and never show it the
others. Quantised values would arrive without their scales, and weights without their adapters.
Neither offers a hook, so this module compares the two sets of keys before anything is read.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe import torch_compat
from moe.distributed.layouts import split_parameters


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
    if files := _files_of_accelerate():
        own = {key: tensor for key, tensor in state.items() if key.startswith(prefix)}
        _compare(own, _read_headers(files))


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


def _modules(state: Mapping[str, Any]) -> Iterator[tuple[str, Companions]]:
    """Each rule with the prefix of each module in `state` to which it applies."""
    for rule in _RULES:
        first = rule.anchors[0]
        for key in [key for key in state if f".{key}".endswith(f".{first}")]:
            prefix = key.removesuffix(first)
            if all(prefix + anchor in state for anchor in rule.anchors):
                yield prefix, rule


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
    state, saved = planner.state_dict, {}
    for prefix, rule in list(_modules(state)):
        for name in (*rule.anchors, *rule.names):
            entry = planner.metadata.state_dict_metadata.get(key := prefix + name)
            if hasattr(entry, "size"):
                saved[key] = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
                if key in state and state[key].dim() == 4 and len(entry.size) == 3:
                    # `quantize_experts` gives 8-bit values an axis that earlier releases did not.
                    state[key] = state[key].squeeze(1)
                if rule.taken and key not in state:
                    _ask_for(planner, key, saved[key], beside=prefix + rule.anchors[0])
    _compare(state, saved)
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


def _files_of_accelerate() -> tuple[tuple[Path, int], ...]:
    """The files, with their times, that a calling `load_checkpoint_in_model` is about to read.

    The stack tells, since programs import that function by name before it could be wrapped. Without
    a device map it ends in `load_state_dict`, which needs no guard.
    """
    loader = getattr(sys.modules.get("accelerate"), "load_checkpoint_in_model", None)
    frame = None if loader is None else inspect.currentframe()
    while frame is not None and frame.f_code is not loader.__code__:  # type: ignore[union-attr]
        frame = frame.f_back
    if frame is None or frame.f_locals["device_map"] is None:
        return ()
    if "checkpoint_files" not in frame.f_locals:
        raise RuntimeError(
            "moe cannot tell which files this accelerate reads, so it might drop scales or "
            "adapters: upgrade moe-triton, or use load_state_dict(..., assign=True)"
        )
    paths = map(Path, frame.f_locals["checkpoint_files"])
    return tuple((path, path.stat().st_mtime_ns) for path in paths)


@lru_cache(maxsize=1)
def _read_headers(files: tuple[tuple[Path, int], ...]) -> dict[str, Tensor]:
    """Every tensor of the files, on the meta device."""
    from safetensors import safe_open  # accelerate depends on it.

    found: dict[str, Tensor] = {}
    for path, _ in files:
        if path.suffix != ".safetensors":
            found |= torch.load(path, map_location="meta", weights_only=True)
            continue
        with safe_open(path, "pt") as file:  # Its tensors map the file, and read nothing.
            found |= {key: file.get_tensor(key).to("meta") for key in file.keys()}  # noqa: SIM118
    return found
