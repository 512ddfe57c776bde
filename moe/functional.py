"""`fused_experts`: the one place where the experts' inputs are checked."""

import math
from typing import Any

import torch
from torch import Tensor

from moe.activations import get_activation
from moe.formats.base import Projection
from moe.formats.registry import PLAIN
from moe.formats.weight import QuantizedWeight, as_projection
from moe.inputs import Experts, LoRA, Routing
from moe.ops.dispatch import compile_all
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
    gate_up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Send each token through its experts, and sum their outputs by weight.

    Args:
        x: [T, H], in bfloat16, float16 or float32.
        gate_up: [E, 2I, H], gate rows first; [E, I, H] if the activation is not gated.
        down: [E, H, I].
        topk_ids: [T, k], int32 or int64. An id outside 0..E-1 adds nothing.
        topk_weights: [T, k], of any float type.
        activation: "swiglu", "swiglu_clamped", "swiglu_step", "situ", "geglu" or "geglu_tanh"; or,
            not gated, "relu2", "silu_ungated", "gelu_ungated" or "gelu_tanh_ungated". Parameters
            follow in brackets, as in "swiglu(limit=10)".
        gate_up_bias: [E, 2I], or [E, I] if not gated.
        down_bias: [E, H], added before the weight multiplies.
        total_experts: Under expert parallelism, the number on all ranks. It only guides the choice
            of tiles.
        weight_on_input: Multiply the experts' inputs by the weights, and not their outputs.
        interleaved: The rows of `gate_up` and its bias alternate gate, up.
        gate_up_lora: Low-rank adapters on `gate_up`.
        down_lora: The same on `down`.
        batch_invariant: Give a token the same bits whatever else is in the batch.
        out: [T, H], of the result's dtype: receives the result. It may be `x`. Inference only.

    Returns:
        [T, H], in the dtype of `x`, or of autocast if that is on.
    """
    x, gate_up, down = _autocast(x, gate_up, down, x.device.type)
    experts = gather_experts(
        gate_up,
        down,
        activation,
        gate_up_bias,
        down_bias,
        total_experts,
        interleaved,
        gate_up_lora,
        down_lora,
        batch_invariant,
    )
    routing = Routing(topk_ids, topk_weights)
    _check_call(x, routing, experts)
    _check_devices(x, routing, experts)
    if out is not None:
        _check_out(out, x)
    if not weight_on_input:
        return run_experts(x, routing, experts, out)
    # Each (token, slot) becomes a token of its own.
    scaled = (x[:, None] * topk_weights[:, :, None]).to(x.dtype).flatten(0, 1)
    routing = Routing(topk_ids.reshape(-1, 1), topk_weights.new_ones(topk_ids.numel(), 1))
    if topk_ids.shape[1] == 1:
        return run_experts(scaled, routing, experts, out)
    # With `out`, the rows go into `scaled`, so that a needed gradient is refused here too.
    rows = run_experts(scaled, routing, experts, None if out is None else scaled)
    rows = rows.unflatten(0, topk_ids.shape)
    # `Tensor.sum` picks its order by the shape.
    total = sum(rows.float().unbind(1), x.new_zeros(x.shape)) if batch_invariant else rows.sum(1)
    return total.to(x.dtype) if out is None else out.copy_(total)


def warmup_experts(
    x: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: str = "swiglu",
    *,
    max_tokens: int | None = None,
    training: bool = False,
    weight_on_input: bool = False,
    out: Tensor | None = None,
    **options: Any,
) -> int:
    """Compile and load every kernel that such a call of `fused_experts` may need, running none.

    It takes that call's arguments. `x`, `topk_ids` and `topk_weights` are examples, on any device:
    only their dtypes and last dimensions count. Under autocast, call it under autocast.

    Args:
        max_tokens: The most tokens that a call will bring; None for any number.
        training: Also compile the kernels of the backward pass.

    Returns:
        How many kernels there are; 0 if the weights are on the CPU.
    """
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise ValueError(f"max_tokens={max_tokens!r}: use a positive integer, or None")
    device = as_projection(down, what="down").values.device
    if device.type == "meta":
        raise ValueError("the weights are on the meta device: load them before the warm-up")
    x, gate_up, down = _autocast(x, gate_up, down, device.type)
    experts = gather_experts(gate_up, down, activation, **options)
    routing = Routing(topk_ids, topk_weights)
    _check_call(x, routing, experts)
    if device.type != "cuda" or topk_ids.shape[1] == 0:
        return 0
    if weight_on_input:  # Each pick is then a token.
        max_tokens = max_tokens and max_tokens * topk_ids.shape[1]
        routing = Routing(topk_ids[:, :1], topk_weights[:, :1])
    return compile_all(x, routing, experts, training, max_tokens)


def gather_experts(
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    total_experts: int | None = None,
    interleaved: bool = False,
    gate_up_lora: LoRA | None = None,
    down_lora: LoRA | None = None,
    batch_invariant: bool = False,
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
    gate_up_lora = _checked_lora("gate_up", gate_up_lora, first)
    down_lora = _checked_lora("down", down_lora, second)
    total_experts, batch_invariant = total_experts or count, bool(batch_invariant)
    return Experts(
        first,
        second,
        function,
        total_experts,
        interleaved,
        gate_up_lora,
        down_lora,
        batch_invariant,
    )


def _autocast(x: Tensor, gate_up: Any, down: Any, device_type: str) -> tuple[Tensor, Any, Any]:
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return x, gate_up, down
    dtype = torch.get_autocast_dtype(device_type)
    gate_up, down = (w.to(dtype) if _is_plain(w) else w for w in (gate_up, down))
    return x.to(dtype), gate_up, down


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


def _checked_lora(name: str, lora: Any, weights: Projection) -> LoRA | None:
    if lora is None:
        return None
    if not isinstance(lora, tuple) or len(lora) != 3 or not all(map(_is_plain, lora[:2])):
        raise ValueError(
            f"{name}_lora is not moe.LoRA(a, b, scale), with a and b in bf16, fp16 or fp32"
        )
    (a, b, scale), (count, rows, columns) = lora, weights.shape
    rank = a.shape[1] if a.dim() == 3 else 0
    if rank == 0 or a.shape != (count, rank, columns) or b.shape != (count, rows, rank):
        raise ValueError(
            f"{name}_lora has a {list(a.shape)} and b {list(b.shape)}: expected "
            f"[{count}, rank, {columns}] and [{count}, {rows}, rank], with a rank of 1 or more"
        )
    if not isinstance(scale, int | float) or not -math.inf < scale < math.inf:
        raise ValueError(f"{name}_lora has scale={scale!r}: use a finite number")
    for tensor in (a, b):
        if tensor.device != weights.values.device:
            raise ValueError(
                f"{name}_lora is on {tensor.device}: move it to {weights.values.device}"
            )
    return LoRA(a, b, float(scale))


def _check_out(out: Tensor, x: Tensor) -> None:
    if not isinstance(out, Tensor):
        raise ValueError(f"out is a {type(out).__name__}: pass a tensor, or None")
    if (out.shape, out.dtype, out.device) != (x.shape, x.dtype, x.device):
        raise ValueError(
            f"out is {out.dtype} {list(out.shape)} on {out.device}: expected {x.dtype} "
            f"{list(x.shape)} on {x.device}"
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


def _check_devices(x: Tensor, routing: Routing, experts: Experts) -> None:
    (ids, topk_weights), down = routing, experts.down
    for name, tensor in (("x", x), ("topk_ids", ids), ("topk_weights", topk_weights)):
        if tensor.device != down.values.device:
            raise ValueError(
                f"{name} is on {tensor.device} and the weights on {down.values.device}: move it"
            )
    if not (x.is_cuda or x.is_cpu or x.is_meta):
        raise ValueError(f"x is on {x.device}: use a CUDA or ROCm device, or the CPU")
