"""The functions that transformers calls in place of its experts modules' `forward`.

They read the module's own tensors on every call, so that training, offloading,
adapters that replace a weight, and torch.compile all see what they would without them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.utils import logging

from moe.formats.weight import QuantizedWeight, Weight
from moe.functional import fused_experts
from moe.integrations.transformers.activation import (
    ExpertsModule,
    fused_activation,
    new_options,
    normalizes,
)
from moe.integrations.transformers.lora import lent_adapter
from moe.integrations.transformers.weights import fp8_weight, is_packed, plain_weight, weight_names

_LOGGER = logging.get_logger("transformers.moe")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def plain_forward(
    module: ExpertsModule, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    activation = fused_activation(module)
    if activation is None:
        if is_packed(module):
            raise ValueError(
                f"{type(module).__name__} was packed, and has since been given an activation or "
                "norm that the kernels lack: leave this model unquantised"
            )
        _report_unfused(module)
        stock = ALL_EXPERTS_FUNCTIONS["grouped_mm"]
        return stock(module, hidden_states, top_k_index, top_k_weights)
    weights = [plain_weight(module, name) for name in weight_names(module)]
    return _run(module, hidden_states, weights, top_k_index, top_k_weights, activation)


def fp8_forward(
    module: ExpertsModule, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Run `FP8Experts`. Their weights are frozen, and gradients pass through them."""
    if module.down_proj.element_size() > 1:  # The checkpoint left this layer unquantised.
        return plain_forward(module, hidden_states, top_k_index, top_k_weights)
    if "parametrizations" in module._modules:
        raise ValueError(
            f"an adapter is being added to the fp8 values of {type(module).__name__}, without "
            "their scales: load the model with FineGrainedFP8Config(dequantize=True)"
        )
    gate_up, down = (fp8_weight(module, name) for name in weight_names(module))
    activation = fused_activation(module)
    if activation is None:
        if unknown := new_options(module):
            raise ValueError(
                f"{type(module).__name__} has {unknown[0]}, which moe does not know: upgrade "
                "moe-triton, or use another experts_implementation"
            )
        _report_unfused(module)
        return _one_by_one(module, hidden_states, gate_up, down, top_k_index, top_k_weights)
    return _run(module, hidden_states, [gate_up, down], top_k_index, top_k_weights, activation)


def _run(
    module: ExpertsModule,
    x: Tensor,
    weights: list[Weight],
    ids: Tensor,
    topk_weights: Tensor,
    activation: str,
) -> Tensor:
    (first, second), (gate_up, down) = weight_names(module), weights
    if isinstance(down, Tensor):
        dtype, count = down.dtype, down.shape[0]
    else:
        dtype, count = torch.bfloat16 if x.dtype == torch.float32 else x.dtype, len(down.values)
    out = fused_experts(
        _cast(x, dtype),
        gate_up,
        down,
        ids,
        topk_weights,
        activation,
        gate_up_bias=getattr(module, f"{first}_bias") if module.has_bias else None,
        down_bias=module.down_proj_bias if module.has_bias else None,
        gate_up_lora=lent_adapter(module, first, gate_up),
        down_lora=lent_adapter(module, second, down),
        total_experts=_total_experts(module, count),
        interleaved=module.has_gate and not module.is_concatenated,
    )
    return _cast(out, x.dtype)


def _normalized(module: ExpertsModule, rows: Tensor, ids: Tensor) -> Tensor:
    if hasattr(module, "_apply_post_expert_norm"):
        return module._apply_post_expert_norm(rows, ids)
    return module.post_expert_norm(rows)  # as in transformers 5.20


def _total_experts(module: ExpertsModule, local: int) -> int:
    """Under expert parallelism only the config still counts the experts of all ranks."""
    config = module.config.__dict__  # Its attribute look-up is slow.
    for name in _EXPERT_COUNTS:
        if isinstance(config.get(name), int):
            return max(config[name], local)
    return local


def _one_by_one(
    module: ExpertsModule,
    x: Tensor,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    ids: Tensor,
    topk_weights: Tensor,
) -> Tensor:
    """Run the experts with the module's own activation, dequantising one at a time."""
    activate = module._apply_gate if module.has_gate else module.act_fn
    count, out = down.shape[0], torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        if 0 <= expert < count:
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            first, second = (
                weight.shard(0, expert, count).dequantize(x.dtype)[0] for weight in (gate_up, down)
            )
            rows = F.linear(activate(F.linear(x[tokens], first)), second)
            if normalizes(module):
                rows = _normalized(module, rows, ids[tokens, slots])
            out = out.index_add(0, tokens, rows.float() * topk_weights[tokens, slots, None].float())
    return out.to(x.dtype)


def _report_unfused(module: ExpertsModule) -> None:
    if not torch.compiler.is_compiling():
        _LOGGER.warning_once(
            f"{type(module).__name__} has an activation or norm that moe does not fuse, so these "
            "experts run in PyTorch: the results are right, but no faster."
        )


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # A no-op `to` costs host time.
