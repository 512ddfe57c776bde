"""Quantises the routed experts of a loaded model."""

from typing import Any

import torch
from torch import nn

from moe.formats.weight import quantize
from moe.integrations.transformers import packed
from moe.integrations.transformers.activation import ExpertsModule, fused_activation
from moe.integrations.transformers.plugin import register_transformers
from moe.integrations.transformers.weights import is_hooked, is_packed, plain_weight, weight_names


def quantize_experts(model: nn.Module, format: str, **options: Any) -> nn.Module:
    """Quantise a transformers model's routed experts in place, and run them on the kernels.

    The formats and options are `moe.quantize`'s. Only one layer at a time is held in both forms.
    """
    register_transformers()
    found = {name: module for name, module in model.named_modules() if is_hooked(module)}
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts that take an experts_implementation: load "
            "its MoE blocks with MoELayer.from_pretrained(), and quantise those"
        )
    for name, module in found.items():
        _check(name, module)
    packed.guard_trainer()
    # Only the first weight has gate and up rows to scale apart.
    each = options, {key: value for key, value in options.items() if key != "parts"}
    for module in found.values():
        weights = {
            name: quantize(plain_weight(module, name), format, **own)  # type: ignore[arg-type]
            for name, own in zip(weight_names(module), each, strict=True)
        }
        packed.pack(module, weights)
    return model


def _check(name: str, module: ExpertsModule) -> None:
    weight = module.down_proj
    if is_packed(module) or weight.element_size() == 1:
        raise ValueError(f"{name} is already quantised: load the unquantised model again")
    if weight.is_meta or hasattr(weight, "to_local"):
        raise ValueError(
            f"{name} is offloaded or sharded: load the model whole, on the CPU if need be, and "
            "quantise it before it is moved"
        )
    if fused_activation(module) is None:
        raise ValueError(
            f"{name} has an activation or norm that the kernels lack: leave this model unquantised"
        )
    for own in weight_names(module):  # Found later, it would leave the earlier layers packed.
        if not torch.stack(getattr(module, own).detach().aminmax()).isfinite().all():
            raise ValueError(f"{name}.{own} holds NaN or infinity: repair it first")
