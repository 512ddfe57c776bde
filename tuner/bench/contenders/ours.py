"""Our kernels: through the public call, and on the cost model's tiles."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

import moe
from moe.inputs import Experts, Routing
from moe.kernels import passes
from moe.ops.dispatch import backward_tiles, forward_tiles
from tuner.bench import meters
from tuner.bench.contenders.base import BenchProblem, Contender, Entries, Step, leaf, leaves_of
from tuner.peers.base import require
from tuner.targets.base import Cell
from tuner.targets.moe import MoeTarget, TileSet
from tuner.timing import Run
from tuner.workload.batches import Call

_FEWEST_FOR_NEW_COUNTS = 512  # Below, the added tokens would change the work too much.


def _untuned(problem: BenchProblem) -> Entries:
    target, cell = MoeTarget(problem.job), Cell(problem.batch.tokens)
    tiles = target.default(cell)
    return {str(tiles): target.bind(problem.batch, cell, tiles)}


def _dry_run_untuned(problem: BenchProblem) -> None:
    (run,) = _untuned(problem).values()
    run(0)


def call_experts(call: Call, **options: Any) -> Tensor:
    x, routing, experts, gate_up, down = call
    name, total = experts.activation.name, experts.total_experts
    options |= {"gate_up_bias": experts.gate_up.bias, "down_bias": experts.down.bias}
    return moe.fused_experts(x, gate_up, down, *routing, name, total_experts=total, **options)


def _public(calls: Sequence[Call], **options: Any) -> Run:
    return lambda index: call_experts(calls[index], **options)


def _frozen(problem: BenchProblem) -> Entries:
    calls = problem.frozen
    return {"": Step(_public(calls), lambda index: leaves_of(calls[index]))}


def _resized(call: Call, tokens: int) -> Call:
    """The call with its tokens repeated or cut to that count."""
    rows = torch.arange(tokens, device=call.x.device) % len(call.x)
    return call._replace(x=call.x[rows], routing=Routing(*(part[rows] for part in call.routing)))


def _invariant(problem: BenchProblem) -> Entries:
    call, most = problem.batch.calls[0], max(problem.case.tokens)
    own = call_experts(call, batch_invariant=True)
    for tokens in (1, most):
        other = call_experts(_resized(call, tokens), batch_invariant=True)
        if not torch.equal(other[: len(own)], own[: len(other)]):
            raise ArithmeticError(f"the same tokens get other bits in a batch of {tokens}")
    label = f"bit-equal at 1, {len(own)} and {most} tokens"
    return {label: _public(problem.batch.calls, batch_invariant=True)}


def _new_counts(problem: BenchProblem, calls: Sequence[Call], calls_a_lap: int) -> Entries:
    """Each call has one more token than the last. The first, which is checked, has the batch's."""
    tokens, more = problem.batch.tokens, problem.job.bench.rounds * calls_a_lap
    require(tokens >= _FEWEST_FOR_NEW_COUNTS, f"it starts from {_FEWEST_FOR_NEW_COUNTS} tokens")
    with torch.no_grad():
        longest = [_resized(call, tokens + more) for call in calls]

    def cut(call: Call, count: int) -> Call:
        x, ids, topk_weights = (tensor[:count] for tensor in (call.x, *call.routing))
        if calls[0].x.requires_grad:
            x, topk_weights = leaf(x), leaf(topk_weights)
        return call._replace(x=x, routing=Routing(ids, topk_weights))

    batches = [[cut(call, tokens + extra) for call in longest] for extra in range(more + 1)]
    upcoming, latest = cycle(batches), [calls[0]]

    def run(index: int) -> Tensor:
        latest[0] = next(upcoming)[index]
        return call_experts(latest[0])

    return {f"{tokens + 1} to {tokens + more}": Step(run, lambda _: leaves_of(latest[0]))}


def _forward_tiles(problem: BenchProblem, experts: Experts, saves: bool = False) -> TileSet:
    batch, gpu = problem.batch, problem.job.gpu
    return TileSet(forward_tiles(experts.flatten(), batch.shape, batch.tokens, gpu, saves))


def _step_tiles(problem: BenchProblem, experts: Experts) -> TileSet:
    batch, gpu = problem.batch, problem.job.gpu
    backward = backward_tiles(experts.flatten(), batch.shape, batch.tokens, gpu)
    return TileSet({**_forward_tiles(problem, experts, saves=True), **backward})


def _tuned(problem: BenchProblem) -> Entries:
    calls = problem.batch.calls
    return {str(_forward_tiles(problem, calls[0].experts)): _public(calls)}


def _training(problem: BenchProblem) -> Entries:
    calls = problem.trainable
    return {str(_step_tiles(problem, calls[0].experts)): _public(calls)}


def dry_run_forward(problem: BenchProblem, batch_invariant: bool = False) -> None:
    x, routing, experts = problem.batch.calls[0][:3]
    experts = experts._replace(batch_invariant=batch_invariant)
    passes.forward(x, routing, experts, _forward_tiles(problem, experts), problem.job.gpu)


def dry_run_step(problem: BenchProblem, trained: tuple[str, ...], **adapters: Any) -> None:
    """`trained` names the inputs that get a gradient besides x and the top-k weights."""
    (x, routing, experts), gpu = problem.batch.calls[0][:3], problem.job.gpu
    experts, wanted = experts._replace(**adapters), ("x", "topk_weights", *trained)
    tiles, saved = _step_tiles(problem, experts), passes.empty_saved(x, routing, experts)
    passes.forward(x, routing, experts, tiles, gpu, saved)
    passes.gradients(x, x, saved, routing, experts, tiles, gpu, wanted)


UNTUNED = Contender(_untuned, _dry_run_untuned)
MOE = Contender(_tuned, dry_run_forward)
MOE_TRAINING = Contender(_training, partial(dry_run_step, trained=("gate_up", "down")))
MOE_FROZEN = Contender(_frozen, partial(dry_run_step, trained=()))
INVARIANT = Contender(_invariant, partial(dry_run_forward, batch_invariant=True))
NEW_COUNT = Contender(lambda problem: _new_counts(problem, problem.batch.calls, meters.HOST_CALLS))
NEW_COUNT_TRAINING = Contender(
    lambda problem: _new_counts(problem, problem.trainable, meters.STEPS_IN_A_RUN)
)
