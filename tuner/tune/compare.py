"""Times a server's default back end, and ours, against the tiles that the search chose."""

import math
from collections.abc import Mapping, Sequence

from tuner.targets.base import Cell, Choice, Result
from tuner.targets.server.advice import TOKENS, Comparison
from tuner.tune.search import Request, Timer, Trial


async def compare(
    found: Comparison, rivals: Sequence[Choice], results: Mapping[Cell, Result], timer: Timer
) -> None:
    """Fill in `found`, which keeps what was learnt if the job ends early.

    A rival may take minutes to fail, so one that does is not tried again.
    """
    tuned = sorted(cell for cell, result in results.items() if result.us)
    nearest = (min(tuned, key=lambda c: abs(math.log(c.tokens / n))) for n in TOKENS if tuned)
    for cell in dict.fromkeys(nearest):
        if not (running := [rival for rival in rivals if rival not in found.untimed]):
            return
        trials = await timer(Request(cell, "backends", running, results[cell].choice))
        for rival in running:
            trial = trials.get(rival, Trial(error="the budget ran out"))
            if trial.error or not trial.anchor_us:
                found.untimed[rival] = str(trial.error)
                continue
            found.triton_us.setdefault(cell.tokens, trial.anchor_us)
            found.ratios.setdefault(rival, {})[cell.tokens] = trial.ratio
            found.noise = max(found.noise, math.hypot(trial.noise, trial.anchor_noise))
