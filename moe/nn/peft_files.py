"""Saves and loads layers' adapters as the folder that PEFT reads and writes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moe.distributed.shards import whole_shape
from moe.hf.source import Source, read_model_json, require
from moe.inputs import LoRA
from moe.nn.expert_weights import WEIGHTS
from moe.nn.layer import MoELayer
from moe.nn.peft_layout import from_peft, to_peft, weight_names, widen
from moe.nn.routed_experts import FACTORS, RoutedExperts

_CONFIG, _TENSORS, _ROOT = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
# These change the maths, or the base weights, and leave no tensor that would give them away.
_VARIANTS = ("alora_invocation_tokens", "arrow_config", "layer_replication", "use_bdlora")
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "nora")

Layers = nn.Module | Mapping[str, MoELayer]


def save_lora(
    layers: Layers, folder: str | os.PathLike[str], *, interleaved: bool | None = None
) -> None:
    """Write the adapters of `layers` for PEFT and `load_lora`.

    If a layer is split or under FSDP, all ranks call this together, and the first writes.

    Args:
        layers: A model, or its `MoELayer`s by their names in transformers' model, such as
            "model.layers.3.mlp".
        folder: Where the two files go.
        interleaved: The rows of transformers' `gate_up_proj` alternate gate, up, as gpt-oss's do.
            Experts with biases need it said.
    """
    safetensors = require("safetensors.torch", "saving adapters")
    adapted = {name: experts for name, experts in _experts(layers).items() if experts.lora_rank}
    if not adapted:
        raise ValueError("no layer has adapters: call add_lora() first")
    tensors: dict[str, Tensor] = {}
    settings = {}
    for name, experts in adapted.items():
        a, b, *down = (experts.gather(factor).cpu() for factor in FACTORS)
        if _interleaves(experts, interleaved):
            b = b.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        tensors |= to_peft(_ROOT + name, LoRA(a, b, 1), LoRA(down[0], down[1], 1))
        for weight in weight_names(experts.parts == 2):
            settings[f"{name}.{weight}"] = experts.lora_rank, experts.alpha
    rank, alpha = next(iter(settings.values()))
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: r for name, (r, _) in settings.items() if r != rank},
        "alpha_pattern": {name: own for name, (_, own) in settings.items() if own != alpha},
        "target_modules": [],
        "target_parameters": list(settings),
    }
    together = any(e.split.size > 1 or hasattr(e.down_lora_a, "to_local") for e in adapted.values())
    if not together or torch.distributed.get_rank() == 0:
        (path := Path(folder).expanduser()).mkdir(parents=True, exist_ok=True)
        safetensors.save_file(tensors, path / _TENSORS, {"format": "pt"})
        (path / _CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def load_lora(
    layers: Layers, source: str | os.PathLike[str], *, interleaved: bool | None = None
) -> None:
    """Give `layers` the adapters that PEFT or `save_lora` wrote. Each rank keeps its own part.

    Args:
        layers: A model, or `MoELayer`s by name. With names, other modules' adapters are left out.
        source: A folder or a hub id.
        interleaved: As for `save_lora`.
    """
    config, tensors = _read(Source.of(source))
    states = {}
    for name, experts in _experts(layers).items():
        shapes: Any = tuple(
            tuple(whole_shape(shape, experts.cuts(weight)))
            for weight, shape in zip(WEIGHTS, experts.shapes, strict=True)
        )
        if any(adapters := from_peft(name, tensors, config, shapes)):
            states[experts] = _state(experts, adapters, shapes, interleaved)
    blocks = tuple(f"{name}." for name in layers) if isinstance(layers, Mapping) else ("",)
    unused = [key for key in tensors if f".{key}".startswith(tuple(f".{b}" for b in blocks))]
    if not states:
        raise ValueError(
            f"{source} has no adapter for these layers, but {min(tensors, default='nothing')}: "
            'pass them by the names that it uses, as in {"model.layers.3.mlp": layer}'
        )
    if unused:
        raise ValueError(
            f"{source} also holds {unused[0]}, and only routed experts take adapters here: load it "
            "with PEFT, or pass a dict of just those layers that it leaves otherwise unchanged"
        )
    for experts, state in states.items():
        experts.load_state_dict(state, strict=False)


def _experts(layers: Layers) -> dict[str, RoutedExperts]:
    """By their modules' names, without what wrappers add to those."""
    if isinstance(layers, nn.Module):
        layers = {name: m for name, m in layers.named_modules() if isinstance(m, MoELayer)}
    if not isinstance(layers, Mapping) or not all(isinstance(m, MoELayer) for m in layers.values()):
        raise ValueError(f"layers is a {type(layers).__name__}: pass a model, or MoELayers by name")
    added = ("", "_orig_mod", "_checkpoint_wrapped_module")
    return {
        ".".join(part for part in (*name.split("."), "experts") if part not in added): layer.experts
        for name, layer in layers.items()
    }


def _interleaves(experts: RoutedExperts, interleaved: bool | None) -> bool:
    if interleaved is None and experts.parts == 2 and experts.gate_up_bias is not None:
        raise ValueError(
            "PEFT's files do not say in which order gate and up rows come: pass interleaved=True "
            "for gpt-oss, and False for a model whose gate rows come first"
        )
    return bool(interleaved) and experts.parts == 2


def _read(source: Source) -> tuple[dict[str, Any], dict[str, Tensor]]:
    safetensors = require("safetensors", "loading adapters")
    settings, stored = source.find(_CONFIG), source.find(_TENSORS)
    if settings is None or stored is None:
        raise ValueError(
            f"{source.name} lacks {_CONFIG} or {_TENSORS}: pass the folder that save_lora or "
            "PEFT's save_pretrained wrote"
        )
    config = read_model_json(settings)
    refused = [field for field in _VARIANTS if config.get(field)]
    refused += ["peft_type"] * (config.get("peft_type") != "LORA")
    refused += ["init_lora_weights"] * (config.get("init_lora_weights") not in _PLAIN_STARTS)
    if refused:
        raise ValueError(
            f"{settings} has {refused[0]}={config.get(refused[0])!r}, which is not plain LoRA: "
            "merge it with PEFT, and load the merged model"
        )
    try:
        tensors = require("safetensors.torch", "loading adapters").load_file(stored)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{stored} is damaged ({error}): save or fetch it again") from error
    return config, {key.removeprefix(_ROOT): tensor for key, tensor in tensors.items()}


def _state(
    experts: RoutedExperts, adapters: Any, shapes: Any, interleaved: bool | None
) -> dict[str, Tensor]:
    """A layer has one rank and one scale. A projection that the file leaves alone gets zeros."""
    experts.check_not_under_fsdp("load the adapters before fully_shard")
    given = [adapter for adapter in adapters if adapter is not None]
    rank, (like, _, scale) = max(adapter.a.shape[1] for adapter in given), given[0]
    if experts.lora_rank not in (0, rank):
        raise ValueError(
            f"the adapters have rank {rank}, and the layer's {experts.lora_rank}: load them into "
            "a layer that has none"
        )
    factors: list[Tensor] = []
    for adapter, (count, rows, depth) in zip(adapters, shapes, strict=True):
        zeros = LoRA(like.new_zeros(count, 0, depth), like.new_zeros(count, rows, 0), scale)
        factors += widen(adapter or zeros, rank, scale)[:2]
    if _interleaves(experts, interleaved):
        factors[1] = factors[1].unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
    alpha = torch.tensor(scale * rank, dtype=torch.float64, device="cpu")
    return dict(zip(FACTORS, factors, strict=True)) | {"lora_alpha": alpha}
