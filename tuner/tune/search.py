"""The search at one token count. It knows no GPU or process, and asks a timer for times."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from tuner.targets.base import LAYER, Cell, Choice, Result, Target

_FINALISTS = 3
_MOST_SKEWED = 1.05  # the time, as a multiple of the default's, that a rival may take under skew


class Request(NamedTuple):
    """What a timer is asked to time, in turns with a known `anchor` that cancels clock drift."""

    cell: Cell
    stage: str  # "trial", "skewed", "hint", "final" or "backends"
    choices: Sequence[Choice]
    anchor: Choice | None = None
    kinds: Mapping[Choice, str] = {}  # the kind of each choice that is a cache hint

    @property
    def is_final(self) -> bool:
        return self.stage in ("final", "backends")


class Trial(NamedTuple):
    us: float = math.inf
    noise: float = 0.0
    anchor_us: float | None = None  # the anchor's time in the same turns
    anchor_noise: float = 0.0
    floor_us: float | None = None
    error: str | None = None  # why it has no time

    @property
    def ratio(self) -> float:
        """Its time in units of the anchor's, or of 1 us if there was none."""
        return self.us / (self.anchor_us or 1.0)


# A timer leaves out the choices for which the budget has no time left.
Timer = Callable[[Request], Awaitable[Mapping[Choice, Trial]]]


async def search(target: Target, cell: Cell, timer: Timer, extras: Sequence[Choice] = ()) -> Result:
    """The fastest choice, unless the default is as fast. `extras` join the final, but can't win."""
    default = target.default(cell)
    times, finished = await _explore(target, cell, default, timer)
    working = sorted(
        (choice for choice in times if times[choice] < math.inf), key=times.__getitem__
    )
    if not working or (len(times) == 1 and not finished):
        return Result(cell, default, "untuned")
    anchor = default if default in working else working[0]
    rivals = working[: working.index(anchor)] if anchor == default else working[1:]
    if anchor == default and rivals and target.checks_skew(cell):
        rivals = await _sound_under_skew(cell, rivals, default, timer)
    rivals = rivals[:_FINALISTS]
    leader = min([anchor, *rivals], key=times.__getitem__)
    hints = target.job.hints and target.max_trials > 1
    hinted = await _best_hint(target, cell, leader, timer) if hints else []
    finals = await timer(Request(cell, "final", [anchor, *rivals, *hinted, *extras], anchor))
    winner = anchor
    # A later group must win beyond the noise, so ties go to the default, and then to no hint.
    for group in (rivals, hinted):
        best = min(group, key=lambda choice: finals[choice].ratio, default=winner)
        if _beats(finals[best], finals[winner]):
            winner = best
    trial = finals[winner]
    if trial.error:
        return Result(cell, default, "untuned")
    layer = finals.get(LAYER, Trial())
    return Result(
        cell,
        winner,
        target.job.source,
        us=trial.us,
        default_us=trial.anchor_us if anchor == default else None,
        noise=math.hypot(trial.noise, trial.anchor_noise),
        floor_us=trial.floor_us,
        layer_us=layer.ratio * (trial.anchor_us or 1.0) if layer.us < math.inf else None,
    )


async def _explore(
    target: Target, cell: Cell, default: Choice, timer: Timer
) -> tuple[dict[Choice, float], bool]:
    """The times, scaled to the default's first one, and whether the proposals ran out."""
    times: dict[Choice, float] = {}
    choices = [default]
    while choices:
        base = times.get(default, math.inf)
        trials = await timer(Request(cell, "trial", choices, default if base < math.inf else None))
        if not trials:
            return times, False
        for choice in choices:
            if (trial := trials.get(choice)) is not None:
                comparable = trial.anchor_us and base < math.inf
                times[choice] = trial.ratio * base if comparable else trial.us
        proposed = dict.fromkeys(target.propose(cell, times))
        choices = [choice for choice in proposed if choice not in times]
    return times, True


async def _sound_under_skew(
    cell: Cell, rivals: list[Choice], default: Choice, timer: Timer
) -> list[Choice]:
    """Real routing is uneven, so a small gain under even routing must not cost much there."""
    trials = await timer(Request(cell, "skewed", rivals, default))
    return [rival for rival in rivals if rival not in trials or trials[rival].ratio < _MOST_SKEWED]


async def _best_hint(target: Target, cell: Cell, best: Choice, timer: Timer) -> list[Choice]:
    """The one variant of `best` that deserves a place in the final, if any does."""
    kinds = dict(target.variants(cell, best))
    trials = await timer(Request(cell, "hint", list(kinds), best, kinds)) if kinds else {}
    faster = [choice for choice, trial in trials.items() if trial.ratio < 1]
    return sorted(faster, key=lambda choice: trials[choice].ratio)[:1]


def _beats(challenger: Trial, holder: Trial) -> bool:
    return challenger.ratio < holder.ratio * (1 - min(challenger.noise + holder.noise, 0.5))
