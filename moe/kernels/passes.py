"""The experts' forward and backward passes, as lists of launches."""

import torch
from torch import Tensor

from moe.formats.device.operands import Rows
from moe.inputs import Experts, Gradients, Routing
from moe.kernels.combine import combine
from moe.kernels.down import project_and_combine, project_down
from moe.kernels.grad_bias import bias_gradient
from moe.kernels.grad_hidden import through_activation, through_down
from moe.kernels.grad_weight import weight_gradient
from moe.kernels.prepare import fp8_group
from moe.kernels.schedule import PassContext
from moe.kernels.sort import Plan, sort_by_expert
from moe.kernels.up import project_up
from moe.tiles.gpu import Gpu
from moe.tiles.tile import Tiles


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
    context = PassContext(plan, shape, gpu)
    hidden = project_up(
        x,
        experts.gate_up,
        experts.activation,
        context,
        up,
        interleaved=experts.interleaved,
        group=fp8_group(experts.down, down),
        saved=saved,
    )
    if down.kind.combines:
        return project_and_combine(hidden, experts.down, routing.topk_weights, context, down)
    rows = project_down(hidden, experts.down, x.dtype, context, down)
    del hidden  # The output can take its place.
    return combine(rows, routing.topk_weights, plan, shape.num_experts, gpu)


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
    context = PassContext(
        sort_by_expert(routing.ids, shape.num_experts, *block_ms, gpu), shape, gpu
    )
    grad_saved, weighted, grad_topk_weights = through_activation(
        through_down(grad_out, down, context, tiles["grad_hidden"]),
        saved,
        routing.topk_weights,
        experts.activation,
        experts.interleaved,
        context,
    )
    found = {}
    if "topk_weights" in wanted:
        found["topk_weights"] = _topk_weight_gradient(
            grad_topk_weights, grad_out, routing, down.bias
        )
    if "down" in wanted:
        found["down"] = weight_gradient(grad_out, weighted, True, context, tiles["grad_down"])
    del weighted
    if "gate_up" in wanted:
        found["gate_up"] = weight_gradient(x, grad_saved, False, context, tiles["grad_gate_up"])
    if "gate_up_bias" in wanted and gate_up.bias is not None:
        found["gate_up_bias"] = bias_gradient(grad_saved, None, gate_up.bias, context)
    if "down_bias" in wanted and down.bias is not None:
        found["down_bias"] = bias_gradient(grad_out, routing.topk_weights, down.bias, context)
    if "x" in wanted:
        weights = gate_up.transposed()
        rows = project_down(Rows(grad_saved), weights, x.dtype, context, tiles["grad_input"])
        found["x"] = combine(rows, None, context.plan, shape.num_experts, gpu)
    return Gradients(**found)


def _topk_weight_gradient(
    total: Tensor, grad_out: Tensor, routing: Routing, down_bias: Tensor | None
) -> Tensor:
    if down_bias is not None:
        by_expert = grad_out.float() @ down_bias.float().T
        here = (routing.ids >= 0) & (routing.ids < len(down_bias))
        total += torch.where(here, by_expert.gather(1, torch.where(here, routing.ids, 0).long()), 0)
    return total.to(routing.topk_weights.dtype)
