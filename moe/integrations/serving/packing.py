"""A checkpoint's experts in the format that a back end serves them in."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from moe.formats.registry import FORMATS
from moe.formats.weight import QuantizedWeight, Weight, as_projection, map_weight, quantize

FP7_ERROR_BOUND = 0.005  # relative to the norm of a projection's fp8 weights
_FP7_RATIO = 256.0  # An fp8 value is this many times its fp7 code.
_AT_ONCE = 2**24  # Packing takes some 40 bytes of scratch memory for each of these weights.


class Packed(NamedTuple):
    gate_up: Weight
    down: Weight
    declined: str | None = None  # If this is set, the weights are the given ones, unchanged.


def pack_layer(gate_up: Weight, down: Weight, format: str) -> Packed:
    """Both projections in `format`, which `served_format` gave, unless they do not suit it."""
    for weight in (gate_up, down):
        if reason := group_refusal(format, as_projection(weight).block[1]):
            return Packed(gate_up, down, reason)
    try:
        packed = Packed(pack(gate_up, format), pack(down, format))
    except ValueError as error:
        return Packed(gate_up, down, str(error))
    reason = error_refusal(gate_up, packed.gate_up) or error_refusal(down, packed.down)
    return Packed(gate_up, down, reason) if reason else packed


def error_refusal(source: Weight, packed: Weight) -> str | None:
    """Why `packed` is too far from `source`. Only fp7's error depends on the weights."""
    is_fp7 = as_projection(packed).format.name == "fp7"
    if is_fp7 and (added := added_error(source, packed)) > FP7_ERROR_BOUND:
        return f"fp7 would add an error of {added:.2%}, over its bound of {FP7_ERROR_BOUND:.1%}"
    return None


def harmed_by_update(layer: str, reason: str) -> str:
    """The warning for a layer that keeps its format, since CUDA graphs hold its kernels."""
    remedy = "Restart to run them in fp8."
    return f"The updated experts of {layer} stay packed, although {reason}. {remedy}"


def group_refusal(format: str, group: int) -> str | None:
    """Why weights with a scale for each `group` along K gain nothing from `format`."""
    fp8 = FORMATS[format].fp8
    if fp8 is None or FORMATS[format].activation_group(group):
        return None
    return f"{format} needs groups of {fp8.least_group} or more, and these are groups of {group}"


def pack(weight: Weight, format: str) -> Weight:
    """One projection in `format`, whatever the error: an update must keep the first format."""
    if as_projection(weight).format.name == format:
        return weight
    experts = weight.shape[0]
    packed = quantize(_merge_experts(weight, weight), format)
    return packed.map(lambda tensor: tensor.view(experts, -1, tensor.shape[2]))


def unpack(packed: QuantizedWeight) -> Weight:
    """bf12 as bf16, or fp7 as block fp8. Packing the result gives the same bytes again."""
    if packed.format == "bf12":
        return packed.dequantize(torch.bfloat16)
    codes = replace(packed, scales=torch.full_like(packed.scales, _FP7_RATIO))
    return QuantizedWeight(codes.dequantize(torch.float8_e4m3fn), packed.scales / _FP7_RATIO, "fp8")


def added_error(source: Weight, packed: Weight) -> float:
    """The norm of what packing changed, over the norm of the weights."""
    pieces = (as_projection(_merge_experts(it, source)).by_expert() for it in (source, packed))
    norms = []
    for before, after in zip(*pieces, strict=True):
        exact = before.dequantize(torch.float32)
        norms.append(torch.stack(((after.dequantize(torch.float32) - exact).norm(), exact.norm())))
    change, size = torch.stack(norms).norm(dim=0).tolist()
    return change / size if size else 0.0


def _merge_experts(weight: Weight, like: Weight) -> Weight:
    """View several experts as one, to save launches, unless a scale block would span two."""
    experts, rows, depth = like.shape
    if not isinstance(like, Tensor) and rows % (as_projection(like).block[0] or rows + 1):
        return weight
    most = max(1, _AT_ONCE // (rows * depth))
    group = max(count for count in range(1, most + 1) if experts % count == 0)
    return map_weight(lambda it: it.reshape(experts // group, -1, it.shape[2]), weight)
