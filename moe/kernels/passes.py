"""The experts' forward and backward passes, as lists of launches."""

from collections.abc import Collection
from dataclasses import replace

from torch import Tensor

from moe.activations import IDENTITY
from moe.formats.base import Projection
from moe.formats.device.operands import Rows
from moe.inputs import Experts, LoRA, Routing
from moe.kernels import lora
from moe.kernels.combine import combine
from moe.kernels.down import project_and_combine, project_down
from moe.kernels.grad_bias import bias_gradient
from moe.kernels.grad_frozen import through_frozen
from moe.kernels.grad_hidden import through_activation
from moe.kernels.grad_weight import weight_gradient
from moe.kernels.prepare import handed_group, quantizing_for
from moe.kernels.schedule import PassContext
from moe.kernels.sort import Plan, sort_by_expert, sorts_in_one_launch
from moe.kernels.up import project_up
from moe.tiles.gpu import Gpu
from moe.tiles.tile import Tile, Tiles


def forward(
    x: Tensor,
    routing: Routing,
    experts: Experts,
    tiles: Tiles,
    gpu: Gpu,
    saved: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Mix each token's experts: contiguous [T, H] -> [T, H], for T > 0.

    For training, `saved` [T*k, 2I] from `empty_saved` receives the pre-activation. With that or
    with adapters, the tiles must sort. `out` may be `x`, which is read before it is written.
    """
    up, down = tiles["up"], tiles["down"]
    shape = experts.shape(routing.ids.shape[1])
    plan, job = Plan(routing.ids), None
    if up.sorts:
        if handed_group(experts.gate_up, up) and sorts_in_one_launch(routing.ids):
            job = quantizing_for(x, experts.gate_up, up, gpu)
        plan = sort_by_expert(routing.ids, shape.num_experts, up.block_m, down.block_m, gpu, job)
    context = PassContext(plan, shape, gpu)
    hidden = _hidden(x, experts, context, tiles, saved, None if job is None else job.out)
    if down.kind.combines:
        return project_and_combine(hidden, experts.down, routing.topk_weights, context, down, out)
    rows = project_down(hidden, experts.down, x.dtype, context, down)
    if experts.down_lora is not None:
        lora.add_low_rank(hidden.data, experts.down_lora, rows, context, gathers=False)
    del hidden  # The output can take its place.
    return combine(rows, routing.topk_weights, plan, shape.num_experts, gpu, out)


def _hidden(
    x: Tensor,
    experts: Experts,
    context: PassContext,
    tiles: Tiles,
    saved: Tensor | None,
    fp8: Rows | None,
) -> Rows:
    weights, activation, tile = experts.gate_up, experts.activation, tiles["up"]
    if experts.gate_up_lora is not None:
        whole = replace(context.shape, intermediate_size=weights.shape[1], gated=False)
        unfused = context._replace(shape=whole)
        rows = project_up(x, weights, IDENTITY, unfused, tile, out=saved, fp8=fp8).data
        lora.add_low_rank(x, experts.gate_up_lora, rows, context, gathers=True)
        return Rows(lora.activate(rows, activation, experts.interleaved, context))
    group = handed_group(experts.down, tiles["down"]) if experts.down_lora is None else 0
    if experts.batch_invariant and group:  # Quantising at once then equals quantising later.
        activation = activation._replace(rounding=x.dtype)
    interleaved = experts.interleaved
    return project_up(
        x,
        weights,
        activation,
        context,
        tile,
        interleaved=interleaved,
        group=group,
        saved=saved,
        fp8=fp8,
    )


def empty_saved(x: Tensor, routing: Routing, experts: Experts) -> Tensor:
    return x.new_empty(routing.ids.numel(), experts.gate_up.values.shape[1])


def gradients(
    grad_out: Tensor,
    x: Tensor,
    saved: Tensor,
    routing: Routing,
    experts: Experts,
    tiles: Tiles,
    gpu: Gpu,
    wanted: Collection[str],
) -> dict[str, Tensor]:
    """The `wanted` gradients of `forward`. Quantised weights take `frozen_tiles`.

    The sort is stable, so sorting again gives the rows that `saved` has.
    """
    gate_up, down, shape = experts.gate_up, experts.down, experts.shape(routing.ids.shape[1])
    block_ms = tiles["grad_hidden"].block_m, tiles["grad_input"].block_m
    context = PassContext(
        sort_by_expert(routing.ids, shape.num_experts, *block_ms, gpu), shape, gpu
    )
    found = {}

    def factors(name: str, adapters: LoRA, source: Tensor, grad: Tensor, narrow: Tensor) -> None:
        gathers = name == "gate_up_lora"
        if f"{name}_a" in wanted:
            found[f"{name}_a"] = lora.a_gradient(source, narrow, adapters, context, gathers)
        if f"{name}_b" in wanted:
            found[f"{name}_b"] = lora.b_gradient(source, grad, adapters, context, gathers)

    weighted = _through(grad_out, down, context, tiles["grad_hidden"], gathers=True)
    if experts.down_lora is not None:
        narrow = lora.through_low_rank(grad_out, experts.down_lora, weighted, context, True)
    grad_saved, weighted, found["topk_weights"] = through_activation(
        weighted, grad_out, saved, routing.topk_weights, experts, context
    )
    if experts.down_lora is not None:
        factors("down_lora", experts.down_lora, weighted, grad_out, narrow)
    if "down" in wanted:
        found["down"] = weight_gradient(grad_out, weighted, True, context, tiles["grad_down"])
    del weighted
    if "gate_up" in wanted:
        found["gate_up"] = weight_gradient(x, grad_saved, False, context, tiles["grad_gate_up"])
    if "gate_up_bias" in wanted and gate_up.bias is not None:
        found["gate_up_bias"] = bias_gradient(grad_saved, None, gate_up.bias, context)
    if "down_bias" in wanted and down.bias is not None:
        found["down_bias"] = bias_gradient(grad_out, routing.topk_weights, down.bias, context)
    rows = None
    if "x" in wanted:
        rows = _through(grad_saved, gate_up, context, tiles["grad_input"], gathers=False)
    if experts.gate_up_lora is not None:
        narrow = lora.through_low_rank(grad_saved, experts.gate_up_lora, rows, context, False)
        factors("gate_up_lora", experts.gate_up_lora, x, grad_saved, narrow)
    if rows is not None:
        found["x"] = combine(rows, None, context.plan, shape.num_experts, gpu)
    return {name: found[name] for name in wanted}


def _through(
    grad: Tensor, weights: Projection, context: PassContext, tile: Tile, gathers: bool
) -> Tensor:
    """The gradient for a GEMM's input, [T*k, K]. `grad` holds tokens if it `gathers`."""
    if weights.scales is not None:
        return through_frozen(grad, weights, context, tile, gathers)
    if gathers:
        return project_up(grad, weights.transposed(), IDENTITY, context, tile).data
    return project_down(Rows(grad), weights.transposed(), grad.dtype, context, tile)
