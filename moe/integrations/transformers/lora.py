"""PEFT's LoRA on the experts, in low rank.

PEFT adds each adapter to its weight for the length of a call. For experts that run on the kernels,
the factors are lent to the module instead, and `fused_experts` takes them as they are.

Releases of PEFT differ in how they lay the factors out. So a tiny adapter is made once, and its
factors are compared with the change that PEFT computes from them.
"""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from moe.formats.weight import QuantizedWeight, Weight
from moe.inputs import LoRA
from moe.integrations.transformers import packed
from moe.integrations.transformers.activation import ExpertsModule, fused_activation
from moe.integrations.transformers.patches import warn_of_change, wrap
from moe.integrations.transformers.weights import (
    fp8_weight,
    is_fp8,
    is_hooked,
    is_packed,
    plain_weight,
    runs_on_moe,
    weight_names,
)

_BY_PEFT = "PEFT merges adapters on every call, which is slower, and raises for quantised experts"
_UNMERGED = "merging into packed experts raises"
# By the experts' `is_transposed`: whether PEFT's A belongs to the outputs, and its B to the inputs.
_SWAPS: dict[bool, bool] = {}


@cache
def install() -> None:
    """Wrap PEFT's layer for parameters, if PEFT is installed."""
    if find_spec("peft") is None:
        return
    try:
        for transposed in (False, True):
            wrapper_class, _SWAPS[transposed] = _try_adapter(transposed)
    except Exception as error:  # Whatever has changed, PEFT's own way still gives right results.
        warn_of_change(f"PEFT's adapters on parameters have changed ({error!r})", _BY_PEFT)
        return
    wrap(wrapper_class, "forward", _forward, _BY_PEFT)
    wrap(wrapper_class, "get_param", _get_param, "adapters must be added before packing")
    wrap(wrapper_class, "merge", _merge, _UNMERGED)
    wrap(wrapper_class, "unmerge", _unmerge, _UNMERGED)


def lent_adapter(module: ExpertsModule, name: str, weight: Weight) -> LoRA | None:
    adapter = module.__dict__.get(f"_moe_{name}_lora")
    if adapter and isinstance(weight, QuantizedWeight) and adapter.a.shape[2] != weight.shape[2]:
        raise ValueError(
            f"PEFT sized the adapters of {name} by its packed {weight.format} values: load the "
            "model unquantised, call get_peft_model(), and then moe.quantize_experts()"
        )
    return adapter


def _try_adapter(transposed: bool) -> tuple[type, bool]:
    """PEFT's class for adapters on a parameter, and whether it swaps the factors."""
    import peft

    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
        experts: Any = nn.Module()
        experts.is_transposed, experts.matrices = transposed, nn.Parameter(torch.zeros(3, 4, 4))
        targets = {"target_modules": [], "target_parameters": ["experts.matrices"]}
        config = peft.LoraConfig(r=2, lora_alpha=6, init_lora_weights=False, **targets)
        model = peft.inject_adapter_in_model(config, nn.ModuleDict({"experts": experts}).float())
    wrapper = model.experts
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        change = wrapper.get_delta_weight("default")
        if wrapper.parameter_name == "matrices" and _adapters_to_lend(wrapper) == ["default"]:
            for swapped in (False, True):
                a, b, scale = _factors(wrapper, "default", swapped)
                if torch.allclose(scale * b @ a, change.mT if transposed else change, atol=1e-4):
                    return type(wrapper), swapped
    raise ValueError("their factors have a new layout")


def _forward(method: Callable[..., Any], wrapper: Any, *args: Any, **keywords: Any) -> Any:
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    lends = _is_experts_weight(module, name) and fused_activation(module) is not None
    if not lends or "adapter_names" in keywords or not (adapters := _adapters_to_lend(wrapper)):
        return method(wrapper, *args, **keywords)
    swapped = _SWAPS[bool(module.is_transposed)]
    setattr(module, f"_moe_{name}_lora", _join([_factors(wrapper, a, swapped) for a in adapters]))
    try:
        return wrapper.base_layer(*args, **keywords)
    finally:
        setattr(module, f"_moe_{name}_lora", None)


def _get_param(method: Callable[..., Tensor], wrapper: Any) -> Tensor:
    """PEFT gives adapters the shape and dtype of this. For quantised values it is a placeholder."""
    module, name, stored = wrapper.get_base_layer(), wrapper.parameter_name, method(wrapper)
    if not _is_quantized(module, name):
        return stored
    experts, rows, columns = (plain_weight if is_packed(module) else fp8_weight)(module, name).shape
    shape = (experts, columns, rows) if module.is_transposed else (experts, rows, columns)
    return torch.zeros((), dtype=packed.plain_dtype(module), device=stored.device).expand(shape)


def _merge(method: Callable[..., Any], wrapper: Any, *args: Any, **keywords: Any) -> Any:
    """PEFT adds to the stored values, so packed weights become plain ones first."""
    module = wrapper.get_base_layer()
    if _is_quantized(module, wrapper.parameter_name):
        if not is_packed(module):
            raise ValueError(
                f"an adapter cannot be merged into the fp8 values of {type(module).__name__}: load "
                "the model with FineGrainedFP8Config(dequantize=True), and merge it into that"
            )
        packed.unpack(module)
    return method(wrapper, *args, **keywords)


def _unmerge(method: Callable[..., Any], wrapper: Any, *args: Any, **keywords: Any) -> Any:
    if not wrapper.merged:
        return method(wrapper, *args, **keywords)
    return _merge(method, wrapper, *args, **keywords)


def _is_experts_weight(module: Any, name: str) -> bool:
    return is_hooked(module) and runs_on_moe(module.config) and name in weight_names(module)


def _is_quantized(module: Any, name: str) -> bool:
    return _is_experts_weight(module, name) and (is_packed(module) or is_fp8(module))


def _adapters_to_lend(wrapper: Any) -> list[str]:
    """The active adapters; none if they are off, merged, or more than a product of two factors."""
    if wrapper.disable_adapters or wrapper.merged:
        return []
    adapters = [adapter for adapter in wrapper.active_adapters if adapter in wrapper.lora_A]
    is_plain = (
        adapter not in wrapper.lora_variant
        and isinstance(wrapper.lora_dropout[adapter], nn.Identity)
        and wrapper.lora_B[adapter].bias is None
        for adapter in adapters
    )
    return adapters if all(is_plain) else []


def _factors(wrapper: Any, adapter: str, swapped: bool) -> LoRA:
    """Views of PEFT's A [E r, inputs] and B [outputs, r E]."""
    experts = wrapper.num_experts
    a = wrapper.lora_A[adapter].weight.unflatten(0, (experts, -1))
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, experts)).permute(2, 0, 1)
    a, b = (b.mT, a.mT) if swapped else (a, b)
    return LoRA(a, b, wrapper.scaling[adapter])


def _join(adapters: list[LoRA]) -> LoRA:
    """A sum of adapters is one adapter, of their ranks together."""
    if len(adapters) == 1:
        return adapters[0]
    a = torch.cat([adapter.a for adapter in adapters], 1)
    return LoRA(a, torch.cat([adapter.b * adapter.scale for adapter in adapters], 2), 1.0)
