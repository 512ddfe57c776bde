"""Our kernels: through the public call, and on the cost model's tiles."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

import moe
from moe.inputs import Routing
from moe.kernels import passes
from moe.tables.lookup import tiles_for
from moe.tiles.frozen import frozen_tiles
from moe.tiles.invariant import WITHOUT_MATRIX_UNITS, invariant_tiles
from moe.tiles.kinds import UNSORTED
from tuner.bench import meters
from tuner.bench.contenders.base import Contender, Entries, Problem, Step, leaf, leaves_of
from tuner.peers.backends.common import require
from tuner.targets.base import Cell
from tuner.targets.moe import MoeTarget, TileSet
from tuner.timing import Run
from tuner.workload.batches import Call

_FEWEST_FOR_NEW_COUNTS = 512  # Below, the added tokens would change the work too much.


def _on_tiles(problem: Problem, tiles: TileSet) -> Run:
    """The forward pass as the tuner times it."""
    return MoeTarget(problem.job).bind(problem.batch, Cell(problem.batch.tokens), tiles)


def _untuned(problem: Problem) -> Entries:
    tiles = MoeTarget(problem.job).default(Cell(problem.batch.tokens))
    return {str(tiles): _on_tiles(problem, tiles)}


def _dry_run_untuned(problem: Problem) -> None:
    (run,) = _untuned(problem).values()
    run(0)


def call_experts(call: Call, **options: Any) -> Tensor:
    x, routing, experts, gate_up, down = call
    name, total = experts.activation.name, experts.total_experts
    return moe.fused_experts(x, gate_up, down, *routing, name, total_experts=total, **options)


def _public(calls: Sequence[Call], **options: Any) -> Run:
    return lambda index: call_experts(calls[index], **options)


def _frozen(problem: Problem) -> Entries:
    calls = problem.frozen
    return {"": Step(_public(calls), lambda index: leaves_of(calls[index]))}


def _resized(call: Call, tokens: int) -> Call:
    """The call's tokens over and over, up to that count."""
    rows = torch.arange(tokens, device=call.x.device) % len(call.x)
    return call._replace(x=call.x[rows], routing=Routing(*(part[rows] for part in call.routing)))


def _invariant(problem: Problem) -> Entries:
    call, most = problem.batch.calls[0], max(problem.case.tokens)
    own = call_experts(call, batch_invariant=True)
    for tokens in (1, most):
        other = call_experts(_resized(call, tokens), batch_invariant=True)
        if not torch.equal(other[: len(own)], own[: len(other)]):
            raise ArithmeticError(f"the same tokens get other bits in a batch of {tokens}")
    label = f"bit-equal at 1, {len(own)} and {most} tokens"
    return {label: _public(problem.batch.calls, batch_invariant=True)}


def _new_counts(problem: Problem, calls: Sequence[Call], calls_a_lap: int) -> Entries:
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


def _looked_up(problem: Problem, pass_name: str = "forward") -> TileSet:
    return TileSet(tiles_for(problem.batch.shape, problem.batch.tokens, problem.job.gpu, pass_name))


def _dry_run(problem: Problem) -> None:
    _on_tiles(problem, _looked_up(problem))(0)


def _training_tiles(problem: Problem) -> TileSet:
    shape, tokens, gpu = problem.batch.shape, problem.batch.tokens, problem.job.gpu
    forward = tiles_for(shape, tokens, gpu, "forward", UNSORTED)
    return TileSet({**forward, **_looked_up(problem, "backward")})


def dry_run_step(problem: Problem, trained: tuple[str, ...], **adapters: Any) -> None:
    """`trained` names the inputs that get a gradient besides x and the top-k weights."""
    (x, routing, experts), batch, gpu = problem.batch.calls[0][:3], problem.batch, problem.job.gpu
    experts, wanted = experts._replace(**adapters), ("x", "topk_weights", *trained)
    forward = tiles_for(batch.shape, batch.tokens, gpu, "forward", UNSORTED)
    saved = passes.empty_saved(x, routing, experts)
    passes.forward(x, routing, experts, forward, gpu, saved)
    if experts.down.scales is None:
        backward = tiles_for(batch.shape, batch.tokens, gpu, "backward")
    else:
        backward = frozen_tiles(batch.shape, batch.tokens, gpu)
    passes.gradients(x, x, saved, routing, experts, backward, gpu, wanted)


def _dry_run_invariant(problem: Problem) -> None:
    (x, routing, experts), shape, gpu = (
        problem.batch.calls[0][:3],
        problem.job.shape,
        problem.job.gpu,
    )
    usual = tiles_for(shape, len(x), gpu, "forward", WITHOUT_MATRIX_UNITS)
    tiles = invariant_tiles(usual, shape, len(x), gpu, WITHOUT_MATRIX_UNITS)
    passes.forward(x, routing, experts._replace(batch_invariant=True), tiles, gpu)


UNTUNED = Contender(_untuned, _dry_run_untuned)
MOE = Contender(lambda problem: {str(_looked_up(problem)): _public(problem.batch.calls)}, _dry_run)
MOE_TRAINING = Contender(
    lambda problem: {str(_training_tiles(problem)): _public(problem.trainable)},
    partial(dry_run_step, trained=("gate_up", "down")),
)
MOE_FROZEN = Contender(_frozen, partial(dry_run_step, trained=()))
INVARIANT = Contender(_invariant, _dry_run_invariant)
NEW_COUNT = Contender(lambda problem: _new_counts(problem, problem.batch.calls, meters.HOST_CALLS))
NEW_COUNT_TRAINING = Contender(
    lambda problem: _new_counts(problem, problem.trainable, meters.STEPS_IN_A_RUN)
)
