"""Our kernels: through the public call, and on the cost model's tiles."""

from collections.abc import Sequence

from torch import Tensor

import moe
from moe.kernels import passes
from moe.tables.lookup import tiles_for
from moe.tiles.kinds import UNSORTED
from tuner.bench.contenders.base import Contender, Entries, Problem
from tuner.targets.base import Cell
from tuner.targets.moe import MoeTarget, TileSet
from tuner.timing import Run
from tuner.workload.batches import Call


def _on_tiles(problem: Problem, tiles: TileSet) -> Run:
    """The forward pass as the tuner times it."""
    return MoeTarget(problem.job).bind(problem.batch, Cell(problem.batch.tokens), tiles)


def _untuned(problem: Problem) -> Entries:
    tiles = MoeTarget(problem.job).default(Cell(problem.batch.tokens))
    return {str(tiles): _on_tiles(problem, tiles)}


def _dry_run_untuned(problem: Problem) -> None:
    (run,) = _untuned(problem).values()
    run(0)


def _public(calls: Sequence[Call]) -> Run:
    def run(index: int) -> Tensor:
        x, (ids, topk_weights), experts, gate_up, down = calls[index]
        name, total = experts.activation.name, experts.total_experts
        return moe.fused_experts(x, gate_up, down, ids, topk_weights, name, total_experts=total)

    return run


def _looked_up(problem: Problem, pass_name: str = "forward") -> TileSet:
    return TileSet(tiles_for(problem.batch.shape, problem.batch.tokens, problem.job.gpu, pass_name))


def _dry_run(problem: Problem) -> None:
    _on_tiles(problem, _looked_up(problem))(0)


def _training_tiles(problem: Problem) -> TileSet:
    shape, tokens, gpu = problem.batch.shape, problem.batch.tokens, problem.job.gpu
    forward = tiles_for(shape, tokens, gpu, "forward", UNSORTED)
    return TileSet({**forward, **_looked_up(problem, "backward")})


def _dry_run_training(problem: Problem) -> None:
    (x, routing, experts), tiles = problem.batch.calls[0][:3], _training_tiles(problem)
    saved = passes.empty_saved(x, routing, experts)
    passes.forward(x, routing, experts, tiles, problem.job.gpu, saved)
    passes.backward(x, x, saved, routing, experts, tiles, problem.job.gpu)


UNTUNED = Contender(_untuned, _dry_run_untuned)
MOE = Contender(lambda problem: {str(_looked_up(problem)): _public(problem.batch.calls)}, _dry_run)
MOE_TRAINING = Contender(
    lambda problem: {str(_training_tiles(problem)): _public(problem.trainable)}, _dry_run_training
)
