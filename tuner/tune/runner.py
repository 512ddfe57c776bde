"""Runs every cell's search side by side, and keeps the results."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from pathlib import Path

from moe.tiles.cost import floor_us
from moe.tiles.counts import expected_blocks
from tuner.config.job import Job
from tuner.errors import TunerError
from tuner.targets import get_target
from tuner.targets.base import LAYER, Cell, Choice, Result, Target
from tuner.timing import Ceilings, Clock, GraphClock
from tuner.tune import PRELOAD, report
from tuner.tune.journal import Journal
from tuner.tune.measure import Measurer, build
from tuner.tune.report import Outcome
from tuner.tune.search import Race, Timer, Trial, search
from tuner.workers.compile_pool import CompilePool, compile_workers
from tuner.workers.processes import Worker

_EXPLORING_SHARE = 0.75  # of a budget; the rest is for the finals
_CLOSING_S = 4.0  # of a budget, for the report and the exit
_COMPILING_MULTIPLE = 4  # A compilation may take this many times as long as a run.


def run_tuning(job: Job, started: float | None) -> str:
    outcome = tune(get_target(job), started)
    if outcome.ended == "interrupted":
        raise KeyboardInterrupt
    if not outcome.ended and all(result.source == "untuned" for result in outcome.results):
        raise TunerError(f"no candidate worked: see {_log(job)}")
    gain = f", {outcome.speed_up:.3f}x the default" if outcome.speed_up else ""
    state = f", {outcome.ended}" if outcome.ended else ""
    return f"{job.source}{gain}, {outcome.seconds:.0f} s{state}: {outcome.target.path()}"


def tune(
    target: Target, started: float | None = None, clock: Callable[[], Clock] = GraphClock
) -> Outcome:
    """Search, write the table and the report, and print the results. Ctrl-C ends it early."""
    run = _Run(target, time.monotonic() if started is None else started, clock)
    print(*report.heading(target), sep="\n", flush=True)
    try:
        asyncio.run(run.all_cells())
    except KeyboardInterrupt:
        run.outcome.ended = "interrupted"
    run.finish()
    report.publish(run.outcome)
    return run.outcome


class _Run:
    def __init__(self, target: Target, started: float, clock: Callable[[], Clock]) -> None:
        self.job, self.started, self.clock = target.job, started, clock
        self.outcome = Outcome(target)
        self.cells = target.cells()
        self.results: dict[Cell, Result] = {}
        budget = self.job.budget_s or math.inf
        usable = budget - min(_CLOSING_S, budget / 4)
        self.deadline, self.explore_until = started + usable, started + usable * _EXPLORING_SHARE
        workers, self.worker = _workers(self.job.workers, _log(self.job))
        timeout_s = self.job.timeout_s * _COMPILING_MULTIPLE
        self.pool = CompilePool(workers, self.job.gpu, bool(self.job.device), timeout_s)

    async def all_cells(self) -> None:
        left = None if self.deadline == math.inf else self.deadline - time.monotonic()
        try:
            await asyncio.wait_for(self._by_source(), left)
        except asyncio.TimeoutError:
            self.outcome.ended = "out of budget"
        finally:
            self.outcome.kernels = self.pool.kernels
            await self.pool.close()

    def finish(self) -> None:
        """Fill in the cells that did not end, so that the file is complete."""
        outcome = self.outcome
        outcome.results = [
            self.results.get(cell) or Result(cell, outcome.target.default(cell), "untuned")
            for cell in self.cells
        ]
        outcome.target.write(outcome.results)
        outcome.compiling_s, outcome.seconds = (
            self.pool.seconds,
            time.monotonic() - self.started,
        )

    async def _by_source(self) -> None:
        target = self.outcome.target
        if self.job.source == "predicted":
            await _together(*(self._keep(self._predict(cell)) for cell in self.cells))
        elif self.job.source == "replayed":
            await self._search(_replaying(target.recorded()))
        else:
            await self._measure(target)

    async def _measure(self, target: Target) -> None:
        measurer = Measurer(target, self.pool, self.worker, self.clock, self.explore_until)
        self.outcome.gpu_seconds = measurer.seconds
        target.versions()  # It refuses a server that is not installed.
        if target.preloads:
            await _together(measurer.open(), self.pool.preload(target.preload))
            self.outcome.target = measurer.target
        await _together(measurer.open(), self._search(measurer))
        if measurer.cut_short:
            self.outcome.ended = "out of budget"

    async def _search(self, timer: Timer) -> None:
        target = self.outcome.target
        journal = Journal(report.artifact(self.job, "journals", ".jsonl"), target, timer)
        self.outcome.journal = journal
        extras = [LAYER] if self.job.target != "moe" and self.job.source == "measured" else []

        async def logged(race: Race) -> Mapping[Choice, Trial]:
            trials = await journal(race)
            report.show_failures(race, trials)
            return trials

        await _together(*(self._keep(search(target, c, logged, extras)) for c in self.cells))

    async def _predict(self, cell: Cell) -> Result:
        target, job, error = self.outcome.target, self.job, "no tile is a candidate"
        for choice in dict.fromkeys(target.ranked(cell)):
            built = await build(self.pool, target, cell, [choice], self.cells.index(cell))
            if built[choice].error is None:
                us, default_us = (
                    target.predicted_us(cell, c) for c in (choice, target.default(cell))
                )
                return Result(cell, choice, "predicted", us, default_us, None, _floor(job, cell))
            error = str(built[choice].error)
            report.show_failures(Race(cell, "trial", [choice]), {choice: Trial(error=error)})
        raise TunerError(f"no tile builds for {job.gpu.name} at {cell} tokens: {error}")

    async def _keep(self, work: Awaitable[Result]) -> None:
        result = await work
        self.results[result.cell] = result
        self.outcome.target.write(list(self.results.values()))
        report.show_progress(result, len(self.results), len(self.cells), self.started)


@cache
def _workers(count: int | None, log: Path) -> tuple[list[Worker], Worker]:
    """The compiling pool and the measuring worker. They live on, for a multirun's next job."""
    return compile_workers(count, log, PRELOAD), Worker(log, PRELOAD)


def _log(job: Job) -> Path:
    return job.out / "logs" / "workers.log"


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
    async def timer(race: Race) -> Mapping[Choice, Trial]:
        anchor_us = None if race.anchor is None else recorded(race.cell, race.anchor)
        times = {choice: recorded(race.cell, choice) for choice in race.choices}
        return {
            choice: Trial(us, anchor_us=anchor_us) if us < math.inf else Trial(error="not recorded")
            for choice, us in times.items()
        }

    return timer


def _floor(job: Job, cell: Cell) -> float | None:
    """The floor under even routing, at the datasheet's rates."""
    if cell.pass_name != "forward":
        return None
    shape, rates = job.shape, Ceilings.datasheet(job.gpu).rates(job.format)
    touched = expected_blocks(
        shape, cell.tokens, cell.tokens
    )  # One block holds all of an expert's.
    return floor_us(shape, cell.tokens, touched, shape.local_rows(cell.tokens), *rates)
