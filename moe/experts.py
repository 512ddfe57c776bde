"""The experts' forward and backward passes, as lists of launches."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe.activations import Activation
from moe.formats.base import Projection
from moe.formats.operands import Rows
from moe.kernels.combine import combine
from moe.kernels.down import project_and_combine, project_down
from moe.kernels.grad_bias import bias_gradient
from moe.kernels.grad_hidden import through_activation, through_down
from moe.kernels.grad_weight import weight_gradient
from moe.kernels.operands import fp8_group
from moe.kernels.schedule import Call
from moe.kernels.sort import Plan, sort_by_expert
from moe.kernels.up import project_up
from moe.tiles.gpu import Gpu
from moe.tiles.shape import Shape
from moe.tiles.tile import Tiles


class Routing(NamedTuple):
    ids: Tensor  # [T, k], contiguous
    gates: Tensor  # [T, k], contiguous


class Experts(NamedTuple):
    """One rank's experts."""

    gate_up: Projection
    down: Projection
    activation: Activation
    total_experts: int
    interleaved: bool = False  # gate_up's rows alternate gate, up

    def shape(self, top_k: int) -> Shape:
        experts, hidden_size, intermediate_size = self.down.shape
        weights = self.gate_up.values, self.down.values
        standard = all(w.is_contiguous() and w.data_ptr() % 16 == 0 for w in weights)
        return Shape(
            hidden_size,
            intermediate_size,
            experts,
            self.total_experts,
            top_k,
            self.activation.gated,
            self.gate_up.format.name,
            self.gate_up.block,
            self.down.block,
            standard and not self.interleaved,
        )


class Gradients(NamedTuple):
    x: Tensor | None = None
    gates: Tensor | None = None
    gate_up: Tensor | None = None
    down: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def forward(
    x: Tensor,
    routing: Routing,
    experts: Experts,
    tiles: Tiles,
    gpu: Gpu,
    saved: Tensor | None = None,
) -> Tensor:
    """Mix each token's experts: contiguous [T, H] -> [T, H], for T > 0.

    For training, `saved` [T*k, 2I] from `empty_saved` receives the pre-activation; the tiles must
    then sort.
    """
    up, down = tiles["up"], tiles["down"]
    shape = experts.shape(routing.ids.shape[1])
    plan = Plan(routing.ids)
    if up.sorts:
        plan = sort_by_expert(routing.ids, shape.num_experts, up.block_m, down.block_m, gpu)
    call = Call(plan, shape, gpu)
    hidden = project_up(
        x,
        experts.gate_up,
        experts.activation,
        call,
        up,
        interleaved=experts.interleaved,
        group=fp8_group(experts.down, down),
        saved=saved,
    )
    if down.kernel == "vector":
        return project_and_combine(hidden, experts.down, routing.gates, call, down)
    rows = project_down(hidden, experts.down, x.dtype, call, down)
    del hidden  # The output can take its place.
    return combine(rows, routing.gates, plan, shape.num_experts, gpu)


def empty_saved(x: Tensor, routing: Routing, experts: Experts) -> Tensor:
    return x.new_empty(routing.ids.numel(), experts.gate_up.shape[1])


def backward(
    grad_out: Tensor,
    x: Tensor,
    saved: Tensor,
    routing: Routing,
    experts: Experts,
    tiles: Tiles,
    gpu: Gpu,
    wanted: frozenset[str] = frozenset(Gradients._fields),
) -> Gradients:
    """The `wanted` gradients of `forward`, for plain weights. Sorting again gives the same rows."""
    gate_up, down, shape = experts.gate_up, experts.down, experts.shape(routing.ids.shape[1])
    block_ms = tiles["grad_hidden"].block_m, tiles["grad_input"].block_m
    call = Call(sort_by_expert(routing.ids, shape.num_experts, *block_ms, gpu), shape, gpu)
    grad_saved, weighted, grad_gates = through_activation(
        through_down(grad_out, down, call, tiles["grad_hidden"]),
        saved,
        routing.gates,
        experts.activation,
        experts.interleaved,
        call,
    )
    found = {}
    if "gates" in wanted:
        found["gates"] = _gate_gradient(grad_gates, grad_out, routing, down.bias)
    if "down" in wanted:
        found["down"] = weight_gradient(grad_out, weighted, True, call, tiles["grad_down"])
    del weighted
    if "gate_up" in wanted:
        found["gate_up"] = weight_gradient(x, grad_saved, False, call, tiles["grad_gate_up"])
    if "gate_up_bias" in wanted and gate_up.bias is not None:
        found["gate_up_bias"] = bias_gradient(grad_saved, None, gate_up.bias, call)
    if "down_bias" in wanted and down.bias is not None:
        found["down_bias"] = bias_gradient(grad_out, routing.gates, down.bias, call)
    if "x" in wanted:
        weights = gate_up.transposed()
        rows = project_down(Rows(grad_saved), weights, x.dtype, call, tiles["grad_input"])
        found["x"] = combine(rows, None, call.plan, shape.num_experts, gpu)
    return Gradients(**found)


def _gate_gradient(
    total: Tensor, grad_out: Tensor, routing: Routing, down_bias: Tensor | None
) -> Tensor:
    if down_bias is not None:
        by_expert = grad_out.float() @ down_bias.float().T
        here = (routing.ids >= 0) & (routing.ids < len(down_bias))
        total += torch.where(here, by_expert.gather(1, torch.where(here, routing.ids, 0).long()), 0)
    return total.to(routing.gates.dtype)
