"""PEFT's LoRA on the experts, in low rank.

PEFT adds each adapter to its weight for the length of a call. For experts that run on the kernels,
the factors are lent to the module instead, and `fused_experts` takes them as they are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from moe.formats.weight import QuantizedWeight, Weight
from moe.inputs import LoRA
from moe.integrations.transformers import NAME
from moe.integrations.transformers.activation import ExpertsModule, fused_activation
from moe.integrations.transformers.weights import is_hooked, weight_names


def install(wrapper_class: Any) -> None:
    """Change PEFT's `ParamWrapper`, once."""
    if hasattr(wrapper_class, "_merge_for_call"):
        return
    wrapper_class._merge_for_call = wrapper_class._activate_lora
    wrapper_class._activate_lora = _activate


def lent_adapter(module: ExpertsModule, name: str, weight: Weight) -> LoRA | None:
    adapter = module.__dict__.get(f"_moe_{name}_lora")
    if adapter and isinstance(weight, QuantizedWeight) and adapter.a.shape[2] != weight.shape[2]:
        raise ValueError(
            f"PEFT sized the adapters of {name} by its packed {weight.format} values: load the "
            "model unquantised, call get_peft_model(), and then moe.quantize_experts()"
        )
    return adapter


@contextmanager
def _activate(wrapper: Any, active_adapters: list[str]) -> Iterator[None]:
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    adapters = [adapter for adapter in active_adapters if adapter in wrapper.lora_A]
    if not (adapters and _runs_on_kernels(module) and name in weight_names(module)):
        with wrapper._merge_for_call(active_adapters):
            yield
        return
    setattr(module, f"_moe_{name}_lora", _join([_factors(wrapper, one) for one in adapters]))
    try:
        yield
    finally:
        setattr(module, f"_moe_{name}_lora", None)


def _runs_on_kernels(module: Any) -> bool:
    return (
        is_hooked(module)
        and module.config._experts_implementation == NAME
        and fused_activation(module) is not None
    )


def _factors(wrapper: Any, adapter: str) -> LoRA:
    """Views of PEFT's A [E r, in] and B [out, r E]."""
    experts = wrapper.num_experts
    a = wrapper.lora_A[adapter].weight.unflatten(0, (experts, -1))
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, experts)).permute(2, 0, 1)
    swapped = getattr(wrapper, "_did_swap_in_out_features", False)
    if not (swapped or wrapper.get_base_layer().is_transposed):  # Early releases mixed them up.
        a, b = b.mT, a.mT
    return LoRA(a, b, wrapper.scaling[adapter])


def _join(adapters: list[LoRA]) -> LoRA:
    """A sum of adapters is one adapter, of their ranks together."""
    if len(adapters) == 1:
        return adapters[0]
    a = torch.cat([adapter.a for adapter in adapters], 1)
    return LoRA(a, torch.cat([adapter.b * adapter.scale for adapter in adapters], 2), 1.0)
