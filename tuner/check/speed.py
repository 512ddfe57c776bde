"""Times our back ends against a server's kernel, in a worker that may crash or run out of time."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

from tuner.check.baselines import Baseline
from tuner.check.deployment import ServingPlan, weight_bytes
from tuner.check.numbers import run_ours
from tuner.timing import ROUNDS, Clock, Lap, Run, take_turns
from tuner.tune.rig import log_path
from tuner.workers import PRELOAD
from tuner.workers.processes import Worker, WorkerError, worker_count
from tuner.workload.batches import Batch, Workload

_FALLBACK_SHARE = 0.2  # This share of the time left is kept for a second baseline.
_CORES_PER_WORKER = 4  # Our own kernels compile meanwhile.
# A process holds the weights, their copy in the baseline's layout, and the conversion's buffers.
_WEIGHT_COPIES, _OVERHEAD = 4, 3 * 2**30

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

    def fail(self, baseline: Baseline | None, tokens: int, error: BaseException | None) -> None:
        name = f" against {baseline.name}" if baseline else ""
        self.failures.append(f"Timing{name} stopped at T={tokens}: {error}.")

    def mean(self, backend: str) -> float:
        return statistics.geometric_mean(self.speed_ups(backend).values())


@contextmanager
def preparing(
    deployment: ServingPlan, baselines: Sequence[Baseline], counts: Sequence[int], deadline: float
) -> Iterator[Callable[[Callable[[], Clock]], Speeds]]:
    """Let the first baseline compile during the block, with a worker for each token count.

    It yields a function that waits for them, and then times ours against the first baseline that
    runs, at the token counts that end in time.
    """
    attempts: list[Baseline | None] = [*baselines] or [None]  # With none, ours are timed alone.
    early = counts[: _spare_workers(deployment)] if baselines else ()
    log, loop = log_path(deployment.job), asyncio.new_event_loop()
    first, *others = (Worker(log, PRELOAD, has_children=True) for _ in early or range(1))

    def limit(has_fallback: bool) -> int:
        return round(max(deadline - time.monotonic(), 0.0) * (1 - _FALLBACK_SHARE * has_fallback))

    def finish_compiling() -> None:
        if calls:
            loop.run_until_complete(asyncio.gather(*calls, return_exceptions=True))
        for worker in others:
            worker.stop()

    def measure(clock: Callable[[], Clock]) -> Speeds:
        speeds = Speeds()
        finish_compiling()
        if calls and not first.alive:  # It crashed or ran out of time, and would do so again.
            speeds.fail(attempts.pop(0), counts[0], calls[0].exception())
        for baseline in attempts:
            for tokens in counts:
                seconds = limit(baseline is not attempts[-1] and not speeds.us)
                call = first.call(_time, deployment, baseline, tokens, clock, timeout_s=seconds)
                try:
                    speeds.us[tokens], speeds.baseline = asyncio.run(call), baseline
                except (WorkerError, ValueError) as error:
                    speeds.fail(baseline, tokens, error)
                    first.stop()
                    break
            if speeds.us:
                break
        return speeds

    with ExitStack() as cleanup:
        cleanup.callback(loop.close)
        cleanup.callback(first.stop)
        cleanup.callback(finish_compiling)
        seconds, calls = limit(len(attempts) > 1), []
        for worker, tokens in zip((first, *others), early, strict=False):
            calls.append(
                loop.create_task(worker.call(_compile, baselines[0], tokens, timeout_s=seconds))
            )
            cleanup.callback(calls[-1].cancel)
        loop.run_until_complete(asyncio.sleep(0))  # This sends the calls.
        yield measure


def _spare_workers(deployment: ServingPlan) -> int:
    """How many workers the cores and the GPU's memory allow beside this process."""
    job, count = deployment.job, max(1, worker_count() // _CORES_PER_WORKER)
    if torch.device(job.device or "cpu").type != "cuda":
        return count
    each = _WEIGHT_COPIES * weight_bytes(job, deployment.zero_points) + _OVERHEAD
    return max(0, min(count, torch.cuda.mem_get_info(job.device)[0] // each - 1))


# The rest runs in a worker.


def _compile(baseline: Baseline, tokens: int) -> None:
    """The baselines keep their kernels on disk, where the timing worker finds them."""
    with baseline.job.selected():
        baseline.bind(_baseline_batch(baseline, tokens))(0)


def _baseline_batch(baseline: Baseline, tokens: int) -> Batch:
    if baseline.name not in _workloads:
        _workloads[baseline.name] = baseline.job.workload()
    return _workloads[baseline.name].batch(tokens)


def _time(
    deployment: ServingPlan, baseline: Baseline | None, tokens: int, clock: Callable[[], Clock]
) -> dict[str, float]:
    def lap(batch: Batch, run: Run) -> Lap:
        run(len(batch.calls) - 1)  # Nothing may compile or load during a capture.
        return timer.record(run, len(batch.calls))

    with deployment.job.selected():
        timer, laps = clock(), {}
        for name, job in deployment.backends.items():
            if name not in _workloads:
                _workloads[name] = job.workload(zero_points=deployment.zero_points)
        if baseline:
            batch = _baseline_batch(baseline, tokens)
            run = baseline.bind(batch)
            if not (error := batch.error(run)) < batch.tolerance:
                raise ArithmeticError(f"{baseline.name}'s own relative error is {error:.3g}")
            laps[baseline.name] = lap(batch, run)
        for name in deployment.backends:
            batch = _workloads[name].batch(tokens)
            laps[name] = lap(batch, partial(run_ours, batch))
        return {name: timing.us for name, timing in take_turns(laps, ROUNDS).items()}
