"""The experts as torch.library operators.

They are opaque, with the tile look-up inside, so that one graph serves every token count and a new
table needs no recompilation. Each pass is one operator, since each costs dispatch time.
"""

from typing import Any

import torch
from torch import Tensor

from moe import dispatch, reference
from moe.activations import ACTIVATIONS
from moe.experts import Experts, Gradients, Routing, empty_saved
from moe.formats.base import Projection
from moe.formats.registry import FORMATS, PLAIN
from moe.kernels.launch import INTERPRETED

LIBRARY = torch.library.Library("moe", "FRAGMENT")

_FIELDS = Projection._fields[1:]  # its tensors
_WEIGHTS = [
    name if field == "values" else f"{name}_{field}"
    for name in ("gate_up", "down")
    for field in _FIELDS
]
_TENSORS = ["x", "ids", "gates", *_WEIGHTS]
_ARGUMENTS = (
    "Tensor x, Tensor ids, Tensor gates, "
    + "".join(f"Tensor? {name}, " for name in _WEIGHTS)
    + "str format, str activation, int total_experts, bool interleaved"
)
LIBRARY.define(f"experts({_ARGUMENTS}) -> Tensor")
LIBRARY.define(f"experts_saving({_ARGUMENTS}) -> (Tensor, Tensor)")
LIBRARY.define(
    f"experts_backward(Tensor grad_out, Tensor saved, bool[] wanted, {_ARGUMENTS}) -> Tensor[]"
)


def run_experts(x: Tensor, routing: Routing, experts: Experts) -> Tensor:
    """[T, H] -> [T, H], for checked inputs. Nothing is saved unless a gradient may be asked for."""
    tensors = (x, *routing, *experts.gate_up[1:], *experts.down[1:])
    names = experts.gate_up.format.name, experts.activation.name
    args = (*tensors, *names, experts.total_experts, experts.interleaved)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return torch.ops.moe.experts_saving.default(*args)[0]
    return torch.ops.moe.experts.default(*args)


def runs_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda or INTERPRETED


def dense(tensor: Tensor) -> Tensor:
    """Contiguous and 16-byte aligned, as the kernels want their activations."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _unpack(x: Tensor, ids: Tensor, gates: Tensor, *rest: Any) -> tuple[Tensor, Routing, Experts]:
    *weights, format, activation, total_experts, interleaved = rest
    gate_up = Projection(FORMATS[format], *weights[: len(_FIELDS)])
    down = Projection(FORMATS[format], *weights[len(_FIELDS) :])
    experts = Experts(gate_up, down, ACTIVATIONS[activation], total_experts, interleaved)
    return x, Routing(ids, gates), experts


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
    inputs = [args[_TENSORS.index(name)] for name in Gradients._fields]
    return [t.new_empty(t.shape) for t, flag in zip(inputs, wanted, strict=True) if flag]


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[: len(_TENSORS)])
    ctx.settings = inputs[len(_TENSORS) :]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    saved, *tensors = ctx.saved_tensors
    needed = dict(zip(_TENSORS, ctx.needs_input_grad, strict=False))
    wanted = [needed[name] and grad_out is not None for name in Gradients._fields]
    found = {}
    if any(wanted):
        gradients = torch.ops.moe.experts_backward(grad_out, saved, wanted, *tensors, *ctx.settings)
        names = [name for name, flag in zip(Gradients._fields, wanted, strict=True) if flag]
        found = dict(zip(names, gradients, strict=True))
    return *(found.get(name) for name in _TENSORS), *(None for _ in ctx.settings)


for _name, _real, _fake in (
    ("experts", _experts, _empty_output),
    ("experts_saving", _experts_saving, _empty_output_and_saved),
    ("experts_backward", _experts_backward, _empty_gradients),
):
    LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe::{_name}", _fake, lib=LIBRARY)
torch.library.register_autograd(
    "moe::experts_saving", _differentiate, setup_context=_keep_for_backward, lib=LIBRARY
)
