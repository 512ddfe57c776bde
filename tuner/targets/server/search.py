"""Which of a server's tiles to time next.

The cost model's error is treated as a Gaussian process: tiles that share settings share most of
it. So a measurement corrects its tile's neighbours, and an untried kind of tile keeps the benefit
of the doubt, which keeps the search wide on shapes where the model is wrong.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from moe.tiles.tile import Tile
from tuner.peers.common import settings

_CONSIDERED = 256  # Only this many of the best predicted tiles are candidates.
_ROUNDS = 4  # The first takes two shares of the trials. Each round waits for the compiler once.
# How much of their error two tiles stop sharing when one setting doubles: the three blocks, the
# group, the warps and the stages.
_INVERSE_LENGTH_SCALES = (0.7, 0.5, 0.5, 0.02, 0.3, 0.6)
_ERROR = 0.04  # the model's relative error for the tile that it ranks first
_NOISE = 0.005  # the relative noise of one measurement
_EXPLORATION = 1.5  # the confidence bound's distance from the mean, in deviations


def next_tiles(
    tiles: Sequence[Tile], predicted: Tensor, times: Mapping[Tile, float], trials: int
) -> list[Tile]:
    """One round's tiles, so that at most `trials` are ever timed. `tiles` includes those timed."""
    share = math.ceil(trials / _ROUNDS)
    count = min(trials - len(times), max(2 * share - len(times), 0) or share)
    best = set(predicted.argsort(stable=True)[: max(_CONSIDERED, 2 * trials)].tolist())
    kept = [index for index, tile in enumerate(tiles) if index in best or tile in times]
    tiles, posterior = (
        [tiles[i] for i in kept],
        _Posterior([tiles[i] for i in kept], predicted[kept]),
    )
    taken = torch.tensor([tile in times for tile in tiles], device="cpu")
    for index, tile in enumerate(tiles):
        if 0 < times.get(tile, 0) < math.inf:
            posterior.observe(index, math.log(times[tile]))
    chosen = []
    for _ in range(min(count, int((~taken).sum()))):
        index = int(posterior.lower_bound().masked_fill(taken, math.inf).argmin())
        chosen.append(tiles[index])
        taken[index] = True
        # Counting it as observed keeps similar tiles out of this round.
        posterior.observe(index, float(posterior.mean[index]))
    return chosen


class _Posterior:
    """A normal distribution over the logarithms of all tiles' times."""

    def __init__(self, tiles: Sequence[Tile], predicted: Tensor) -> None:
        self.mean = predicted.log()
        places = self.mean.new_tensor([settings(tile) for tile in tiles]).log2()
        places *= self.mean.new_tensor(_INVERSE_LENGTH_SCALES)
        error = _ERROR + (self.mean - self.mean.min()).clamp_max(0.5) / 4
        # The constant lets the model be off by one factor for all tiles.
        self.covariance = 1 + error.outer(error) * (-torch.cdist(places, places, p=1)).exp()

    def observe(self, index: int, value: float) -> None:
        shared = self.covariance[index]
        gain = shared / (shared[index] + _NOISE**2)
        self.mean = self.mean + gain * (value - self.mean[index])
        self.covariance = self.covariance - gain.outer(shared)

    def lower_bound(self) -> Tensor:
        """The lower confidence bound of each tile's log time."""
        return self.mean - _EXPLORATION * self.covariance.diagonal().clamp_min(0).sqrt()
