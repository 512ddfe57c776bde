"""A vLLM layer's bf16 experts as bf12.

Values and scales are parameters with the experts first, so vLLM's reloads, its expert balancer and
its sleep mode treat them as any other weights.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.utils import replace_parameter

from moe.formats.weight import QuantizedWeight, quantize

_AT_ONCE = 2**24  # weights; packing takes some 40 bytes of scratch for each

_log = init_logger("vllm.moe")


def refusal(layer: Any) -> str | None:
    config, engine = layer.moe_config, get_current_vllm_config_or_none()
    if layer.params_dtype != torch.bfloat16:
        return f"they are {layer.params_dtype}, not bfloat16"
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    if sizes != (config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded):
        return "vLLM pads them with values that it leaves unset"
    offload = engine and engine.offload_config
    if offload and (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size):
        return "weights are offloaded"
    return None


def say_unpacked(reason: str) -> None:
    _log.warning_once("--moe-backend moe_bf12 runs experts without packing them: %s.", reason)


def pack(layer: Any, release: bool) -> None:
    """With `release`, the driver gets each matrix's memory back before the next is packed."""
    for name in ("w13_weight", "w2_weight"):
        parameter = getattr(layer, name)
        if parameter.dtype == torch.bfloat16:
            _store(layer, name, _packed(parameter.data))
            if release and parameter.is_cuda:
                torch.cuda.empty_cache()
        if not hasattr(parameter.weight_loader, "repacks"):
            parameter.weight_loader = _repacking(parameter.weight_loader, layer, name)


def _store(layer: Any, name: str, packed: QuantizedWeight) -> None:
    parameter = getattr(layer, name)
    if hasattr(parameter, "_ckpt"):
        _log.warning_once(
            "vLLM's direct weight reload keeps room for bf16 experts, so moe_bf12 frees no memory. "
            "Set VLLM_RELOAD_MODE=layerwise to free it."
        )
        replace_parameter(layer, name, packed.values)
    else:
        parameter.data = packed.values  # `replace_parameter` would keep the larger storage.
    replace_parameter(layer, f"{name}_scale", packed.scales)


def _packed(weight: Tensor) -> QuantizedWeight:
    """Rows are packed alone, so several experts can pass as one, which saves launches."""
    experts, rows, depth = weight.shape
    most = max(1, _AT_ONCE // (rows * depth))
    group = max(count for count in range(1, most + 1) if experts % count == 0)
    packed = quantize(weight.reshape(experts // group, group * rows, depth), "bf12")
    return packed.map(lambda tensor: tensor.view(experts, rows, -1))


def _repacking(load: Callable[..., Any], layer: Any, name: str) -> Callable[..., Any]:
    """`load`, for trainers that call `model.load_weights` on a running model."""

    @functools.wraps(load)
    def load_packed(
        param: Parameter,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> Any:
        arguments = loaded_weight, weight_name, shard_id, expert_id, return_success
        local = layer._map_global_expert_id_to_local_expert_id(expert_id)
        if param.dtype == torch.bfloat16 or local < 0:
            return load(param, *arguments)
        touched = slice(None) if loaded_weight.dim() == 3 else slice(local, local + 1)
        values, scales = param.data[touched], getattr(layer, f"{name}_scale").data[touched]
        weights = QuantizedWeight(values, scales, "bf12").dequantize(torch.bfloat16)
        # Whichever expert the loader picks from this view, it writes the one that was unpacked.
        view = Parameter(weights.expand(len(param), -1, -1), requires_grad=False)
        vars(view).update(vars(param))
        loaded = load(view, *arguments)
        packed = _packed(weights)
        values.copy_(packed.values)
        scales.copy_(packed.scales)
        return loaded

    vars(load_packed)["repacks"] = True
    return load_packed
