"""Routing and experts in plain PyTorch: the path for CPU tensors, and the kernels' oracle."""

import math
from collections.abc import Callable, Collection, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.activations import get_activation
from moe.formats.base import Projection
from moe.inputs import Experts, LoRA, Routing, Rule, differentiable

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
EPSILON = 1e-20


def _swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    if limit < math.inf:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up


def _swiglu_clamped(gate: Tensor, up: Tensor, alpha: float, limit: float, beta: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def _situ(gate: Tensor, up: Tensor, beta: float, linear_beta: float) -> Tensor:
    if linear_beta < math.inf:
        up = linear_beta * torch.tanh(up / linear_beta)
    return beta * torch.tanh(gate / beta) * torch.sigmoid(gate) * up


_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "swiglu": _swiglu,
    "swiglu_clamped": _swiglu_clamped,
    "swiglu_step": lambda gate, up, limit: F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit),
    "situ": _situ,
    "geglu": lambda gate, up: F.gelu(gate) * up,
    "geglu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "relu2": lambda _, up: F.relu(up).square(),
    "silu_ungated": lambda _, up: F.silu(up),
    "gelu_ungated": lambda _, up: F.gelu(up),
    "gelu_tanh_ungated": lambda _, up: F.gelu(up, approximate="tanh"),
}


def activate(projected: Tensor, name: str, gated: bool, interleaved: bool = False) -> Tensor:
    """[..., 2I] -> [..., I], or [..., I] -> [..., I] if not gated."""
    if not gated:
        gate, up = projected, projected
    elif interleaved:
        gate, up = projected[..., ::2], projected[..., 1::2]
    else:
        gate, up = projected.chunk(2, -1)
    activation = get_activation(name)
    return _ACTIVATIONS[activation.family](gate, up, **activation.parameters)


def forward(x: Tensor, routing: Routing, experts: Experts) -> Tensor:
    """[T, H] -> [T, H] in fp32, one expert at a time. Differentiable, and waits for the host."""
    out, expert_at = x.new_zeros(x.shape, dtype=torch.float32), _by_expert(experts)
    for expert in routing.ids.unique().tolist():
        if 0 <= expert < len(experts.down.values):
            tokens, slots = (routing.ids == expert).nonzero(as_tuple=True)
            run, rows = expert_at(expert), x[tokens].float()
            # PyTorch picks its loops by the number of rows.
            batches = [row.clone() for row in rows.split(1)] if experts.batch_invariant else [rows]
            rows = torch.cat([run(batch) for batch in batches])
            out = out.index_add(0, tokens, rows * routing.topk_weights[tokens, slots, None].float())
    return out


def dense_forward(x: Tensor, routing: Routing, experts: Experts) -> Tensor:
    """`forward` with every token in every expert: no size depends on the ids, as vmap needs."""
    out, expert_at = x.new_zeros(x.shape, dtype=torch.float32), _by_expert(experts)
    for expert in range(len(experts.down.values)):
        picks = routing.ids == expert
        weights = routing.topk_weights.float().where(picks, 0).sum(1, keepdim=True)
        out = out + weights * expert_at(expert)(x.float().where(picks.any(1, keepdim=True), 0))
    return out


def backward(
    grad_out: Tensor,
    x: Tensor,
    routing: Routing,
    experts: Experts,
    wanted: Collection[str],
    function: Callable[[Tensor, Routing, Experts], Tensor] = forward,
    create_graph: bool = False,
) -> dict[str, Tensor]:
    """The `wanted` gradients of `function`."""

    def run(tensors: dict[str, Tensor]) -> Tensor:
        weights = dict(tensors)
        mixed = Routing(routing.ids, weights.pop("topk_weights", routing.topk_weights))
        rows = weights.pop("x", x)
        return function(rows, mixed, experts.flatten()._replace(**weights).unflatten())  # type: ignore[arg-type]

    given = {name: t for name, t in differentiable(x, routing, experts).items() if name in wanted}
    return pull_back(run, given, grad_out.float(), create_graph)


