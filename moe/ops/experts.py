"""The experts as torch.library operators.

They are opaque, with the tile look-up inside, so that one graph serves every token count and a new
table needs no recompilation. Each pass is one operator, since each costs dispatch time.
"""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from moe import reference
from moe.formats.base import Projection
from moe.formats.registry import PLAIN
from moe.inputs import Experts, Gradients, Routing
from moe.kernels.passes import empty_saved
from moe.ops import dispatch
from moe.ops.library import define, dense, differentiate, runs_kernels

# Exported programs name these arguments, so they are written out.
_ARGUMENTS = (
    "Tensor x, Tensor ids, Tensor gates, "
    "Tensor? gate_up, Tensor? gate_up_scales, Tensor? gate_up_bias, Tensor? gate_up_zeros, "
    "Tensor? gate_up_input_scale, "
    "Tensor? down, Tensor? down_scales, Tensor? down_bias, Tensor? down_zeros, "
    "Tensor? down_input_scale, "
    "str format, str activation, int total_experts, bool interleaved, "
    "Tensor? gate_up_global_scales=None, Tensor? down_global_scales=None"
)
_TENSOR_COUNT = 13
_PLACES = {"x": 0, "topk_weights": 2, "gate_up": 3, "down": 8, "gate_up_bias": 5, "down_bias": 10}


def run_experts(x: Tensor, routing: Routing, experts: Experts) -> Tensor:
    """[T, H] -> [T, H], for checked inputs. Nothing is saved unless a gradient may be asked for."""
    weights, settings = experts.flatten()
    tensors = x, *routing, *weights[:5], *weights[6:11]
    if weights[5] is not None or weights[11] is not None:
        settings += weights[5], weights[11]  # type: ignore[assignment]
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return torch.ops.moe.experts_saving.default(*tensors, *settings)[0]
    return torch.ops.moe.experts.default(*tensors, *settings)


def _unpack(*args: Any) -> tuple[Tensor, Routing, Experts]:
    x, ids, topk_weights, *weights = args[:_TENSOR_COUNT]
    *settings, first, second = (*args[_TENSOR_COUNT:], None, None)[:6]
    weights = [*weights[:5], first, *weights[5:], second]
    return x, Routing(ids, topk_weights), Experts.unflatten(weights, settings)


def _forward(x: Tensor, routing: Routing, experts: Experts, saved: Tensor | None = None) -> Tensor:
    if routing.ids.numel() == 0:
        return x.new_zeros(x.shape)
    if not runs_kernels(x):
        return reference.forward(x, routing, experts).to(x.dtype).contiguous()
    return dispatch.forward(dense(x), Routing(*map(dense, routing)), experts, saved)


def _experts(*args: Any) -> Tensor:
    return _forward(*_unpack(*args))


def _experts_saving(*args: Any) -> tuple[Tensor, Tensor]:
    inputs = _unpack(*args)
    saved = empty_saved(*inputs)
    if not inputs[0].is_cuda:
        saved.zero_()  # The plain path does not fill it.
    return _forward(*inputs, saved), saved


def _experts_backward(
    grad_out: Tensor, saved: Tensor, wanted: list[bool], *args: Any
) -> list[Tensor]:
    x, routing, experts = _unpack(*args)
    names = [name for name, flag in zip(Gradients._fields, wanted, strict=True) if flag]
    if routing.ids.numel() == 0:
        return [gradient.zero_() for gradient in _empty_gradients(grad_out, saved, wanted, *args)]
    if experts.gate_up.scales is not None:  # Frozen weights: the gradient only passes through.
        gate_up, down = (
            Projection(PLAIN[x.dtype], weights.dequantize(x.dtype), bias=weights.bias)
            for weights in (experts.gate_up, experts.down)
        )
        experts = experts._replace(gate_up=gate_up, down=down)
    if runs_kernels(x):
        routing = Routing(*map(dense, routing))
        inputs = dense(grad_out), dense(x), dense(saved), routing, experts
        gradients = dispatch.backward(*inputs, frozenset(names))
    else:
        gradients = reference.backward(grad_out, x, routing, experts)
    return [getattr(gradients, name) for name in names]


def _empty_output(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _empty_output_and_saved(*args: Any) -> tuple[Tensor, Tensor]:
    return _empty_output(*args), empty_saved(*_unpack(*args))


def _empty_gradients(
    grad_out: Tensor, saved: Tensor, wanted: list[bool], *args: Any
) -> list[Tensor]:
    inputs = [args[_PLACES[name]] for name in Gradients._fields]
    return [t.new_empty(t.shape) for t, flag in zip(inputs, wanted, strict=True) if flag]


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:_TENSOR_COUNT])
    ctx.settings = inputs[_TENSOR_COUNT:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    saved, *tensors = ctx.saved_tensors
    places = [_PLACES[name] for name in Gradients._fields]
    wanted = [ctx.needs_input_grad[place] and grad_out is not None for place in places]
    found = {}
    if any(wanted):
        gradients = torch.ops.moe.experts_backward(grad_out, saved, wanted, *tensors, *ctx.settings)
        found = dict(zip(compress(places, wanted), gradients, strict=True))
    return tuple(map(found.get, range(len(ctx.needs_input_grad))))


define(f"experts({_ARGUMENTS}) -> Tensor", _experts, _empty_output)
define(
    f"experts_saving({_ARGUMENTS}) -> (Tensor, Tensor)", _experts_saving, _empty_output_and_saved
)
define(
    f"experts_backward(Tensor grad_out, Tensor saved, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
    _experts_backward,
    _empty_gradients,
)
differentiate("experts_saving", _keep_for_backward, _differentiate)
