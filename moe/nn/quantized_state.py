"""How the routed experts' quantised weights lie in buffers and in a state dict."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from moe.formats.registry import PLAIN, get_format
from moe.formats.weight import QuantizedWeight, as_projection

WEIGHTS = ("gate_up", "down")
# By `QuantizedWeight`'s fields: what follows a weight's name in the tensor's key.
SUFFIXES = {
    "values": "",
    "scales": "_scales",
    "zeros": "_zeros",
    "input_scale": "_input_scale",
    "global_scales": "_global_scales",
}
SCALES = tuple(name + suffix for name in WEIGHTS for suffix in SUFFIXES.values() if suffix)


class FormatName(str):
    """A format's name that also answers as its tensor, which is what accelerate takes it for."""

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        return encode(self, "cpu").to(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in ("data_ptr", "device", "dtype", "shape"):
            raise AttributeError(name)
        return getattr(self.to("cpu"), name)


def encode(format: str, device: torch.device | str) -> Tensor:
    """The name as a tensor, since safetensors holds nothing else."""
    return torch.tensor(list(format.encode()), dtype=torch.uint8, device=device)


def decode(codes: Tensor) -> str:
    return bytes(int(code) for code in codes.tolist()).decode()


def wrap(stored: Mapping[str, Any], name: str, format: str) -> QuantizedWeight:
    """The weight whose values are `stored[name]`."""
    tensors: Any = {field: stored.get(name + suffix) for field, suffix in SUFFIXES.items()}
    return QuantizedWeight(format=format, **tensors)


def flatten(weights: Iterable[QuantizedWeight]) -> dict[str, Tensor]:
    """The tensors of `gate_up` and `down`, by their keys."""
    return {
        name + SUFFIXES[field]: tensor
        for name, weight in zip(WEIGHTS, weights, strict=True)
        for field, tensor in weight.tensors().items()
    }


def keep_rows_apart(values: Tensor, format: str) -> Tensor:
    """A rank's slice of packed rows, as [E, rows, 1, words] if it ends inside a packed run.

    Laid end to end, such slices would not be the whole row. With a dimension for the ranks, a
    checkpoint refuses another split, and `join_rows` can repack what was gathered.
    """
    packing = get_format(format).packing
    if packing is None or values.element_size() == 1:
        return values
    return values.unsqueeze(2) if values.shape[2] % packing.lengths[values.dtype][0] else values


def join_rows(values: Any, format: str) -> Any:
    """Undo `keep_rows_apart`, for the slices of one rank or of all."""
    if getattr(values, "ndim", 0) != 4 or (packing := get_format(format).packing) is None:
        return values
    if values.shape[2] == 1:
        return values.squeeze(2)
    rows = ([packing.unpack(part) for part in expert.unbind(1)] for expert in values)
    return torch.stack([packing.pack(torch.cat(parts, 1)) for parts in rows])


def left_behind(tensors: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """The zero points and further scales in `tensors` that belong to another weight.

    They are still the layer's `own`, although their weight's values and scales are not.
    """
    kept = [key for key, tensor in own.items() if tensors.get(key) is tensor is not None]
    replaced = tuple(name for name in WEIGHTS if name not in kept and f"{name}_scales" not in kept)
    return [key for key in kept if key.startswith(replaced)]


def takes_groups(format: str | None) -> bool:
    """Whether the user chooses between groups and one scale a row."""
    quantize: Any = format and get_format(format).quantize
    return bool(quantize) and "group_size" in inspect.signature(quantize).parameters


def groups_by_default(format: str) -> bool:
    block = get_format(format).block
    return block is not None and block[1] > 0


def recipe_of(gate_up: QuantizedWeight) -> tuple[torch.dtype, dict[str, Any]]:
    """A dtype and options with which `quantize` gives tensors like those of `gate_up`."""
    overall = gate_up.scales if gate_up.global_scales is None else gate_up.global_scales
    options = {
        "group_size": as_projection(gate_up).block[1],
        "zero_point": gate_up.zeros is not None,
        "parts": overall.shape[1],
    }
    format: Any = get_format(gate_up.format)
    known = inspect.signature(format.quantize).parameters
    # Only int4's scales take the weights' dtype, and every format takes bfloat16 weights.
    dtype = gate_up.scales.dtype
    dtype = dtype if format.bits == 4 and dtype in PLAIN else torch.bfloat16
    return dtype, {name: value for name, value in options.items() if name in known}
