"""Runs the searches for all token counts side by side, and keeps the results."""

import asyncio
import math
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import starmap

from moe.tables.files import LockedError, waiting_until
from tuner.config.job import Job
from tuner.errors import TunerError
from tuner.output import show
from tuner.targets import get_target
from tuner.targets.base import LAYER, Cell, Choice, Result, Target
from tuner.targets.server.advice import Comparison
from tuner.timing import Clock, GraphClock
from tuner.tune import report
from tuner.tune.compare import compare
from tuner.tune.journal import Journal
from tuner.tune.measure import Measurer, build
from tuner.tune.report import Outcome
from tuner.tune.rig import Rig, log_path
from tuner.tune.search import Request, Timer, Trial, search
from tuner.workers.processes import Worker

_EXPLORING_SHARE = 0.75  # The rest of a budget is kept for the final rounds.
_CLOSING_S = 4.0  # This much of a budget is kept for the report and the exit.


def run_tuning(job: Job, started: float | None) -> str:
    return _summary(tune(get_target(job), started))


def tune(
    target: Target, started: float | None = None, clock: Callable[[], Clock] = GraphClock
) -> Outcome:
    """Search, write the table and the report, and print the results. Ctrl-C ends it early."""
    run = _Run(target, time.monotonic() if started is None else started, clock, Rig(target.job))
    show(*report.heading(target))

    async def work() -> None:
        async with run.rig.measuring.borrow(0) as worker:
            await run.all_cells(worker)

    try:
        asyncio.run(work())
    except KeyboardInterrupt:
        run.outcome.ended = "interrupted"
    run.finish()
    return run.outcome


def tune_together(
    targets: Sequence[Target], at_once: int, clock: Callable[[], Clock] = GraphClock
) -> list[str | TunerError]:
    """Tune `at_once` jobs at a time on one GPU. Each gives its summary, or why it failed."""
    rig = Rig(targets[0].job, at_once)

    async def work(rank: int, target: Target) -> str | TunerError:
        try:
            async with rig.measuring.borrow(rank) as worker:
                run = _Run(target, time.monotonic(), clock, rig, rank)
                await run.all_cells(worker, progress=False)
            show("", *report.heading(target))
            run.finish()
            return _summary(run.outcome)
        except (TunerError, LockedError) as error:
            print(f"error: {target.job.title}: {error}", file=sys.stderr, flush=True)
            return TunerError(str(error))

    async def all_jobs() -> list[str | TunerError]:
        return await asyncio.gather(*starmap(work, enumerate(targets)))

    return asyncio.run(all_jobs())


def _summary(outcome: Outcome) -> str:
    job = outcome.target.job
    if outcome.ended == "interrupted":
        raise KeyboardInterrupt
    if not outcome.ended and all(result.source == "untuned" for result in outcome.results):
        raise TunerError(f"no candidate worked: see {log_path(job)}")
    gain = f", {outcome.speed_up:.3f}x the default" if outcome.speed_up else ""
    state = f", {outcome.ended}" if outcome.ended else ""
    return f"{job.source}{gain}, {outcome.seconds:.0f} s{state}: {outcome.target.path()}"


