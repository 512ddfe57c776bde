"""Fit the servers' cost model to the recorded trials, and test the search on shapes left out.

python -m tests.servers.calibrate
"""

import statistics

import torch

from tests.servers.common import RECORDED, replaying
from tuner.targets.server_cost import Constants, predict_us
from tuner.targets.server_search import next_tiles

# Round guesses from the hardware. A fit starts here, so that it owes nothing to a shape left out.
GUESS = Constants(
    memory_share=0.93, wide_share=0.8, narrow_share=0.4, load=0.012, step=0.005, rescale=0.005,
    store=0.05, start=1.5, latency=0.6, stall=1.0, tail=0.3, spill=2.0, scatter=0.02,
    grouping=0.01, sharing=0.03, blend=2.0, overlap=3.0,
)  # fmt: skip


def fit(targets):
    """The constants that best order the fast tiles. The level of a cell's times counts less."""
    start = torch.tensor(GUESS, dtype=torch.float64).log()
    logs = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([logs], max_iter=60, line_search_fn="strong_wolfe")
    cells = [(target, *cell) for target in targets for cell in target.trials.items()]

    def loss():
        optimizer.zero_grad()
        constants, total = Constants(*logs.exp()), 0
        for target, tokens, trials in cells:
            us = logs.new_tensor(list(trials.us.values()))
            model = predict_us(list(trials.us), target.shape, tokens, target.job.gpu, constants)
            weights = torch.maximum(us.min() / us, model.min() / model).detach() ** 6
            weights, errors = weights / weights.sum(), (model / us).log()
            level = weights @ errors
            total += weights @ ((errors - level) ** 2 + 1e-4).sqrt() + level**2 / 2
        total = total / len(cells) + 1e-4 * (logs - start).square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    return Constants(*logs.exp().tolist())


def slowdowns(target, constants, trials):
    """For each token count, the search's best time over the best recorded."""
    for tokens, recorded in target.trials.items():
        tiles = list(recorded.us)
        predicted = predict_us(tiles, target.shape, tokens, target.job.gpu, constants)
        times = {recorded.default: recorded.us[recorded.default]}
        while chosen := next_tiles(tiles, predicted, times, trials):
            times |= {tile: recorded.us[tile] for tile in chosen}
        yield min(times.values()) / min(recorded.us.values())


def main():
    targets = [replaying(overrides) for overrides in RECORDED]
    print({name: float(f"{value:.3g}") for name, value in fit(targets)._asdict().items()})
    left_out = {t: fit([other for other in targets if other is not t]) for t in targets}
    for label, fits in (("shipped", dict.fromkeys(targets)), ("left out", left_out)):
        for trials in (4, 8, 16):
            ratios = [r for t in targets for r in slowdowns(t, fits[t], trials)]
            mean = statistics.geometric_mean(ratios)
            print(
                f"{label}, {trials} trials: {mean - 1:.2%} slower, {max(ratios) - 1:.2%} at worst"
            )


if __name__ == "__main__":
    main()
