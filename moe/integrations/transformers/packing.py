"""Quantises the routed experts of a loaded model."""

import copy
from typing import Any, NoReturn

from torch import nn

from moe.formats.weight import quantize
from moe.integrations.transformers import NAME
from moe.integrations.transformers.activation import ExpertsModule, fused_activation
from moe.integrations.transformers.plugin import register_transformers
from moe.integrations.transformers.weights import FORMAT, is_hooked, plain_weight, weight_names


def quantize_experts(model: nn.Module, format: str, **options: Any) -> nn.Module:
    """Quantise a transformers model's routed experts in place, and run them on the kernels.

    The formats and options are `moe.quantize`'s. One layer at a time is held twice.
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
    for module in found.values():
        _quantize(module, format, options)
    for owner in model.modules():
        # transformers would load the packed values back as ordinary weights.
        if hasattr(type(owner), "set_experts_implementation"):
            vars(owner)["save_pretrained"] = _refuse_to_save
    return model


def _check(name: str, module: ExpertsModule) -> None:
    weight = module.down_proj
    if FORMAT in vars(module) or weight.element_size() == 1:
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


def _quantize(module: ExpertsModule, format: str, options: dict[str, Any]) -> None:
    whole = {key: value for key, value in options.items() if key != "parts"}
    weights = {
        name: quantize(plain_weight(module, name), format, **own)  # type: ignore[arg-type]
        for name, own in zip(weight_names(module), (options, whole), strict=True)
    }
    for name, weight in weights.items():
        tensors = weight.tensors()
        setattr(module, name, nn.Parameter(tensors.pop("values"), requires_grad=False))
        for field, tensor in tensors.items():
            module.register_buffer(f"{name}_{field}", tensor)
    setattr(module, FORMAT, format)
    # No other implementation can read them now, whatever the model is switched to.
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = NAME


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "transformers cannot load experts that quantize_experts() has packed: keep the original "
        "checkpoint, and call quantize_experts() after loading it"
    )