def pull_back(
    function: Callable[[dict[str, Tensor]], Tensor],
    inputs: dict[str, Tensor],
    grad: Tensor,
    create_graph: bool,
) -> dict[str, Tensor]:
    """The gradients of `function`'s inputs, given its output's."""
    # Leaving inference mode also switches autograd on inside an operator.
    with torch.inference_mode(False), torch.enable_grad():
        # Through views, so that an input that depends on another does not count twice.
        own = {
            name: t.view_as(t) if t.requires_grad else t.detach().requires_grad_()
            for name, t in inputs.items()
        }
        out = function(own)
        found: Sequence[Tensor | None] = [None] * len(own)
        if out.requires_grad:  # Unless no token picked an expert that is here.
            found = torch.autograd.grad(
                out, list(own.values()), grad, create_graph=create_graph, allow_unused=True
            )
    return {
        name: t.new_zeros(t.shape) if gradient is None else gradient.contiguous()
        for (name, t), gradient in zip(inputs.items(), found, strict=True)
    }


def score(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "softmax":
        return logits.float().softmax(-1)
    if scoring == "sigmoid":
        return logits.float().sigmoid()
    # Where softplus is 0, its root has an infinite slope.
    return F.softplus(logits.float()).clamp_min(1e-37).sqrt()


def plain_route(
    logits: Tensor, bias: Tensor | None, rule: Rule, ids: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """[T, E] -> int32 ids and fp32 weights [T, k], best first; or `ids` and their weights."""
    scores = score(logits, rule.scoring)
    if ids is None:
        ids = _pick(logits.float() if bias is None else scores + bias, bias is not None, rule)
    here = (ids >= 0) & (ids < logits.shape[1])
    weights = scores.gather(1, ids.where(here, 0).long()).where(here, 0)
    if rule.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + EPSILON)
    return ids, weights * rule.scale


def _pick(merits: Tensor, biased: bool, rule: Rule) -> Tensor:
    merits = merits.detach().nan_to_num(torch.inf, torch.inf)
    if rule.top_groups < rule.num_groups:
        grouped = merits.unflatten(1, (rule.num_groups, -1))
        totals = grouped.sort(descending=True).values[:, :, : 2 if biased else 1].sum(2)
        barred = _best_first(totals)[:, rule.top_groups :, None].expand(-1, -1, grouped.shape[2])
        merits = grouped.scatter(1, barred, -torch.inf).flatten(1)
    return _best_first(merits)[:, : rule.top_k].int().contiguous()


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """‖actual - expected‖ / ‖expected‖. NaN anywhere gives infinity."""
    difference = float((actual.detach().double() - expected.detach().double()).norm())
    if difference == 0:
        return 0.0
    scale = float(expected.detach().double().norm())
    return difference / scale if scale > 0 and difference > 0 else float("inf")


_Map = Callable[[Tensor], Tensor]


def _by_expert(experts: Experts) -> Callable[[int], _Map]:
    """An expert's number -> its function of fp32 rows."""
    activation = experts.activation
    gate_up = _linears(experts.gate_up, experts.gate_up_lora)
    down = _linears(experts.down, experts.down_lora)

    def expert_at(expert: int) -> _Map:
        first, second = gate_up(expert), down(expert)
        return lambda rows: second(
            activate(first(rows), activation.name, activation.gated, experts.interleaved)
        )

    return expert_at


def _linears(weights: Projection, lora: LoRA | None) -> Callable[[int], _Map]:
    each = weights.by_expert()
    factors = [] if lora is None else list(zip(lora.a, lora.b, strict=True))

    def linear_at(expert: int) -> _Map:
        one = each[expert]
        weight = one.dequantize(torch.float32)[0]
        bias = None if one.bias is None else one.bias[0].float()
        if lora is None:
            return lambda rows: F.linear(rows, weight, bias)
        a, b = (factor.float() for factor in factors[expert])
        return lambda rows: F.linear(rows, weight, bias) + (rows @ a.T * lora.scale) @ b.T

    return linear_at
