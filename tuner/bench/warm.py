"""Runs the contenders that compile as they go, side by side in other processes, before any timing.

That fills their caches on disk. One that crashes, hangs or leaves the GPU unusable there is kept
out of the process that measures.
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from moe.formats.registry import get_format
from tuner.bench.cell import Crashes, conditions, enter
from tuner.bench.contenders.base import BenchProblem
from tuner.bench.grids import Case
from tuner.bench.measures import MEASURES
from tuner.bench.results import Row
from tuner.errors import TunerError
from tuner.peers.base import NotApplicableError
from tuner.workers import PRELOAD
from tuner.workers.processes import Queue, Worker, WorkerError, worker_count
from tuner.workload.batches import Workload

_PATIENCE = 10  # times `timeout_s`: a peer's tuner compiles dozens of kernels in its first call
_CONTEXT_BYTES = 2**30

_workloads: dict[str, Workload] = {}  # A worker keeps its last workload.


class TrialRun(NamedTuple):
    case: Case
    measure: str
    tokens: int
    who: str


def trials(cases: Iterable[Case]) -> Iterator[TrialRun]:
    for case in cases:
        for name in case.job.bench.measures:
            for who, contender in MEASURES[name].entrants(case.job).items():
                with suppress(NotApplicableError):
                    if contender.check:
                        contender.check(case.job)
                        yield from (
                            TrialRun(case, name, t, who) for t in MEASURES[name].tokens(case)
                        )


def workers_for(chosen: Sequence[TrialRun]) -> int:
    """One worker for each core, but no more than fit in the GPU's free memory."""
    fit = torch.cuda.mem_get_info()[0] // max(map(_bytes, chosen))
    return worker_count(min(len(chosen), fit))


def warm(
    chosen: Sequence[TrialRun],
    workers: int,
    log: Path,
    tell: Callable[[TrialRun, Row], object] = lambda *_: None,
) -> Crashes:
    """`tell` gets each trial that ends, with a row that says whether its output was right."""
    crashes: dict[tuple[str, str, str], str] = {}
    pool = [Worker(log, PRELOAD, has_children=True) for _ in range(workers)]

    async def attempt(queue: Queue, trial: TrialRun) -> None:
        key, timeout_s = (trial.case.name, trial.measure, trial.who), trial.case.job.timeout_s
        async with queue.borrow(0) as worker:
            if key in crashes:
                return
            try:
                await worker.call(_ready, timeout_s=None)
                tell(trial, await worker.call(_run, trial, timeout_s=_PATIENCE * timeout_s))
            except (WorkerError, TunerError) as error:
                worker.stop()
                crashes[key] = f"in a trial run at T={trial.tokens}: {error}"

    async def attempt_all() -> None:
        queue = Queue(pool)
        await asyncio.gather(*(attempt(queue, trial) for trial in chosen))

    try:
        asyncio.run(attempt_all())
    finally:
        for worker in pool:
            worker.stop()
    return crashes


def _bytes(trial: TrialRun) -> int:
    """A rough bound on a trial's memory: the weights in two layouts, and three buffers of rows."""
    shape = trial.case.job.shape
    weights = shape.num_experts * shape.hidden_size * shape.intermediate_size * (2 + shape.gated)
    bits = 64 if MEASURES[trial.measure].trains else get_format(shape.format).bits
    row = 2 * max(shape.hidden_size, 2 * shape.intermediate_size)
    return _CONTEXT_BYTES + weights * bits // 4 + 3 * trial.tokens * shape.top_k * row


# The rest runs in the workers.


def _ready() -> None:
    """A worker's first call waits for its imports, which must not count against a peer."""


def _run(trial: TrialRun) -> Row:
    job, measure = trial.case.job, MEASURES[trial.measure]
    with conditions(job), torch.set_grad_enabled(measure.trains):
        row = Row(trial.case.name, {}, trial.tokens)
        try:
            if trial.case.name not in _workloads:
                _workloads.clear()
                _workloads[trial.case.name] = job.workload()
            problem = BenchProblem(trial.case, _workloads[trial.case.name].batch(trial.tokens))
        except torch.OutOfMemoryError:  # The other workers hold it, which is not the peer's fault.
            row.skipped[trial.who] = "the GPU's memory was full"
            return row
        enter(problem, measure, trial.who, row)
        torch.cuda.empty_cache()
    return row
