"""Routing and experts in plain PyTorch: the path for CPU tensors, and the kernels' oracle."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.formats.base import Projection
from moe.inputs import Experts, Gradients, Routing, Rule

SCORINGS = ("softmax", "sigmoid")
EPSILON = 1e-20


def _swiglu_clamped(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7.0)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7.0, 7.0) + 1.0)


_ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate) * up,
    "relu2": lambda _, up: F.relu(up).square(),
    "swiglu_clamped": _swiglu_clamped,
}


def activate(projected: Tensor, name: str, gated: bool, interleaved: bool = False) -> Tensor:
    """[..., 2I] -> [..., I], or [..., I] -> [..., I] if not gated."""
    if not gated:
        return _ACTIVATIONS[name](projected, projected)
    if interleaved:
        return _ACTIVATIONS[name](projected[..., ::2], projected[..., 1::2])
    return _ACTIVATIONS[name](*projected.chunk(2, -1))


def forward(x: Tensor, routing: Routing, experts: Experts) -> Tensor:
    """[T, H] -> [T, H] in fp32, one expert at a time. Differentiable, and waits for the host."""
    activation, out = experts.activation, x.new_zeros(x.shape, dtype=torch.float32)
    gate_up, down = experts.gate_up.by_expert(), experts.down.by_expert()
    for expert in routing.ids.unique().tolist():
        if 0 <= expert < len(down):
            tokens, slots = (routing.ids == expert).nonzero(as_tuple=True)
            projected = _linear(x[tokens].float(), gate_up[expert])
            hidden = activate(projected, activation.name, activation.gated, experts.interleaved)
            rows = _linear(hidden, down[expert])
            out = out.index_add(0, tokens, rows * routing.topk_weights[tokens, slots, None].float())
    return out


def backward(grad_out: Tensor, x: Tensor, routing: Routing, experts: Experts) -> Gradients:
    """The gradients of `forward`, for plain weights."""
    gate_up, down = experts.gate_up, experts.down
    inputs = Gradients(
        x, routing.topk_weights, gate_up.values, down.values, gate_up.bias, down.bias
    )
    given = {name: t for name, t in inputs._asdict().items() if t is not None}

    def run(tensors: dict[str, Tensor]) -> Tensor:
        first = Projection(gate_up.format, tensors["gate_up"], bias=tensors.get("gate_up_bias"))
        second = Projection(down.format, tensors["down"], bias=tensors.get("down_bias"))
        mixed = Routing(routing.ids, tensors["topk_weights"])
        return forward(tensors["x"], mixed, experts._replace(gate_up=first, down=second))

    # Unlike torch.autograd, this also works inside an operator, where autograd is switched off.
    (found,) = torch.func.vjp(run, given)[1](grad_out.float())
    return Gradients(**{name: gradient.contiguous() for name, gradient in found.items()})


def score(logits: Tensor, scoring: str) -> Tensor:
    return logits.float().softmax(-1) if scoring == "softmax" else logits.float().sigmoid()


def plain_route(logits: Tensor, bias: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor]:
    """[T, E] -> int32 ids and fp32 weights [T, k], best first."""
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


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """‖actual - expected‖ / ‖expected‖. NaN anywhere gives infinity."""
    difference = float((actual.detach().double() - expected.detach().double()).norm())
    if difference == 0:
        return 0.0
    scale = float(expected.detach().double().norm())
    return difference / scale if scale > 0 and difference > 0 else float("inf")


def _linear(rows: Tensor, one: Projection) -> Tensor:
    bias = None if one.bias is None else one.bias[0].float()
    return F.linear(rows, one.dequantize(torch.float32)[0], bias)
