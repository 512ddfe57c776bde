"""The router's maths as torch.library operators."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.inputs import Rule
from moe.kernels import route as kernel
from moe.kernels.logits import FEW_TOKENS, TOKEN_COUNTS
from moe.ops import flops
from moe.ops.derivatives import gradient_needs_reference, needs_reference
from moe.ops.dispatch import run_by_token
from moe.ops.library import define, define_pair, dense, runs_kernels
from moe.ops.linear import wide_logits
from moe.reference import plain_route, pull_back
from moe.runtime.compile import warm_up
from moe.tiles.gpu import Gpu

_RULE = "int top_k, str scoring, bool renormalize, float scale, int num_groups, int top_groups"


class Gate(NamedTuple):
    """How tokens become logits. Unless it is `wide`, its tensors have the tokens' dtype."""

    weight: Tensor  # [E, H]
    bias: Tensor | None = None  # [E]
    wide: bool = False  # The logits are fp32, and nothing is rounded on the way.
    softcap: float = 0.0  # If not 0, the logits become this times tanh(logits / this).

    def logits(
        self,
        x: Tensor,
        linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = F.linear,
        wide_linear: Callable[[Tensor, Tensor], Tensor] = wide_logits,
    ) -> Tensor:
        """[T, H] -> [T, E], with a gradient."""
        weight, bias, wide, softcap = self
        if not wide:
            logits = linear(x, weight, bias)
        else:
            pair = (x, weight) if x.dtype == weight.dtype else (x.float(), weight.float())
            logits = wide_linear(*pair) if bias is None else wide_linear(*pair) + bias.float()
        return (logits / softcap).tanh() * softcap if softcap else logits


