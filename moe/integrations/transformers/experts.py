"""The functions that transformers calls in place of its experts modules' `forward`.

They keep no state and read the module's own tensors on every call, so that training, offloading,
adapters that replace a weight, and torch.compile all see what they would without them.
"""

import math
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.moe import _default_apply_gate, grouped_mm_experts_forward
from transformers.utils import logging

from moe.activations import CLAMP_ALPHA, CLAMP_LIMIT
from moe.formats.weight import QuantizedWeight, repeat_scales
from moe.functional import fused_experts

ExpertsModule: TypeAlias = Any  # transformers gives these modules no common class

_LOGGER = logging.get_logger("transformers.moe")
_CLAMP = CLAMP_ALPHA.value, CLAMP_LIMIT.value
_CLAMPING = ("GptOssExperts", "OpenAIPrivacyFilterExperts", "MiniMaxM3VLExperts")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def plain_forward(
    module: ExpertsModule, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    activation = _fused_activation(module)
    if activation is None:
        _report_unfused(module)
        return grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, down = getattr(module, first), module.down_proj
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    out = fused_experts(
        _cast(hidden_states, down.dtype),
        gate_up,
        down,
        top_k_index,
        top_k_weights,
        activation,
        gate_up_bias=getattr(module, f"{first}_bias") if module.has_bias else None,
        down_bias=module.down_proj_bias if module.has_bias else None,
        total_experts=_total_experts(module, down.shape[0]),
        interleaved=module.has_gate and not module.is_concatenated,
    )
    return _cast(out, hidden_states.dtype)


def fp8_forward(
    module: ExpertsModule, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """For `FP8Experts`. The weights are frozen; gradients pass through them."""
    if module.down_proj.element_size() > 1:  # The checkpoint left this layer unquantised.
        return plain_forward(module, hidden_states, top_k_index, top_k_weights)
    gate_up = _quantized(module, "gate_up_proj" if module.has_gate else "up_proj")
    down = _quantized(module, "down_proj")
    activation = _fused_activation(module)
    if activation is None:
        _report_unfused(module)
        return _one_by_one(module, hidden_states, gate_up, down, top_k_index, top_k_weights)
    x = hidden_states.bfloat16() if hidden_states.dtype == torch.float32 else hidden_states
    total = _total_experts(module, down.values.shape[0])
    out = fused_experts(
        x, gate_up, down, top_k_index, top_k_weights, activation, total_experts=total
    )
    return _cast(out, hidden_states.dtype)


def _fused_activation(module: ExpertsModule) -> str | None:
    """Our name for the module's activation, if it is certainly one of ours."""
    if _normalizes(module) or getattr(module, "gate_softcap", None) is not None:
        return None
    if not module.has_gate:
        return "relu2" if type(module.act_fn) is activations.ReLUSquaredActivation else None
    if "_apply_gate" in module.__dict__:
        return None
    if type(module)._apply_gate is not _default_apply_gate:
        if type(module).__name__ not in (*_CLAMPING, "FP8Experts"):
            return None
        clamp = _clamp(module)
        if clamp != (None, None):
            return "swiglu_clamped" if clamp == _CLAMP else None
    function = type(module.act_fn)
    if function is activations.SiLUActivation or function is nn.SiLU or module.act_fn is F.silu:
        return "swiglu"
    return "geglu" if function is activations.GELUActivation else None


def _clamp(module: ExpertsModule) -> tuple[float | None, float | None]:
    alpha = module.swiglu_alpha if hasattr(module, "swiglu_alpha") else module.alpha
    return alpha, module.swiglu_limit if hasattr(module, "swiglu_limit") else module.limit


def _normalizes(module: ExpertsModule) -> bool:
    """Whether each expert's output passes a norm before it is weighed."""
    return getattr(module, "has_post_expert_norm", False)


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


def _quantized(module: ExpertsModule, name: str) -> QuantizedWeight:
    """A view of the module's weight. transformers marks even fp8 tensors as trainable."""
    values = getattr(module, name).detach()
    scales = getattr(module, f"{name}_scale_inv").detach()
    if values.dtype == torch.int8:  # two fp4 values a byte
        if scales.element_size() != 1:
            raise ValueError(
                f"{name} is fp4 with {scales.dtype} scales, which is not supported: only ue8m0 "
                "scales are; use another experts_implementation"
            )
        return QuantizedWeight(values.view(torch.uint8), scales.view(torch.uint8), "mxfp4")
    scales = _cast(scales, torch.float32)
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
        input_scale = getattr(module, f"{name}_activation_scale").detach().float().amax().view(1)
    return QuantizedWeight(values, scales, "fp8_tensor", input_scale=input_scale)


def _halves_on_one_grid(scales: Tensor, half: int, block: int) -> Tensor:
    """Checkpoints cut gate and up into blocks apart, so each half may end in a partial one."""
    if half % block == 0 or scales.shape[1] != 2 * -(-half // block):
        return scales
    halves = repeat_scales(scales.unflatten(1, (2, -1)), 2, half, block, math.gcd(half, block))
    return halves.flatten(1, 2)


def _one_by_one(
    module: ExpertsModule,
    x: Tensor,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    ids: Tensor,
    topk_weights: Tensor,
) -> Tensor:
    """The module's own activation, with only one expert dequantised at a time."""
    activate = module._apply_gate if module.has_gate else module.act_fn
    count, out = down.shape[0], torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        if 0 <= expert < count:
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            first, second = (
                weight.shard(0, expert, count).dequantize(x.dtype)[0] for weight in (gate_up, down)
            )
            rows = F.linear(activate(F.linear(x[tokens], first)), second)
            if _normalizes(module):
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
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # Even an idle `to` takes time.
