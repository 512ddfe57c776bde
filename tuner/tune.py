"""`mode=tune` and `mode=plan`: runs every cell's search side by side, and keeps the results."""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from pathlib import Path

from moe.tiles.cost import floor_us
from tuner import report
from tuner.compiling import Compiler
from tuner.errors import TunerError
from tuner.job import Job
from tuner.journal import Journal
from tuner.measure import Measurer
from tuner.processes import Worker
from tuner.report import Outcome
from tuner.search import LAYER, Race, Timer, Trial, search
from tuner.targets import get_target
from tuner.targets.base import Cell, Choice, Result, Target
from tuner.timing import Ceilings, Clock, GraphClock

_EXPLORING_SHARE = 0.75  # of a budget; the rest is for the finals
_CLOSING_S = 4.0  # of a budget, for the report and the exit
_MOST_WORKERS = 32
_COMPILING_NICENESS = 10  # The measuring process must not wait for a core.


def plan(job: Job) -> str:
    """Print what `tune` would work on and write."""
    target = get_target(job)
    print(*report.heading(target), f"Table: {target.path()}", *target.notes(), sep="\n")
    return str(target.path())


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
        pool, self.worker = _workers(self.job.workers, self.job.out / "logs" / "workers.log")
        self.compiler = Compiler(pool)

    async def all_cells(self) -> None:
        left = None if self.deadline == math.inf else self.deadline - time.monotonic()
        try:
            await asyncio.wait_for(self._by_source(), left)
        except asyncio.TimeoutError:
            self.outcome.ended = "out of budget"
        finally:
            self.outcome.kernels = self.compiler.kernels
            await self.compiler.close()

    def finish(self) -> None:
        """Fill in the cells that did not end, so that the file is complete."""
        outcome = self.outcome
        outcome.results = [
            self.results.get(cell) or Result(cell, outcome.target.default(cell), "untuned")
            for cell in self.cells
        ]
        outcome.target.write(outcome.results)
        outcome.compiling_s, outcome.seconds = (
            self.compiler.seconds,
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
        measurer = Measurer(target, self.compiler, self.worker, self.clock, self.explore_until)
        self.outcome.gpu_seconds = measurer.seconds
        target.versions()  # It refuses a server that is not installed.
        if target.preload:
            await _together(measurer.open(), self.compiler.preload(target.preload))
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
            built = await self.compiler.build(target, cell, [choice], self.cells.index(cell))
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
    count = count or min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    return [Worker(log, _COMPILING_NICENESS) for _ in range(count)], Worker(log)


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
    touched = shape.num_experts * (1 - (1 - shape.top_k / shape.total_experts) ** cell.tokens)
    return floor_us(shape, cell.tokens, touched, shape.local_rows(cell.tokens), *rates)
