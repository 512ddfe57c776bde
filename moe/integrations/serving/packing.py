"""A checkpoint's experts in the format that a back end serves them in."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from moe.formats.weight import QuantizedWeight, Weight, as_projection, quantize

_AT_ONCE = 2**24  # weights; packing takes some 40 bytes of scratch for each


class Packed(NamedTuple):
    gate_up: Weight
    down: Weight
    declined: str | None = None  # If set, the weights are those that were given.


def pack_layer(gate_up: Weight, down: Weight, format: str) -> Packed:
    """Both projections in `format`, which `served_format` gave, unless they do not suit it."""
    return Packed(pack(gate_up, format), pack(down, format))


def pack(weight: Weight, format: str) -> Weight:
    """One projection in `format`, unchecked: an update must keep the format of the first load."""
    if as_projection(weight).format.name == format:
        return weight
    if isinstance(weight, Tensor):
        return _pack_rows(weight, format)
    return replace(weight, format=format)


def _pack_rows(weight: Tensor, format: str) -> QuantizedWeight:
    """Rows are packed alone, so several experts can pass as one, which saves launches."""
    experts, rows, depth = weight.shape
    most = max(1, _AT_ONCE // (rows * depth))
    group = max(count for count in range(1, most + 1) if experts % count == 0)
    packed = quantize(weight.reshape(experts // group, group * rows, depth), format)
    return packed.map(lambda tensor: tensor.view(experts, rows, -1))