def route_tokens(
    x: Tensor,
    gate: Gate,
    selection_bias: Tensor | None,
    rule: Rule,
    padding: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """[T, H] -> `route`'s ids and weights, and the logits, without a gradient.

    Up to FEW_TOKENS it takes two short launches. A token where the bool `padding` [T] is True gets
    ids of -1 and weights of 0.
    """
    if selection_bias is not None and selection_bias.requires_grad:
        selection_bias = selection_bias.detach()
    return _call_route_tokens(x, *gate, selection_bias, padding, *rule)


def warm_up_router(
    dtype: torch.dtype, gate: Gate, selection_bias: Tensor | None, rule: Rule, device: torch.device
) -> int:
    """Compile `route_tokens`' kernels for a few tokens, padded or not, and return their number."""
    weight, bias, shifts = (
        None if it is None else torch.empty_like(it, device="meta")
        for it in (gate.weight, gate.bias, selection_bias)
    )
    logits_dtype = torch.float32 if gate.wide else dtype
    fixed: tuple[Any, ...] = weight, bias, shifts, logits_dtype, gate.softcap, rule, Gpu.of(device)

    def dry_run() -> None:
        for tokens in TOKEN_COUNTS:
            x = torch.empty(tokens, gate.weight.shape[1], dtype=dtype, device="meta")
            for padding in (None, x.new_empty(tokens, 1, dtype=torch.bool)):
                kernel.route_tokens(x, padding, *fixed)

    return warm_up(dry_run, device)


def route(
    logits: Tensor, bias: Tensor | None, rule: Rule, ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """[T, E] -> int32 ids and fp32 weights [T, k], best first; or `ids` and their weights.

    A given id outside 0..E-1 weighs 0.
    """
    if needs_reference():
        return plain_route(logits, bias, rule, ids)
    if ids is not None:
        return ids, _call_weigh(logits, ids, *rule)
    if bias is not None and bias.requires_grad:  # It affects only the picks.
        bias = bias.detach()
    return _call_route(logits, bias, *rule)


def _route(logits: Tensor, bias: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    if logits.shape[0] == 0:
        return _empty_routing(logits, bias, *fields)
    if not runs_kernels(logits):
        return _plain_by_token(logits, bias, Rule(*fields), None)
    bias = None if bias is None else dense(bias)
    return run_by_token(kernel.route, (logits,), (bias, Rule(*fields)))


def _route_tokens(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wide: bool,
    softcap: float,
    selection_bias: Tensor | None,
    padding: Tensor | None,
    *fields: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    if 0 < x.shape[0] <= FEW_TOKENS and runs_kernels(x):
        tensors = (None if it is None else dense(it) for it in (weight, bias, selection_bias))
        fixed = *tensors, torch.float32 if wide else x.dtype, softcap, Rule(*fields)
        by_token = x, None if padding is None else padding[:, None]
        return run_by_token(kernel.route_tokens, by_token, fixed)
    logits = Gate(weight, bias, wide, softcap).logits(x)
    ids, weights = _route(logits, selection_bias, *fields)
    if padding is not None:
        ids.masked_fill_(padding[:, None], -1)
        weights.masked_fill_(padding[:, None], 0)
    return ids, weights, logits


def _empty_routed_tokens(
    x: Tensor, weight: Tensor, bias: Tensor | None, wide: bool, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    logits = x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32 if wide else x.dtype)
    return *_empty_routing(logits, None, *rest[-len(Rule._fields) :]), logits


def _weigh(logits: Tensor, ids: Tensor, *fields: Any) -> Tensor:
    if ids.numel() == 0:
        return _empty_weights(logits, ids)
    if not runs_kernels(logits):
        return _plain_by_token(logits, None, Rule(*fields), ids)[1].contiguous()
    return run_by_token(kernel.weigh, (logits, ids), (Rule(*fields),))


def _plain_by_token(
    logits: Tensor, bias: Tensor | None, rule: Rule, ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    """PyTorch's vector loops and their scalar tails round differently, so rows are kept apart.

    With a gap after each, every row is a loop of its own, whatever the batch.
    """
    return plain_route(torch.nn.functional.pad(logits.float(), (0, 1))[:, :-1], bias, rule, ids)


def _route_backward(grad: Tensor, logits: Tensor, ids: Tensor, *fields: Any) -> Tensor:
    if ids.numel() == 0 or not runs_kernels(logits):
        return _plain_gradient(grad, logits, ids, Rule(*fields), False)
    return run_by_token(kernel.route_gradient, (grad, logits, ids), (Rule(*fields),))


def _plain_gradient(grad: Tensor, logits: Tensor, ids: Tensor, rule: Rule, graph: bool) -> Tensor:
    def weights(inputs: dict[str, Tensor]) -> Tensor:
        return plain_route(inputs["logits"], None, rule, ids)[1]

    return pull_back(weights, {"logits": logits}, grad, graph)["logits"]


def _empty_routing(logits: Tensor, bias: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    return kernel.empty_routing(logits, Rule(*fields).top_k)


def _empty_weights(logits: Tensor, ids: Tensor, *fields: Any) -> Tensor:
    return logits.new_empty(ids.shape, dtype=torch.float32)


def _keep_routing(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[0], inputs[1] if isinstance(output, Tensor) else output[0])
    ctx.rule = Rule(*inputs[2:])
    ctx.set_materialize_grads(False)  # Autograd would allocate zeros for the ids.


def _routing_gradient(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    (logits, ids), rule, grad = ctx.saved_tensors, ctx.rule, grads[-1]
    if grad is not None and gradient_needs_reference(grad):
        grad = _plain_gradient(grad, logits, ids, rule, torch.is_grad_enabled())
    elif grad is not None:
        grad = _call_backward(grad, logits, ids, *rule)
    return grad, None, *(None for _ in rule)


_GRADIENT = _keep_routing, _routing_gradient
_call_route = define_pair(
    f"route(Tensor logits, Tensor? bias, {_RULE}) -> (Tensor, Tensor)",
    _route,
    _empty_routing,
    _GRADIENT,
)
_call_route_tokens = define(
    "route_tokens(Tensor x, Tensor weight, Tensor? bias, bool wide, float softcap, "
    f"Tensor? selection_bias, Tensor? padding, {_RULE}) -> (Tensor, Tensor, Tensor)",
    _route_tokens,
    _empty_routed_tokens,
    flops.of_linear,
)
_call_weigh = define_pair(
    f"weigh(Tensor logits, Tensor ids, {_RULE}) -> Tensor", _weigh, _empty_weights, _GRADIENT
)
_call_backward = define(
    f"route_backward(Tensor grad, Tensor logits, Tensor ids, {_RULE}) -> Tensor",
    _route_backward,
    lambda grad, logits, *rest: logits.new_empty(logits.shape),
)
