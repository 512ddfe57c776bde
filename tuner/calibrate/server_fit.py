"""Fits the servers' cost model to recorded trials, and tests the search on shapes left out."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from moe.tiles.tile import Tile
from tuner.config.compose import compose_job
from tuner.errors import TunerError
from tuner.targets.server.cost import ServerConstants, predict_us
from tuner.targets.server.replay import recorded_jobs
from tuner.targets.server.search import next_tiles
from tuner.targets.server.vllm import VllmTarget

# Round guesses from the hardware. Fits start from them, so a left-out shape cannot leak in.
GUESS = ServerConstants(
    memory_share=0.93, wide_share=0.8, narrow_share=0.4, load=0.012, step=0.005, rescale=0.005,
    store=0.05, start=1.5, latency=0.6, stall=1.0, tail=0.3, spill=2.0, scatter=0.02,
    grouping=0.01, sharing=0.03, blend=2.0, overlap=3.0,
)  # fmt: skip


def fit(targets: Sequence[VllmTarget]) -> ServerConstants:
    """The constants that best rank the fast tiles. Absolute times count for less."""
    start = torch.tensor(GUESS, dtype=torch.float64).log()
    logs = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([logs], max_iter=60, line_search_fn="strong_wolfe")
    cells = [(target, *cell) for target in targets for cell in target.trials.items()]

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        constants, total = ServerConstants(*logs.exp()), logs.new_zeros(())
        for target, tokens, trials in cells:
            timed = {tile: us for tile, us in trials.us.items() if us < math.inf}
            us = logs.new_tensor(list(timed.values()))
            model = predict_us(list(timed), target.shape, tokens, target.job.gpu, constants)
            weights = torch.maximum(us.min() / us, model.min() / model).detach() ** 6
            weights, errors = weights / weights.sum(), (model / us).log()
            level = weights @ errors
            total += weights @ ((errors - level) ** 2 + 1e-4).sqrt() + level**2 / 2
        total = total / len(cells) + 1e-4 * (logs - start).square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    return ServerConstants(*logs.exp().tolist())


def slowdowns(
    target: VllmTarget, constants: ServerConstants | None, trials: int
) -> Iterator[float]:
    """For each token count, the search's best time over the best recorded."""
    for tokens, recorded in target.trials.items():
        tiles = list(recorded.us)
        predicted = predict_us(tiles, target.shape, tokens, target.job.gpu, constants)
        times: dict[Tile, float] = {t: recorded.us[t] for t in tiles if t == recorded.default}
        while chosen := next_tiles(tiles, predicted, times, trials):
            times |= {tile: recorded.us[tile] for tile in tiles if tile in chosen}
        yield min(times.values()) / min(recorded.us.values())


def report(path: Path) -> Iterator[str]:
    """The fitted constants, then how far the search ends from the best recorded tiles."""
    jobs = [compose_job([*job, "target=vllm", "mode=plan"]) for job in recorded_jobs(path)]
    targets = [VllmTarget(replace(job, replay=path)) for job in jobs]
    recorded = [trials for target in targets for trials in target.trials.values()]
    if not recorded or any(min(trials.us.values()) == math.inf for trials in recorded):
        raise TunerError(f"{path} lacks times: give every batch size a tile that ran")
    yield str({name: float(f"{value:.3g}") for name, value in fit(targets)._asdict().items()})
    fits: dict[str, Sequence[ServerConstants | None]] = {"shipped": [None] * len(targets)}
    if len(targets) > 1:
        fits["left out"] = [fit([other for other in targets if other is not t]) for t in targets]
    for label, constants in fits.items():
        for trials in (4, 8, 16):
            pairs = zip(targets, constants, strict=True)
            ratios = [ratio for pair in pairs for ratio in slowdowns(*pair, trials)]
            mean, worst = statistics.geometric_mean(ratios), max(ratios)
            yield f"{label}, {trials} trials: {mean - 1:.2%} slower, {worst - 1:.2%} at worst"
