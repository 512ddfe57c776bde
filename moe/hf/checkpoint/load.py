"""One layer of a checkpoint as a `MoELayer`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from moe.formats.weight import QuantizedWeight, Weight
from moe.hf.checkpoint import decoders
from moe.hf.checkpoint.layouts import (
    Expert,
    StoredLayer,
    check_nothing_is_left,
    find_block,
    find_layout,
)
from moe.hf.checkpoint.rules import Rules, read_quantization
from moe.hf.checkpoint.schemes import check_method
from moe.hf.checkpoint.tensors import Checkpoint
from moe.hf.checkpoint.weights import Reader, stack
from moe.hf.config.fields import Fields
from moe.hf.config.keywords import read_config
from moe.hf.source import Source

if TYPE_CHECKING:  # The layer imports this module, and passes its own class.
    from moe.nn.layer import MoELayer

_Layer = TypeVar("_Layer", bound="MoELayer")


def from_pretrained(
    cls: type[_Layer],
    source: str | os.PathLike[str],
    layer: int | None,
    *,
    revision: str | None = None,
    prefix: str | None = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    **overrides: Any,
) -> _Layer:
    """The MoE block of decoder layer `layer`, in eval mode.

    Args:
        cls: The class to build.
        source: A folder or a hub id.
        layer: The decoder layer's index. Dense layers count.
        revision: The hub's branch, tag or commit.
        prefix: The block's name in the checkpoint, if it is not a usual one.
        device: Where the weights go.
        dtype: Of the unquantised weights; by default the checkpoint's.
        **overrides: Other keywords of `MoELayer`.
    """
    if layer is None:
        raise ValueError(f"a checkpoint has many layers: pass one of {source}'s, as in layer=3")
    files = Source.of(source, revision)
    config = files.config()
    fields, keywords = Fields(config, layer), read_config(config, layer, **overrides)
    checkpoint = Checkpoint(files)
    prefix = prefix.rstrip(".") + "." if prefix else find_block(checkpoint.files, layer)
    rules = _read_rules(config, checkpoint)
    try:
        layout = find_layout(checkpoint, prefix, keywords, fields.family)
    except ValueError:
        if rules:  # An unknown quantiser, with names of its own, is then the cause.
            check_method(rules.method)
        raise
    dtype = dtype or _stored_dtype(checkpoint, layout, fields)
    built = cls(**keywords, device="meta", dtype=dtype)
    sizes = built.latent_size or built.hidden_size, built.intermediate_size
    ranks = built.split.tp_rank, built.split.tp_size
    reader = Reader(
        checkpoint, rules, *sizes, *ranks, fields.family.interleaved, keywords["expert_bias"]
    )
    for matrix in layout.experts[0]:  # Refuse a scheme before any weight is read.
        reader.decoder(matrix)
    check_nothing_is_left(layout, checkpoint.files, prefix, overrides)
    device = torch.get_default_device() if device is None else torch.device(device)
    state = _read_whole(built, checkpoint, layout, device)
    state |= _read_routed(built, reader, layout.experts, device, dtype)
    state |= _read_dense(reader, layout, keywords, device, dtype)
    built.load_state_dict(built.state_dict(keep_vars=True) | state, assign=True)
    built.model_type = fields.values.get("model_type")
    return built.eval()


def _read_rules(config: Mapping[str, Any], checkpoint: Checkpoint) -> Rules | None:
    scaled = any(name.endswith("scale") for name in checkpoint.files)
    settings = read_quantization(config, checkpoint.source if scaled else None)
    return Rules(settings) if settings else None


def _stored_dtype(checkpoint: Checkpoint, layout: StoredLayer, fields: Fields) -> torch.dtype:
    down = layout.experts[0][-1]
    if "weight" in down.parts and checkpoint.dtype(down.parts["weight"]) in decoders.FLOATS:
        return checkpoint.dtype(down.parts["weight"])
    # Quantised experts take 16-bit activations.
    named = fields.values.get("dtype") or fields.values.get("torch_dtype")
    return torch.float16 if named == "float16" else torch.bfloat16


def _read_whole(
    built: "MoELayer", checkpoint: Checkpoint, layout: StoredLayer, device: torch.device
) -> dict[str, Tensor]:
    state, empty = {}, built.state_dict(keep_vars=True)
    if built.router.selection_bias is not None:  # The checkpoint may have none.
        state["router.selection_bias"] = torch.zeros_like(
            built.router.selection_bias, device=device
        )
    for key, name in layout.parameters.items():
        stored = checkpoint.read(name)
        if stored.shape != empty[key].shape or stored.dtype not in decoders.FLOATS:
            raise ValueError(
                f"{name} is {stored.dtype} {list(stored.shape)}, but the config implies floats "
                f"{list(empty[key].shape)}: check config.json and the overrides"
            )
        # Rounding a router that was trained in fp32 would change which experts it picks.
        wide = key == "router.weight" and built.router.logits_dtype == stored.dtype == torch.float32
        state[key] = stored.to(device, stored.dtype if wide else empty[key].dtype, copy=True)
    return state


def _read_routed(
    built: "MoELayer",
    reader: Reader,
    experts: list[Expert],
    device: torch.device,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """Install this rank's weights, and return its biases."""
    count = built.experts.count
    own = experts[built.split.ep_rank * count :][:count]
    found: dict[str, Any] = stack(map(reader.read, own), count, device, dtype)
    gate_up, down = found.pop("gate_up"), found.pop("down")
    if len(found) != (expected := 0 if built.experts.down_bias is None else 2):
        raise ValueError(
            f"the checkpoint's experts have {' and '.join(found) or 'no bias'}, unlike its "
            f"config: pass expert_bias={not expected}"
        )

    def checked(weight: Weight, name: str, matrices: slice) -> Weight:
        if not isinstance(weight, QuantizedWeight):
            return weight
        weight.check_scales(f"the checkpoint's {name}", built.split.ep_rank * count)
        scale = reader.input_scale(matrix for expert in experts for matrix in expert[matrices])
        return weight if scale is None else replace(weight, input_scale=scale.to(device))

    built.experts.set_weights(
        checked(gate_up, "gate_up", slice(-1)),
        checked(down, "down", slice(-1, None)),
        grouped=reader.has_groups(own[0][-1]),
    )
    return {f"experts.{name}": bias for name, bias in found.items()}


