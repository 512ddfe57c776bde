"""Saves and loads layers' adapters as the folder that PEFT reads and writes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe.distributed.shards import whole_shape
from moe.distributed.split_module import SplitModule
from moe.hf.source import Source, read_model_json, require
from moe.nn import late_adapters, peft_base, peft_config
from moe.nn.layer import MoELayer
from moe.nn.peft_block import NamedLayer, Tensors
from moe.nn.peft_config import AdapterConfig
from moe.nn.peft_families import find_block, join, weight_names

_TENSORS, _ROOT = "adapter_model.safetensors", "base_model.model."
# Wrappers add these names.
_WRAPPERS = ("", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

Layers = nn.Module | Mapping[str, MoELayer]


def save_lora(
    layers: Layers,
    folder: str | os.PathLike[str],
    *,
    interleaved: bool | None = None,
    model_type: str | None = None,
    peft_version: str | None = None,
) -> None:
    """Write the adapters of `layers`, and all else in them that trains, for PEFT and `load_lora`.

    If a layer is split or under FSDP, all ranks call this together, and the first writes.

    Args:
        layers: A model, or its `MoELayer`s by their names in transformers' model, such as
            "model.layers.3.mlp".
        folder: Where the two files go.
        interleaved: The rows of transformers' `gate_up_proj` alternate gate, up, as gpt-oss's do.
            By default the family decides. Without one, experts with biases need it said.
        model_type: The family in transformers. A layer that was made from a config knows its own.
        peft_version: The release of PEFT that will read the folder, if not the installed one.
    """
    safetensors = require("safetensors.torch", "saving adapters")
    layers = _unwrap(layers)
    named = _named_layers(layers, model_type, interleaved)
    version = peft_config.installed_peft() if peft_version is None else peft_version
    release = peft_config.parse_release(version)
    if not any(one.layer.experts.lora_rank for one in named):
        raise ValueError("no layer has adapters: call add_lora() first")
    tensors: Tensors = {}
    settings, whole_modules = {}, []
    for one in named:
        if (experts := one.layer.experts).lora_rank:
            tensors |= one.write_adapters(release)
            for weight in weight_names(one.layer):
                settings[join(one.name, f"experts.{weight}")] = experts.lora_rank, experts.alpha
        trained, modules = one.write_trained()
        tensors |= trained
        whole_modules += modules
    for name, module in _other_modules(layers).items():
        trained = peft_base.trained_values(module, peft_base.own_tensors(module))
        tensors |= {join(name, own): value for own, value in trained.items()}
        if trained and not list(module.children()):
            whole_modules.append(name)
    if not _saves_together(named) or torch.distributed.get_rank() == 0:
        # Copies, since safetensors refuses tensors that share memory.
        packed = torch.contiguous_format
        tensors = {_ROOT + key: t.clone(memory_format=packed) for key, t in tensors.items()}
        config = peft_config.make_config(settings, whole_modules, version)
        (path := Path(folder).expanduser()).mkdir(parents=True, exist_ok=True)
        # An earlier save stays whole until both files of this one are.
        drafts = {name: path / f"{name}.{os.getpid()}.tmp" for name in (_TENSORS, peft_config.NAME)}
        try:
            safetensors.save_file(tensors, drafts[_TENSORS], {"format": "pt"})
            drafts[peft_config.NAME].write_text(json.dumps(config, indent=2) + "\n", "utf-8")
            for name, draft in drafts.items():
                draft.replace(path / name)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)


def load_lora(
    layers: Layers,
    source: str | os.PathLike[str],
    *,
    interleaved: bool | None = None,
    model_type: str | None = None,
) -> None:
    """Give `layers` what PEFT or `save_lora` wrote, in place of any earlier adapter.

    Each rank keeps its own part. If the folder is refused, nothing changes.

    Args:
        layers: A model, or `MoELayer`s by name. With names, other modules' adapters are left out.
        source: A folder or a hub id.
        interleaved: As for `save_lora`.
        model_type: As for `save_lora`.
    """
    layers = _unwrap(layers)
    named = _named_layers(layers, model_type, interleaved)
    config, tensors = _read(Source.of(source))
    example = min((key for key in tensors if "experts." in key), default=min(tensors, default=""))
    adapters = {one.layer.experts: one.read_adapters(tensors, config) for one in named}
    values: dict[nn.Module, Tensors] = {}
    for one in named:
        values |= one.read_trained(tensors)
    for name, module in _other_modules(layers).items():
        keys = {own: join(name, own) for own in peft_base.own_tensors(module)}
        values[module] = {own: tensors.pop(key) for own, key in keys.items() if key in tensors}
    if not any(adapters.values()) and not any(values.values()):
        raise ValueError(
            f"{source} has no adapter for these layers, but {example or 'nothing'}: pass them by "
            'the names that it uses, as in {"model.layers.3.mlp": layer}'
        )
    places = {""} if isinstance(layers, nn.Module) else {p for n in named for p in n.places()}
    if unused := next((key for key in tensors if not places.isdisjoint(_parents(key))), None):
        raise ValueError(
            f"{source} also holds {unused}, which these layers cannot take: only routed experts "
            "have adapters here. Merge it with PEFT and load the merged model, or pass a dict of "
            "just those layers that it leaves otherwise unchanged"
        )
    for experts, state in adapters.items():
        if state or experts.lora_rank:
            _check_writable(experts)
            experts.check_state(dict(state))
    for module, own in values.items():
        _check_values(module, own)
    peft_base.replace(values)
    for one in named:
        _give_adapters(one.layer, adapters[one.layer.experts])


def _unwrap(layers: Any) -> Layers:
    """The model inside DDP or DeepSpeed, whose name for it, "module", any model might use."""
    inner = getattr(layers, "_orig_mod", layers)
    wrappers = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")
    return inner.module if any(c.__name__ in wrappers for c in type(inner).__mro__) else layers


def _named_layers(
    layers: Layers, model_type: str | None, interleaved: bool | None
) -> list[NamedLayer]:
    if model_type is not None and (not isinstance(model_type, str) or not find_block(model_type)):
        raise ValueError(
            f"model_type={model_type!r} is not a listed family: pass one whose MoE block has the "
            'same names in transformers, such as "qwen3_moe" or "deepseek_v3"'
        )
    if isinstance(layers, nn.Module):
        layers = {name: m for name, m in layers.named_modules() if isinstance(m, MoELayer)}
    if not isinstance(layers, Mapping) or not all(isinstance(m, MoELayer) for m in layers.values()):
        raise ValueError(f"layers is a {type(layers).__name__}: pass a model, or MoELayers by name")
    return [
        NamedLayer(_plain_name(name), layer, model_type or layer.model_type, interleaved)
        for name, layer in layers.items()
    ]


def _other_modules(layers: Layers) -> dict[str, nn.Module]:
    """A model's modules that have tensors of their own, outside its `MoELayer`s."""
    if not isinstance(layers, nn.Module):
        return {}
    inside = {part for m in layers.modules() if isinstance(m, MoELayer) for part in m.modules()}
    return {
        _plain_name(name): module
        for name, module in layers.named_modules()
        if module not in inside and peft_base.own_tensors(module)
    }


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _parents(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[:length]) for length in range(len(parts))]


