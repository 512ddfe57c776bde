"""The router's maths as torch.library operators."""

from typing import Any

import torch
from torch import Tensor

from moe.inputs import Rule
from moe.kernels import route as kernel
from moe.ops.library import define_with_gradient, dense, on_device, runs_kernels
from moe.reference import EPSILON, plain_route, score
from moe.tiles.gpu import Gpu


def route(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor]:
    """[T, E] -> int32 ids and fp32 weights [T, k], best first."""
    if logits.requires_grad:
        return torch.ops.moe.route_saving.default(logits, bias, *rule)
    return torch.ops.moe.route.default(logits, bias, *rule)


def wide_logits(x: Tensor, weight: Tensor) -> Tensor:
    """[T, H] by [E, H], of one dtype -> [T, E] in fp32, without rounding to that dtype between."""
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return torch.ops.moe.wide_logits_saving.default(x, weight)
    return torch.ops.moe.wide_logits.default(x, weight)


def _route(logits: Tensor, bias: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    if logits.shape[0] == 0:
        return _empty_routing(logits, bias, *fields)
    if not runs_kernels(logits):
        return plain_route(logits, bias, Rule(*fields))
    bias = None if bias is None else dense(bias)
    with on_device(logits.device):
        return kernel.route(dense(logits), bias, Rule(*fields), Gpu.of(logits.device))


def _empty_routing(logits: Tensor, bias: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    return kernel.empty_routing(logits, Rule(*fields).top_k)


def _keep_routing(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[0])
    ctx.rule = Rule(*inputs[2:])


def _routing_gradient(ctx: Any, _: Tensor, grad_weights: Tensor) -> tuple[Tensor | None, ...]:
    (logits, ids), rule = ctx.saved_tensors, ctx.rule
    scores, ids = score(logits, rule.scoring), ids.long()
    chosen, grad = scores.gather(1, ids), grad_weights * rule.scale
    if rule.renormalize:
        total = chosen.sum(1, keepdim=True) + EPSILON
        grad = (grad - (grad * chosen).sum(1, keepdim=True) / total) / total
    by_logarithm = torch.zeros_like(scores).scatter(1, ids, grad * chosen)
    if rule.scoring == "softmax":
        by_logit = by_logarithm - scores * by_logarithm.sum(1, keepdim=True)
    else:
        by_logit = by_logarithm * (1 - scores)
    return by_logit.to(logits.dtype), None, *(None for _ in rule)


def _wide_logits(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cuda and torch.version.hip is None and x.element_size() == 2 and x.shape[0] > 0:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    # Autocast leaves a product alone if it is given its output.
    return torch.mm(x.float(), weight.float().T, out=_empty_logits(x, weight))


def _empty_logits(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32)


def _keep_operands(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _logits_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (x, weight), (by_x, by_weight) = ctx.saved_tensors, ctx.needs_input_grad
    grad = grad.to(x.dtype)
    return grad @ weight if by_x else None, grad.T @ x if by_weight else None


define_with_gradient(
    "route(Tensor logits, Tensor? bias, int top_k, str scoring, bool renormalize, float scale, "
    "int num_groups, int top_groups) -> (Tensor, Tensor)",
    _route,
    _empty_routing,
    _keep_routing,
    _routing_gradient,
)
define_with_gradient(
    "wide_logits(Tensor x, Tensor weight) -> Tensor",
    _wide_logits,
    _empty_logits,
    _keep_operands,
    _logits_gradient,
)
