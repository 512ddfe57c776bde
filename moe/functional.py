"""`fused_experts`: the one place where the experts' inputs are checked."""

import torch
from torch import Tensor

from moe.activations import get_activation
from moe.formats.base import Projection
from moe.formats.registry import PLAIN
from moe.formats.weight import QuantizedWeight, as_projection
from moe.inputs import Experts, Routing
from moe.ops.experts import run_experts


def fused_experts(
    x: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str = "swiglu",
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    total_experts: int | None = None,
    weight_on_input: bool = False,
    interleaved: bool = False,
) -> Tensor:
    """Send each token through its experts, and sum their outputs by weight.

    Args:
        x: [T, H], in bfloat16, float16 or float32.
        gate_up: [E, 2I, H], gate rows first; [E, I, H] if the activation is not gated.
        down: [E, H, I].
        topk_ids: [T, k], int32 or int64. An id outside 0..E-1 adds nothing.
        topk_weights: [T, k], of any float type.
        activation: "swiglu", "geglu", "relu2" (not gated) or "swiglu_clamped".
        gate_up_bias: [E, 2I], or [E, I] if not gated.
        down_bias: [E, H], added before the weight multiplies.
        total_experts: Under expert parallelism, the number on all ranks. It only guides the choice
            of tiles.
        weight_on_input: Multiply the experts' inputs by the weights, and not their outputs.
        interleaved: The rows of `gate_up` and its bias alternate gate, up.

    Returns:
        [T, H], in the dtype of `x`, or of autocast if that is on.
    """
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        x = x.to(dtype)
        gate_up, down = (w.to(dtype) if _is_plain(w) else w for w in (gate_up, down))  # type: ignore[arg-type]
    experts = gather_experts(
        gate_up, down, activation, gate_up_bias, down_bias, total_experts, interleaved
    )
    routing = Routing(topk_ids, topk_weights)
    _check_call(x, routing, experts)
    if not weight_on_input:
        return run_experts(x, routing, experts)
    # Each (token, slot) becomes a token of its own.
    scaled = (x[:, None] * topk_weights[:, :, None]).to(x.dtype).flatten(0, 1)
    routing = Routing(topk_ids.reshape(-1, 1), topk_weights.new_ones(topk_ids.numel(), 1))
    rows = run_experts(scaled, routing, experts)
    return rows if topk_ids.shape[1] == 1 else rows.unflatten(0, topk_ids.shape).sum(1).to(x.dtype)


def gather_experts(
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    total_experts: int | None = None,
    interleaved: bool = False,
) -> Experts:
    """Check that the weights fit each other."""
    function = get_activation(activation)
    first = as_projection(gate_up, gate_up_bias, "gate_up")
    second = as_projection(down, down_bias, "down")
    if second.values.dim() != 3 or second.values.numel() == 0:
        raise ValueError(f"down has shape {list(second.values.shape)}: expected [E, H, I], no 0s")
    count, hidden, inner = second.shape
    expected = (count, inner * (2 if function.gated else 1), hidden)
    if first.values.dim() != 3 or first.shape != expected:
        raise ValueError(
            f"gate_up has shape {list(gate_up.shape)}: with down {list(second.shape)} and "
            f"activation={activation!r} it must be {list(expected)}"
        )
    if first.format.name != second.format.name:
        raise ValueError(
            f"gate_up is {first.format.name} and down is {second.format.name}: use one format"
        )
    _check_projection("gate_up", first, second.values.device)
    _check_projection("down", second, second.values.device)
    if total_experts is not None and total_experts < count:
        raise ValueError(f"total_experts={total_experts}: it must be at least the {count} given")
    if interleaved and not function.gated:
        raise ValueError(f"interleaved=True needs a gated activation, not {activation!r}")
    return Experts(first, second, function, total_experts or count, interleaved)


def _is_plain(weight: object) -> bool:
    return isinstance(weight, Tensor) and weight.dtype in PLAIN


def _check_projection(name: str, weights: Projection, device: torch.device) -> None:
    bias = weights.bias
    if bias is not None and (bias.shape != weights.shape[:2] or bias.dtype not in PLAIN):
        raise ValueError(
            f"{name}_bias is {bias.dtype} {list(bias.shape)}: expected floats "
            f"{list(weights.shape[:2])}"
        )
    for tensor in (weights.values, bias):  # A QuantizedWeight keeps its tensors on one device.
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} has a tensor on {tensor.device}: move it to {device}")
    if weights.scales is None or not torch.is_grad_enabled():
        return
    for tensor in (weights.values, weights.scales, weights.input_scale, weights.global_scales):
        if tensor is not None and tensor.requires_grad:
            raise ValueError(
                f"{name} is quantised ({weights.format.name}) and has no gradient: call "
                "requires_grad_(False) on its tensors, or train the dequantised weight"
            )


def _check_call(x: Tensor, routing: Routing, experts: Experts) -> None:
    (ids, topk_weights), down = routing, experts.down
    if x.dim() != 2 or x.shape[1] != down.shape[1]:
        raise ValueError(f"x has shape {list(x.shape)}: expected [tokens, {down.shape[1]}]")
    dtypes = down.format.dtypes if down.scales is None else down.format.activations
    if x.dtype not in dtypes:
        raise ValueError(
            f"x has dtype {x.dtype} and the weights are {down.format.name}: cast x to {dtypes[0]}"
        )
    if ids.dim() != 2 or ids.shape[0] != x.shape[0] or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"topk_ids is {ids.dtype} {list(ids.shape)}: expected int32 or int64 "
            f"[{x.shape[0]}, k]; ids come before weights"
        )
    if topk_weights.shape != ids.shape or not topk_weights.dtype.is_floating_point:
        raise ValueError(
            f"topk_weights is {topk_weights.dtype} {list(topk_weights.shape)}: expected floats "
            f"{list(ids.shape)}"
        )
    for name, tensor in (("x", x), ("topk_ids", ids), ("topk_weights", topk_weights)):
        if tensor.device != down.values.device:
            raise ValueError(
                f"{name} is on {tensor.device} and the weights on {down.values.device}: move it"
            )
    if x.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"x is on {x.device}: use a CUDA or ROCm device, or the CPU")