class _Run:
    def __init__(
        self, target: Target, started: float, clock: Callable[[], Clock], rig: Rig, rank: int = 0
    ) -> None:
        self.job, self.started, self.clock, self.rig = target.job, started, clock, rig
        self.outcome = Outcome(target)
        self.cells = target.cells()
        self.results: dict[Cell, Result] = {}
        budget = self.job.budget_s or math.inf
        usable = budget - min(_CLOSING_S, budget / 4)
        self.deadline, self.explore_until = started + usable, started + usable * _EXPLORING_SHARE
        self.pool = rig.pool(self.job, rank)

    async def all_cells(self, worker: Worker, progress: bool = True) -> None:
        self.worker, self.progress = worker, progress
        left = None if self.deadline == math.inf else self.deadline - time.monotonic()
        try:
            with waiting_until(self.deadline):
                await asyncio.wait_for(self._by_source(), left)
        except asyncio.TimeoutError:
            self.outcome.ended = "out of budget"
        finally:
            self.outcome.kernels = self.pool.kernels
            await self.pool.close()

    def finish(self) -> None:
        """Fill in the cells that did not end, so that the file is complete; and report."""
        outcome = self.outcome
        outcome.results = [
            self.results.get(cell) or Result(cell, outcome.target.default(cell), "untuned")
            for cell in self.cells
        ]
        with waiting_until(self.deadline):
            outcome.target.write(outcome.results)
            outcome.compiling_s = self.pool.seconds
            outcome.seconds = time.monotonic() - self.started
            report.publish(outcome)

    async def _by_source(self) -> None:
        target = self.outcome.target
        if self.job.source == "predicted":
            await _together(*(self._keep(self._predict(cell)) for cell in self.cells))
        elif self.job.source == "replayed":
            await self._search(_replaying(target.recorded()))
        else:
            await self._measure(target)

    async def _measure(self, target: Target) -> None:
        measurer = Measurer(
            target, self.pool, self.worker, self.clock, self.explore_until, self.rig.turns
        )
        self.outcome.gpu_seconds = measurer.seconds
        target.versions()  # It refuses a server that is not installed.
        if target.preloads:
            await _together(measurer.open(), self.pool.preload(target.preload))
            self.outcome.target = measurer.target
        ahead = asyncio.ensure_future(measurer.compile_ahead())
        try:
            await _together(measurer.open(), self._search(measurer))
        finally:
            ahead.cancel()
            await asyncio.gather(ahead, return_exceptions=True)
        if measurer.cut_short:
            self.outcome.ended = "out of budget"
        if rivals := (target := self.outcome.target).rivals():
            if self.progress:
                print("The file is written. Timing the other back ends...", flush=True)
            target.comparison = Comparison()
            await compare(target.comparison, rivals, self.results, measurer)

    async def _search(self, timer: Timer) -> None:
        target = self.outcome.target
        journal = Journal(report.artifact(self.job, "journals", ".jsonl"), target, timer)
        self.outcome.journal = journal
        extras = [LAYER] if self.job.target != "moe" and self.job.source == "measured" else []

        async def logged(request: Request) -> Mapping[Choice, Trial]:
            trials = await journal(request)
            report.show_failures(request, trials)
            return trials

        await _together(*(self._keep(search(target, c, logged, extras)) for c in self.cells))

    async def _predict(self, cell: Cell) -> Result:
        target, job, error = self.outcome.target, self.job, "no tile is a candidate"
        for choice in dict.fromkeys(target.ranked(cell)):
            built = await build(self.pool, target, cell, [choice], self.cells.index(cell))
            if built[choice].error is None:
                return Result(cell, choice, "predicted", target.predicted_us(cell, choice))
            error = str(built[choice].error)
            report.show_failures(Request(cell, "trial", [choice]), {choice: Trial(error=error)})
        raise TunerError(f"no tile builds for {job.gpu.name} at {cell} tokens ({error}): check hw=")

    async def _keep(self, work: Awaitable[Result]) -> None:
        result = await work
        self.results[result.cell] = result
        self.outcome.target.write(list(self.results.values()))
        if self.progress:
            report.show_progress(result, len(self.results), len(self.cells), self.started)


async def _together(*work: Awaitable[None]) -> None:
    """Like `asyncio.gather`, but a failure also ends the others."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _replaying(recorded: Callable[[Cell, Choice], float]) -> Timer:
    async def timer(request: Request) -> Mapping[Choice, Trial]:
        anchor_us = None if request.anchor is None else recorded(request.cell, request.anchor)
        times = {choice: recorded(request.cell, choice) for choice in request.choices}
        return {
            choice: Trial(us, anchor_us=anchor_us) if us < math.inf else Trial(error="not recorded")
            for choice, us in times.items()
        }

    return timer