def _saves_together(named: list[NamedLayer]) -> bool:
    return any(
        one.layer.split.size > 1 or any(hasattr(p, "to_local") for p in one.layer.parameters())
        for one in named
    )


def _read(source: Source) -> tuple[AdapterConfig, Tensors]:
    safetensors = require("safetensors", "loading adapters")
    settings, stored = source.find(peft_config.NAME), source.find(_TENSORS)
    if settings is None or stored is None:
        raise ValueError(
            f"{source.name} lacks {peft_config.NAME} or {_TENSORS}: pass the folder that save_lora "
            "or PEFT's save_pretrained wrote"
        )
    config = AdapterConfig(read_model_json(settings))
    try:
        tensors = require("safetensors.torch", "loading adapters").load_file(stored)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{stored} is damaged ({error}): save or fetch it again") from error
    return config, {key.removeprefix(_ROOT): tensor for key, tensor in tensors.items()}


def _check_writable(module: nn.Module) -> None:
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    if any(hasattr(tensor, "to_local") for tensor in tensors):
        raise ValueError("FSDP holds the weights in pieces: load the adapters before fully_shard")
    if any(tensor.is_meta for tensor in tensors):
        raise ValueError(
            f"the weights of {type(module).__name__} are on the meta device: load the adapters "
            "after the weights, and before offloading"
        )


def _check_values(module: nn.Module, values: Tensors) -> None:
    if (base := peft_base.base_values(module)) or values:
        _check_writable(module)
    if base and isinstance(module, SplitModule):  # It may have been quantised since.
        module.check_state(base)
    for name, value in values.items():
        held: Tensor = getattr(module, name)
        cuts = module.cuts(name) if isinstance(module, SplitModule) else ()
        shape = whole_shape(held.shape, cuts)
        if value.shape != shape or value.is_floating_point() != held.is_floating_point():
            raise ValueError(
                f"the adapter has {value.dtype} {list(value.shape)} for {type(module).__name__}'s "
                f"{name}, which is {held.dtype} {list(shape)}: load it into the model that it was "
                "trained on"
            )


def _give_adapters(layer: MoELayer, state: Tensors) -> None:
    experts = layer.experts
    if state:
        if not experts.lora_rank:
            late_adapters.watch(layer)
        experts.load_state_dict(state, strict=False)
        peft_base.remember_trainable(layer)
    elif experts.lora_rank:  # In place, since an optimiser may hold the factors.
        experts.reset_parameter("gate_up_lora_b")
        experts.reset_parameter("down_lora_b")
