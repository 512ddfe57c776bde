"""The router's maths as torch.library operators, and the routing kernel's plain PyTorch twin."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe.kernels import route as kernel
from moe.kernels.route import Rule
from moe.ops import LIBRARY, dense, runs_kernels
from moe.tiles.gpu import Gpu

SCORINGS = ("softmax", "sigmoid")
EPSILON = 1e-20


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


def score(logits: Tensor, scoring: str) -> Tensor:
    return logits.float().softmax(-1) if scoring == "softmax" else logits.float().sigmoid()


def plain_route(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor]:
    """`route` in plain PyTorch: the path for CPU tensors, and the kernel's oracle."""
    scores = score(logits, rule.scoring)
    merits = (logits.float() if bias is None else scores + bias).nan_to_num(torch.inf, torch.inf)
    if rule.top_groups < rule.num_groups:
        grouped = merits.unflatten(1, (rule.num_groups, -1))
        totals = grouped.sort(descending=True).values[:, :, : 1 if bias is None else 2].sum(2)
        barred = _best_first(totals)[:, rule.top_groups :, None].expand(-1, -1, grouped.shape[2])
        merits = grouped.scatter(1, barred, -torch.inf).flatten(1)
    ids = _best_first(merits)[:, : rule.top_k].contiguous()
    weights = scores.gather(1, ids)
    if rule.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + EPSILON)
    return ids.int(), weights * rule.scale


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)


def _route(logits: Tensor, bias: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    if logits.shape[0] == 0:
        return _empty_routing(logits, bias, *fields)
    if not runs_kernels(logits):
        return plain_route(logits, bias, Rule(*fields))
    device = logits.device
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device.
            return _route(logits, bias, *fields)
    bias = None if bias is None else dense(bias)
    return kernel.route(dense(logits), bias, Rule(*fields), Gpu.of(device))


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


def _define(schema: str, *functions: Callable[..., Any]) -> None:
    """An operator, and a `_saving` one with a gradient, which costs dispatch time to have."""
    (name, signature), (real, fake, keep, gradient) = schema.split("(", 1), functions
    for variant in (name, f"{name}_saving"):
        LIBRARY.define(f"{variant}({signature}")
        LIBRARY.impl(variant, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"moe::{variant}", fake, lib=LIBRARY)
    torch.library.register_autograd(
        f"moe::{name}_saving", gradient, setup_context=keep, lib=LIBRARY
    )


_define(
    "route(Tensor logits, Tensor? bias, int top_k, str scoring, bool renormalize, float scale, "
    "int num_groups, int top_groups) -> (Tensor, Tensor)",
    _route,
    _empty_routing,
    _keep_routing,
    _routing_gradient,
)
_define(
    "wide_logits(Tensor x, Tensor weight) -> Tensor",
    _wide_logits,
    _empty_logits,
    _keep_operands,
    _logits_gradient,
)
