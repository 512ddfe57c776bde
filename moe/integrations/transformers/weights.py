"""An experts module's tensors, viewed as `fused_experts` takes them."""

import math
import uuid
from typing import Any

import torch
from torch import Tensor

from moe.formats.scale_checks import shared_input_scale
from moe.formats.weight import QuantizedWeight, Weight, repeat_scales
from moe.hf.checkpoint.decoders import float_scales
from moe.integrations.transformers import NAME
from moe.integrations.transformers.activation import ExpertsModule

FORMAT = "_moe_format"  # the attribute that `quantize_experts` sets
FIELDS = "scales", "zeros", "input_scale", "global_scales"  # the buffers beside a packed weight
_MARK = "_moe_packing"


def is_hooked(module: object) -> bool:
    """Whether the module runs on the model's `experts_implementation`."""
    return {"has_gate", "is_concatenated", "config"} <= vars(module).keys()


def is_packed(module: object) -> bool:
    return FORMAT in vars(module)


def is_fp8(module: ExpertsModule) -> bool:
    """Whether transformers holds the experts quantised, in `FP8Experts`."""
    return hasattr(module, "down_proj_scale_inv") and module.down_proj.element_size() == 1


def runs_on_moe(config: Any) -> bool:
    return getattr(config, "_experts_implementation", None) == NAME


def weight_names(module: ExpertsModule) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def mark_buffers(module: ExpertsModule) -> None:
    """Mark them as one set, since `functional_call` may replace some and leave others."""
    mark = uuid.uuid4().hex
    for name in weight_names(module):
        for field in FIELDS:
            if (buffer := module._buffers.get(f"{name}_{field}")) is not None:
                setattr(buffer, _MARK, mark)


def plain_weight(module: ExpertsModule, name: str) -> Weight:
    """A weight that transformers has not quantised, though `quantize_experts` may have."""
    values = getattr(module, name)
    if (format := module.__dict__.get(FORMAT)) is None:
        return values.mT if module.is_transposed else values
    # `functional_call` sets a tensor that the module lacks as a plain attribute.
    keys, buffers = {field: f"{name}_{field}" for field in FIELDS}, module._buffers
    tensors = {field: buffers.get(key, module.__dict__.get(key)) for field, key in keys.items()}
    if not torch.compiler.is_compiling():
        mark = getattr(tensors["scales"], _MARK, None)
        for field, tensor in tensors.items():
            if getattr(tensor, _MARK, mark) != mark:
                raise ValueError(
                    f"{keys[field]} does not belong to the scales that the experts were given: "
                    "use a model that quantize_experts() has packed with the same options"
                )
    return QuantizedWeight(values[:, 0] if values.dim() == 4 else values, format=format, **tensors)


def fp8_weight(module: ExpertsModule, name: str) -> QuantizedWeight:
    """A weight of `FP8Experts`, detached, since transformers marks fp8 tensors as trainable."""
    values = getattr(module, name).detach()
    scales = getattr(module, f"{name}_scale_inv").detach()
    exponents = scales.element_size() == 1
    if values.dtype == torch.int8:  # two fp4 values a byte
        if not exponents:
            raise ValueError(
                f"{name} is fp4 with {scales.dtype} scales, which is not supported: only ue8m0 "
                "scales are; use another experts_implementation"
            )
        return QuantizedWeight(values.view(torch.uint8), scales.view(torch.uint8), "mxfp4")
    if exponents and tuple(module.block_size or ()) == (1, 32):
        return QuantizedWeight(values, scales.view(torch.uint8), "mxfp8")
    scales = float_scales(scales)
    if module.block_size is not None:
        if any(size > 128 or size & (size - 1) for size in module.block_size):
            raise ValueError(
                f"weight_block_size={list(module.block_size)} is not supported: each side must be "
                "a power of two up to 128; use another experts_implementation"
            )
        if name == "gate_up_proj":
            scales = _halves_on_one_grid(scales, values.shape[1] // 2, module.block_size[0])
        return QuantizedWeight(values, scales, "fp8")
    input_scale = None
    if module.activation_scheme == "static":
        input_scale = shared_input_scale(getattr(module, f"{name}_activation_scale").detach())
    return QuantizedWeight(values, scales, "fp8_tensor", input_scale=input_scale)


def _halves_on_one_grid(scales: Tensor, half: int, block: int) -> Tensor:
    """Checkpoints cut gate and up into blocks apart, so each half may end in a partial one."""
    if half % block == 0 or scales.shape[1] != 2 * -(-half // block):
        return scales
    halves = repeat_scales(scales.unflatten(1, (2, -1)), 2, half, block, math.gcd(half, block))
    return halves.flatten(1, 2)
