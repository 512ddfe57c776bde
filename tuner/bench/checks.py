"""How far a contender's results are from fp32 maths on the same inputs."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moe import reference
from moe.functional import gather_experts
from moe.inputs import DIFFERENTIABLE, Routing
from moe.reference import relative_error
from tuner.bench.contenders.base import BenchProblem, Step, leaf
from tuner.bench.contenders.lora import adapters
from tuner.timing import Run
from tuner.workload.batches import Batch
from tuner.workload.gradients import backward_error

_CHECKED_TOKENS = 4  # The reference keeps an fp32 copy of every expert that they reach.


def output_error(problem: BenchProblem, run: Run) -> float:
    return problem.batch.error(run)


def training_error(problem: BenchProblem, run: Run) -> float:
    """The worst over the output and all four gradients."""
    out, found = _step(problem, run)
    weights = backward_error(
        problem.batch, lambda _: dict(zip(DIFFERENTIABLE, found, strict=False))
    )
    return max(_forward_error(problem, problem.batch, out, found[1]), weights)


def frozen_error(problem: BenchProblem, run: Run) -> float:
    return _input_error(problem, problem.batch, *_step(problem, run))


def lora_error(problem: BenchProblem, run: Run) -> float:
    """Against merged weights, whose gradient gives the adapters' for one expert."""
    (out, found), batch = _step(problem, run), problem.batch
    x, (ids, topk_weights), experts, *_ = batch.calls[batch.checked[0]]
    gate_up, down = (
        torch.baddbmm(weights.dequantize(torch.float32), b, a, alpha=scale)
        for weights, (a, b, scale) in zip(experts[:2], adapters(problem), strict=True)
    )
    name, total = experts.activation.name, experts.total_experts
    merged = gather_experts(gate_up, down, name, total_experts=total)
    calls = tuple(other._replace(experts=merged) for other in batch.calls)
    errors = [_input_error(problem, replace(batch, calls=calls), out, found)]
    expert = int(ids.min())
    alone = gather_experts(gate_up[expert, None], down[expert, None], name)
    routing, names = Routing(ids - expert, topk_weights), ("gate_up", "down")
    dense = reference.backward(problem.grad_out, x, routing, alone, names)
    pairs = zip(found[2::2], found[3::2], strict=True)
    for (grad_a, grad_b), (a, b, scale), grad in zip(
        pairs, adapters(problem), map(dense.__getitem__, names), strict=True
    ):
        errors.append(relative_error(grad_a[expert], scale * b[expert].T @ grad[0]))
        errors.append(relative_error(grad_b[expert], scale * grad[0] @ a[expert].T))
    return max(errors)


def _step(problem: BenchProblem, run: Run) -> tuple[Tensor, Sequence[Tensor]]:
    out, found = problem.step(run, problem.batch.checked[0])
    return out.detach(), run.restore(*found) if isinstance(run, Step) else found


def _forward_error(problem: BenchProblem, batch: Batch, out: Tensor, grad_weights: Tensor) -> float:
    """The output is linear in the top-k weights, so it gives each token's sum of their gradient."""
    topk_weights = batch.calls[batch.checked[0]].routing.topk_weights
    by_token = (out.float() * problem.grad_out).sum(1)
    summed = (grad_weights * topk_weights).sum(1)
    return max(batch.error(lambda _: out), relative_error(summed, by_token))


def _input_error(
    problem: BenchProblem, batch: Batch, out: Tensor, found: Sequence[Tensor]
) -> float:
    """The worst over the output, and the gradients of some tokens and their top-k weights."""
    index, rows = batch.checked
    rows = rows[:: max(len(rows) // _CHECKED_TOKENS, 1)]
    x, (ids, topk_weights), experts = batch.calls[index][:3]
    leaves = leaf(x[rows].float()), leaf(topk_weights[rows])
    some = reference.forward(leaves[0], Routing(ids[rows], leaves[1]), experts)
    expected = torch.autograd.grad(some, leaves, problem.grad_out[rows].float())
    errors = [relative_error(f[rows], e) for f, e in zip(found, expected, strict=False)]
    return max(batch.error(lambda _: out), *errors)
