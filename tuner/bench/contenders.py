"""What a contender is, and our own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

import moe
from moe.kernels import passes
from moe.tables.lookup import tiles_for
from moe.tiles.ranking import default_tiles
from moe.tiles.tile import Tiles
from tuner.backward import output_gradient
from tuner.bench.grids import Case
from tuner.job import Job
from tuner.timing import Run
from tuner.workload import Batch, Call

Entries = dict[str, Run]  # a contender's ways of doing the work, by label; its best one counts


class NotApplicableError(Exception):
    """A contender is not installed, or has no path for the work."""


@dataclass(frozen=True, eq=False)
class Cell:
    """One shape at one token count. On meta tensors it serves to compile the kernels."""

    case: Case
    batch: Batch

    @property
    def job(self) -> Job:
        return self.case.job

    @property
    def grad_out(self) -> Tensor:
        return output_gradient(self.batch)

    @cached_property
    def trainable(self) -> list[Call]:
        """The calls, on leaves of autograd that share their memory."""

        def leaf(tensor: Tensor) -> Tensor:
            return tensor.detach().requires_grad_()

        return [
            Call(
                leaf(x),
                routing._replace(topk_weights=leaf(routing.topk_weights)),
                experts,
                *map(leaf, weights),
            )  # type: ignore[arg-type]
            for x, routing, experts, *weights in self.batch.calls
        ]

    def gradients(self, index: int, out: Tensor) -> passes.Gradients:
        x, routing, _, *weights = self.trainable[index]
        leaves = x, routing.topk_weights, *weights
        return passes.Gradients(*torch.autograd.grad(out, leaves, self.grad_out))  # type: ignore[arg-type]


class Contender(NamedTuple):
    entries: Callable[[Cell], Entries]
    # Makes the entries' Triton launches on a meta cell, so that they can compile side by side.
    rehearse: Callable[[Cell], object] | None = None


def _untuned_tiles(cell: Cell) -> Tiles:
    return default_tiles(cell.batch.shape, cell.batch.tokens, cell.job.gpu)


def _untuned(cell: Cell) -> Entries:
    tiles, calls = _untuned_tiles(cell), cell.batch.calls
    return {_label(tiles): lambda i: passes.forward(*calls[i][:3], tiles, cell.job.gpu)}


def _rehearse_untuned(cell: Cell) -> None:
    passes.forward(*cell.batch.calls[0][:3], _untuned_tiles(cell), cell.job.gpu)


def _public(calls: Sequence[Call]) -> Run:
    def run(index: int) -> Tensor:
        x, (ids, topk_weights), experts, gate_up, down = calls[index]
        name, total = experts.activation.name, experts.total_experts
        return moe.fused_experts(x, gate_up, down, ids, topk_weights, name, total_experts=total)

    return run


def _looked_up(cell: Cell, pass_name: str = "forward") -> Tiles:
    return tiles_for(cell.batch.shape, cell.batch.tokens, cell.job.gpu, pass_name)


def _rehearse(cell: Cell) -> None:
    passes.forward(*cell.batch.calls[0][:3], _looked_up(cell), cell.job.gpu)


def _training_tiles(cell: Cell) -> Tiles:
    shape, tokens, gpu = cell.batch.shape, cell.batch.tokens, cell.job.gpu
    forward = tiles_for(shape, tokens, gpu, "forward", frozenset({"direct", "vector"}))
    return {**forward, **_looked_up(cell, "backward")}


def _rehearse_training(cell: Cell) -> None:
    (x, routing, experts), tiles = cell.batch.calls[0][:3], _training_tiles(cell)
    saved = passes.empty_saved(x, routing, experts)
    passes.forward(x, routing, experts, tiles, cell.job.gpu, saved)
    passes.backward(x, x, saved, routing, experts, tiles, cell.job.gpu)


def _label(tiles: Tiles) -> str:
    return "; ".join(f"{name}: {tile}" for name, tile in tiles.items())


UNTUNED = Contender(_untuned, _rehearse_untuned)
MOE = Contender(lambda cell: {_label(_looked_up(cell)): _public(cell.batch.calls)}, _rehearse)
MOE_TRAINING = Contender(
    lambda cell: {_label(_training_tiles(cell)): _public(cell.trainable)}, _rehearse_training
)
