"""The checkpoint that a calling loader is about to read.

dcp, accelerate and transformers ask a model for its state dict, and never show it their files.
Programs import these loaders by name before they could be wrapped, so the call stack tells.
"""

import inspect
import sys
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor


class SavedTensors(NamedTuple):
    """A checkpoint's tensors on the meta device, and a function that reads one of them."""

    tensors: Mapping[str, Tensor]
    read: Callable[[str], Tensor]


def of_dcp(metadata: Any, keys: Collection[str]) -> SavedTensors:
    """Those of `keys` that the checkpoint has. Call this from a planner."""
    entries = {key: metadata.state_dict_metadata.get(key) for key in keys}
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        for key, entry in entries.items()
        if hasattr(entry, "size")
    }

    def read(key: str) -> Tensor:
        from torch.distributed.checkpoint import DefaultLoadPlanner, default_planner

        scopes = (f.f_locals for f in _stack() if "storage_reader" in f.f_code.co_freevars)
        reader = _variable(next(scopes, {}), "storage_reader", "torch")
        # A checkpoint that was saved without collectives fills only this rank's part.
        state = {key: torch.ones_like(tensors[key], device="cpu")}
        (planner := DefaultLoadPlanner()).set_up_planner(state, metadata)
        plan = default_planner.create_default_local_load_plan(state, metadata)
        (plan,) = reader.prepare_global_plan([reader.prepare_local_plan(plan)])
        reader.read_data(plan, planner).wait()
        return state[key]

    return SavedTensors(tensors, read)


def of_accelerate() -> SavedTensors | None:
    """Without a device map, accelerate ends in `load_state_dict`, which needs no guard."""
    scope = _scope_of("accelerate", "load_checkpoint_in_model")
    if scope is None or _variable(scope, "device_map", "accelerate") is None:
        return None
    paths = map(Path, _variable(scope, "checkpoint_files", "accelerate"))
    return _of_files(tuple((path, path.stat().st_mtime_ns) for path in paths))


def of_transformers(prefix: str, endings: tuple[str, ...]) -> SavedTensors | None:
    """What `from_pretrained` has under `prefix` with one of `endings`, by the model's keys."""
    loading = "transformers.core_model_loading"
    scope = _scope_of(loading, "convert_and_load_state_dict_in_model")
    if scope is None:
        return None
    model, stored, rules = (
        _variable(scope, name, "transformers") for name in ("model", "state_dict", "weight_mapping")
    )
    library, base = sys.modules[loading], f"{model.base_model_prefix}."
    renamings = [rule for rule in rules if isinstance(rule, library.WeightRenaming)]
    found = {}
    for key in [key for key in stored if key.endswith(endings)]:
        renamed = library.rename_source_key(key, renamings, [])[0]
        for name in (key, renamed, base + renamed, renamed.removeprefix(base)):
            if name.startswith(prefix):
                found[name] = stored[key][...]  # A slice of a file maps it, and reads nothing.
    return SavedTensors(found, found.__getitem__)


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _scope_of(module: str, function: str) -> Mapping[str, Any] | None:
    """The variables of that function, if it is among the callers."""
    if (found := getattr(sys.modules.get(module), function, None)) is None:
        return None
    code = inspect.unwrap(found).__code__
    return next((frame.f_locals for frame in _stack() if frame.f_code is code), None)


def _variable(scope: Mapping[str, Any], name: str, library: str) -> Any:
    if name not in scope:
        raise RuntimeError(
            f"moe cannot tell what this release of {library} reads, so it might lose scales or "
            "adapters: upgrade moe-triton, or use load_state_dict(..., assign=True)"
        )
    return scope[name]


@lru_cache(maxsize=1)
def _of_files(files: tuple[tuple[Path, int], ...]) -> SavedTensors:
    """The files come with their times, so that a new save is not taken for the cached one."""
    tensors, homes = {}, {}
    for path, _ in files:
        for key, tensor in _map_file(path).items():
            tensors[key], homes[key] = tensor.to("meta"), path
    return SavedTensors(tensors, lambda key: _map_file(homes[key], key)[key])


def _map_file(path: Path, *keys: str) -> dict[str, Tensor]:
    """At least those tensors, or all. They map the file, so only what is used is read."""
    from safetensors import safe_open  # accelerate depends on it.

    if path.suffix != ".safetensors":
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in keys or file.keys()}
