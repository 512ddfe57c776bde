"""Times our back ends against a server's kernel, in a worker that may crash or run out of time."""

import asyncio
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from tuner.check.baselines import Baseline
from tuner.check.deployment import ServingPlan
from tuner.check.numbers import run_ours
from tuner.timing import ROUNDS, Clock, Lap, Run, take_turns
from tuner.tune.rig import log_path
from tuner.workers import PRELOAD
from tuner.workers.processes import Worker, WorkerError
from tuner.workload.batches import Batch, Workload

_FALLBACK_SHARE = 0.2  # This share of the time left is kept for a second baseline.

_workloads: dict[str, Workload] = {}  # A worker keeps them from one token count to the next.


@dataclass
class Speeds:
    baseline: Baseline | None = None
    us: dict[int, dict[str, float]] = field(default_factory=dict)  # by token count, then by name
    failures: list[str] = field(default_factory=list)

    def speed_ups(self, backend: str) -> dict[int, float]:
        """A back end's speed-up over the baseline, by token count."""
        if self.baseline is None:
            return {}
        return {tokens: us[self.baseline.name] / us[backend] for tokens, us in self.us.items()}

    def mean(self, backend: str) -> float:
        return statistics.geometric_mean(self.speed_ups(backend).values())


def measure_speeds(
    deployment: ServingPlan,
    baselines: Sequence[Baseline],
    counts: Sequence[int],
    deadline: float,
    clock: Callable[[], Clock],
) -> Speeds:
    """Time ours against the first baseline that runs, at the token counts that end in time."""
    speeds, worker = Speeds(), Worker(log_path(deployment.job), PRELOAD, has_children=True)
    attempts: list[Baseline | None] = [*baselines] or [None]  # With none, ours are timed alone.
    try:
        for baseline in attempts:
            for tokens in counts:
                left = max(deadline - time.monotonic(), 0.0)
                if baseline is not attempts[-1] and not speeds.us:
                    left *= 1 - _FALLBACK_SHARE
                call = worker.call(
                    _time, deployment, baseline, tokens, clock, timeout_s=round(left)
                )
                try:
                    speeds.us[tokens], speeds.baseline = asyncio.run(call), baseline
                except (WorkerError, ValueError) as error:
                    name = f" against {baseline.name}" if baseline else ""
                    speeds.failures.append(f"Timing{name} stopped at T={tokens}: {error}.")
                    worker.stop()
                    break
            if speeds.us:
                break
    finally:
        worker.stop()
    return speeds


# The rest runs in the worker.


def _time(
    deployment: ServingPlan, baseline: Baseline | None, tokens: int, clock: Callable[[], Clock]
) -> dict[str, float]:
    def lap(batch: Batch, run: Run) -> Lap:
        run(len(batch.calls) - 1)  # Nothing may compile or load during a capture.
        return timer.record(run, len(batch.calls))

    with deployment.job.selected():
        timer, laps = clock(), {}
        if not _workloads:
            for name, job in deployment.backends.items():
                _workloads[name] = job.workload(zero_points=deployment.zero_points)
            if baseline:
                _workloads[baseline.name] = baseline.job.workload()
        if baseline:
            batch = _workloads[baseline.name].batch(tokens)
            run = baseline.bind(batch)
            if not (error := batch.error(run)) < batch.tolerance:
                raise ArithmeticError(f"{baseline.name}'s own relative error is {error:.3g}")
            laps[baseline.name] = lap(batch, run)
        for name in deployment.backends:
            batch = _workloads[name].batch(tokens)
            laps[name] = lap(batch, partial(run_ours, batch))
        return {name: timing.us for name, timing in take_turns(laps, ROUNDS).items()}
