"""The experts as torch.library operators.

They are opaque, with the tile look-up inside, so that one graph serves every token count and a new
table needs no recompilation. Each pass is one operator, since each costs dispatch time.

An operator takes only tensors and plain values, so the experts cross it as `*flat`: the fields of
`FlatExperts`. Each function here names them again at once.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from moe import reference
from moe.inputs import DIFFERENTIABLE, Experts, FlatExperts, Routing
from moe.kernels.passes import empty_saved
from moe.ops import dispatch, flops
from moe.ops.derivatives import (
    gradient_needs_reference,
    is_mapping,
    needs_gradient,
    needs_reference,
    report_reference,
)
from moe.ops.dispatch import BackwardRows, ForwardRows
from moe.ops.library import define, is_dense, is_tensor_type, runs_kernels, schema_of

_ARGUMENTS = f"Tensor x, Tensor ids, Tensor gates, {schema_of(FlatExperts)}"
_NAMES = ("x", "ids", "topk_weights", *FlatExperts._fields)
_IS_TENSOR = [True] * 3 + list(map(is_tensor_type, FlatExperts.__annotations__.values()))
_PLACES = [_NAMES.index(name) for name in DIFFERENTIABLE]  # among the operators' arguments


def run_experts(x: Tensor, routing: Routing, experts: Experts, out: Tensor | None = None) -> Tensor:
    """[T, H] -> [T, H], for checked inputs. Nothing is saved unless a gradient may be asked for."""
    args = x, *routing, *experts.flatten()
    training = torch.is_grad_enabled() and needs_gradient(*[args[place] for place in _PLACES])
    if out is not None:
        if training or needs_reference() or needs_gradient(out):
            raise ValueError(
                "out= is for inference, and a gradient is needed here: leave it out, or call "
                "under torch.no_grad()"
            )
        _call_into(out, *args)
        return out
    if needs_reference():
        return _by_reference(x, routing, experts).to(x.dtype)
    if training:
        return _call_saving(*args)[0]
    return _call(*args)


def _by_reference(x: Tensor, routing: Routing, experts: Experts) -> Tensor:
    compiling = torch.compiler.is_compiling()
    if not compiling and x.is_cuda:
        report_reference()
    function = reference.dense_forward if compiling or is_mapping() else reference.forward
    return function(x, routing, experts)


def _unpack(
    x: Tensor, ids: Tensor, topk_weights: Tensor, *flat: Any
) -> tuple[Tensor, Routing, Experts]:
    return x, Routing(ids, topk_weights), FlatExperts(*flat).unflatten()


def _experts(x: Tensor, ids: Tensor, topk_weights: Tensor, *flat: Any) -> Tensor:
    if ids.numel() and runs_kernels(x):
        return dispatch.forward(ForwardRows(x, ids, topk_weights), FlatExperts(*flat))
    return _without_kernels(*_unpack(x, ids, topk_weights, *flat))


def _experts_into(out: Tensor, x: Tensor, ids: Tensor, topk_weights: Tensor, *flat: Any) -> None:
    if ids.numel() and runs_kernels(x) and is_dense(out):
        result = dispatch.forward(ForwardRows(x, ids, topk_weights, out), FlatExperts(*flat))
    else:
        result = _experts(x, ids, topk_weights, *flat)
    if result is not out:
        out.copy_(result)
    torch.autograd.graph.increment_version(out)


def _experts_saving(
    x: Tensor, ids: Tensor, topk_weights: Tensor, *flat: Any
) -> tuple[Tensor, Tensor]:
    if ids.numel() and runs_kernels(x):
        return dispatch.forward_saving(ForwardRows(x, ids, topk_weights), FlatExperts(*flat))
    inputs = _unpack(x, ids, topk_weights, *flat)
    return _without_kernels(*inputs), empty_saved(*inputs).zero_()


def _without_kernels(x: Tensor, routing: Routing, experts: Experts) -> Tensor:
    if routing.ids.numel() == 0:
        return x.new_zeros(x.shape)
    return reference.forward(x, routing, experts).to(x.dtype).contiguous()


def _experts_backward(
    grad_out: Tensor,
    saved: Tensor,
    wanted: list[bool],
    x: Tensor,
    ids: Tensor,
    topk_weights: Tensor,
    *flat: Any,
) -> list[Tensor]:
    names = tuple(compress(DIFFERENTIABLE, wanted))
    if ids.numel() == 0:
        empty = _empty_gradients(grad_out, saved, wanted, x, ids, topk_weights, *flat)
        return [gradient.zero_() for gradient in empty]
    if runs_kernels(x):
        rows = BackwardRows(x, ids, topk_weights, saved, grad_out)
        return list(dispatch.backward(rows, FlatExperts(*flat), names))
    return list(reference.backward(grad_out, *_unpack(x, ids, topk_weights, *flat), names).values())


def _empty_output(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _empty_output_and_saved(*args: Any) -> tuple[Tensor, Tensor]:
    return _empty_output(*args), empty_saved(*_unpack(*args))


def _empty_gradients(
    grad_out: Tensor, saved: Tensor, wanted: list[bool], *args: Any
) -> list[Tensor]:
    return [args[place].new_empty(args[place].shape) for place in compress(_PLACES, wanted)]


def _keep_for_backward(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *compress(inputs, _IS_TENSOR))
    ctx.settings = [None if tensor else it for it, tensor in zip(inputs, _IS_TENSOR, strict=True)]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    tensors, needed = iter(ctx.saved_tensors), ctx.needs_input_grad
    saved = next(tensors)
    args = [next(tensors) if it is None else it for it in ctx.settings]
    # The dispatcher drops trailing arguments that are at their defaults.
    wanted = [place < len(needed) and needed[place] for place in _PLACES]
    if grad_out is None or not any(wanted):
        return (None,) * len(needed)
    if gradient_needs_reference(grad_out):
        names = tuple(compress(DIFFERENTIABLE, wanted))
        inputs = grad_out, *_unpack(*args), names, _by_reference, torch.is_grad_enabled()
        gradients = reference.backward(*inputs).values()
    else:
        gradients = _call_backward(grad_out, saved, wanted, *args)
    found = dict(zip(compress(_PLACES, wanted), gradients, strict=True))
    return tuple(map(found.get, range(len(needed))))


def _forward_flops(*args: Any) -> int:
    return flops.of_forward(*_unpack(*args))


def _backward_flops(grad_out: Tensor, saved: Tensor, wanted: list[bool], *args: Any) -> int:
    return flops.of_backward(*_unpack(*args), set(compress(DIFFERENTIABLE, wanted)))


_call = define(f"experts({_ARGUMENTS}) -> Tensor", _experts, _empty_output, _forward_flops)
_call_into = define(
    f"experts_into(Tensor(a!) out, {_ARGUMENTS}) -> ()",
    _experts_into,
    lambda *args: None,
    lambda out, *args: _forward_flops(*args),
)
_call_saving = define(
    f"experts_saving({_ARGUMENTS}) -> (Tensor, Tensor)",
    _experts_saving,
    _empty_output_and_saved,
    _forward_flops,
    (_keep_for_backward, _differentiate),
)
_call_backward = define(
    f"experts_backward(Tensor grad_out, Tensor saved, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
    _experts_backward,
    _empty_gradients,
    _backward_flops,
)
