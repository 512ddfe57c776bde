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
# No kernel beats the datasheet. A fit that let one do so would mislead on a GPU with other rates.
_LEAST = {"read": 1.0, "matrix": 1.0, "blend": 2.0}


class Trial(NamedTuple):
    kind: str
    work: Work
    us: float


Race = list[Trial]  # the tiles of one GEMM at one size


def read_races(paths: Iterable[Path]) -> list[Race]:
    races = []
    for line in (line for path in paths for line in path.read_text().splitlines()):
        cell = json.loads(line)
        blocks = {name: tuple(cell["shape"][name]) for name in ("up_block", "down_block")}
        problem = Shape(**cell["shape"] | blocks), cell["tokens"], Gpu(**cell["gpu"])
        timed = [(Tile.from_json(tile), us) for tile, us in cell["trials"]]
        races.append(
            [Trial(t.cost_class, count_work(cell["gemm"], t, *problem), us) for t, us in timed]
        )
    return [race for race in races if race]


def fit(races: Sequence[Race]) -> dict[str, Constants]:
    """Least squares on log time. A tile counts more the nearer it came to winning."""
    samples: dict[str, list[tuple[Trial, float]]] = {}
    for race in races:
        best = min(trial.us for trial in race)
        for trial in race:
            samples.setdefault(trial.kind, []).append((trial, (best / trial.us) ** 3))
    return {kind: _fit_kind(samples[kind]) for kind in sorted(samples)}


def regret(races: Sequence[Race], constants: Mapping[str, Constants]) -> float:
    """The time of the tile that the model picks over that of the best, as a geometric mean."""
    return statistics.geometric_mean(
        min(race, key=lambda trial: time_us(trial.work, constants[trial.kind])).us
        / min(trial.us for trial in race)
        for race in races
    )


def _fit_kind(samples: Sequence[tuple[Trial, float]]) -> Constants:
    table = torch.tensor([(*t.work, t.us, weight) for t, weight in samples], dtype=torch.float64).T
    work, measured, weights = Work(*table[:-2]), table[-2], table[-1] / table[-1].sum()
    start = torch.tensor(Constants(), dtype=torch.float64)
    least = start.new_tensor([_LEAST.get(name, 0.0) for name in Constants._fields])
    change = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=300, line_search_fn="strong_wolfe")

    def values() -> torch.Tensor:
        return least + (start - least) * change.exp()

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        error = (time_us(work, Constants(*values())) / measured).log()
        value = (weights * error.square()).sum() + _PULL * change.square().mean()
        value.backward()
        return value

    optimizer.step(loss)
    return Constants(*(float(f"{value:.4g}") for value in values().tolist()))