def _read_dense(
    reader: Reader,
    layout: StoredLayer,
    keywords: Mapping[str, Any],
    device: torch.device,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """The shared experts and latent projections run as dense matrices, so they are dequantised."""

    def read(matrices: Expert, bias: str, **sizes: Any) -> dict[str, Tensor]:
        biased = bool(keywords.get(bias))
        found = stack([replace(reader, biased=biased, **sizes).read(matrices)], 1, device, dtype)
        if any((f"{name}_bias" in found) != biased for name in found.keys() & {"gate_up", "down"}):
            raise ValueError(
                f"{matrices[-1].name} has {'no' if biased else 'a'} bias, unlike its config: pass "
                f"{bias}={not biased}"
            )
        for name, weight in found.items():
            if isinstance(weight, QuantizedWeight):
                weight.check_scales(f"{name} of {matrices[-1].name.rpartition('.')[0]}")
        return {
            n: (w if isinstance(w, Tensor) else w.dequantize(dtype))[0] for n, w in found.items()
        }

    state: dict[str, Tensor] = {}
    hidden = keywords["hidden_size"]
    if layout.shared:
        width = keywords["shared_intermediate_size"]
        shared = read(layout.shared, "shared_bias", hidden_size=hidden, intermediate_size=width)
        state |= {f"shared.{name}": tensor for name, tensor in shared.items()}
    for key, matrix in layout.latent.items():
        shape = hidden, keywords["latent_size"]
        rows, depth = shape if key == "latent.up" else shape[::-1]
        whole = {"hidden_size": rows, "intermediate_size": depth, "tp_rank": 0, "tp_size": 1}
        for name, tensor in read((matrix,), "latent_bias", **whole).items():
            state[key + name.removeprefix("down")] = tensor
    return state
