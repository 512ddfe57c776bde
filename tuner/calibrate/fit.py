"""Fits the cost model's constants to a sweep's trials."""

import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from moe.tiles.cost import Constants, time_us
from moe.tiles.gpu import Gpu
from moe.tiles.shape import Shape
from moe.tiles.tile import Tile
from moe.tiles.work import Work, count_work

_PULL = 1e-3  # towards the starting values, for the constants that the trials say little about
_ORDER = 4.0  # An error that changes the order of one GEMM's tiles counts this much more.
# No kernel beats the datasheet. A fit that let one do so would mislead on a GPU with other rates.
_LEAST = {"read": 1.0, "matrix": 1.0, "blend": 2.0}


class Sample(NamedTuple):
    kind: str
    work: Work
    us: float


SampleGroup = list[Sample]  # the tiles of one GEMM at one size


def read_samples(paths: Iterable[Path]) -> list[SampleGroup]:
    groups = []
    for line in (line for path in paths for line in path.read_text().splitlines()):
        cell = json.loads(line)
        blocks = {name: tuple(cell["shape"][name]) for name in ("up_block", "down_block")}
        problem = Shape(**cell["shape"] | blocks), cell["tokens"], Gpu(**cell["gpu"])
        timed = [(Tile.from_json(tile), us) for tile, us in cell["trials"]]
        groups.append(
            [
                Sample(t.kind.cost_class(t, problem[0]), count_work(cell["gemm"], t, *problem), us)
                for t, us in timed
            ]
        )
    return [group for group in groups if group]


def fit(groups: Sequence[SampleGroup]) -> dict[str, Constants]:
    """Least squares on log time. A tile counts more the nearer it came to winning."""
    by_kind: dict[str, list[tuple[Sample, float, int]]] = {}
    for number, group in enumerate(groups):
        best = min(sample.us for sample in group)
        for sample in group:
            by_kind.setdefault(sample.kind, []).append((sample, (best / sample.us) ** 3, number))
    return {kind: _fit_kind(by_kind[kind]) for kind in sorted(by_kind)}


def regret(groups: Sequence[SampleGroup], constants: Mapping[str, Constants]) -> float:
    """The time of the tile that the model picks over that of the best, as a geometric mean."""
    return statistics.geometric_mean(
        min(group, key=lambda sample: time_us(sample.work, constants[sample.kind])).us
        / min(sample.us for sample in group)
        for group in groups
    )


def _fit_kind(samples: Sequence[tuple[Sample, float, int]]) -> Constants:
    """Each sample comes with its weight and its group's number."""
    table = torch.tensor([(*t.work, t.us, w) for t, w, _ in samples], dtype=torch.float64).T
    groups = torch.tensor([number for _, _, number in samples]).unique(return_inverse=True)[1]
    work, measured, weights = Work(*table[:-2]), table[-2], table[-1] / table[-1].sum()
    start = torch.tensor(Constants(), dtype=torch.float64)
    least = start.new_tensor([_LEAST.get(name, 0.0) for name in Constants._fields])
    change = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=300, line_search_fn="strong_wolfe")

    def values() -> torch.Tensor:
        return least + (start - least) * change.exp()

    def group_sums(terms: torch.Tensor) -> torch.Tensor:
        return terms.new_zeros(len(terms)).index_add(0, groups, terms)[groups]

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        error = (time_us(work, Constants(*values())) / measured).log()
        within = error - group_sums(weights * error) / group_sums(weights)
        value = (weights * (error.square() + _ORDER * within.square())).sum()
        value = value + _PULL * change.square().mean()
        value.backward()
        return value

    optimizer.step(loss)
    return Constants(*(float(f"{value:.4g}") for value in values().tolist()))
