"""Measures a cell, which is one shape at one token count.

Each contender's output is checked, and those that pass are timed in turns.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import NamedTuple

import torch
import torch._dynamo

from moe.tables.lookup import table_paths, tuned_tiles
from tuner import timing
from tuner.bench.contenders.base import BenchProblem
from tuner.bench.measures import MEASURES, Measure
from tuner.bench.results import Reading, Row
from tuner.config.job import Job
from tuner.errors import TunerError, one_line
from tuner.peers.base import NotApplicableError
from tuner.workers.forked_pool import Wait

Crashes = Mapping[tuple[str, str, str], str]  # by case, measure and contender: what happened


class _Checked(NamedTuple):
    error: float
    laps: dict[str, timing.Lap]  # by unit


@contextmanager
def conditions(job: Job) -> Iterator[None]:
    """Select the job's tables and device, and let `torch.compile` recompile for each problem."""
    with job.selected(), torch._dynamo.config.patch(recompile_limit=256):
        yield


def measure_cell(
    problems: Sequence[BenchProblem], name: str, wait: Wait, crashes: Crashes
) -> list[Row]:
    """A row for each problem. All are timed in the same turns, so that the rows are comparable."""
    measure, rows = MEASURES[name], [_empty_row(problem, name) for problem in problems]
    entries: dict[tuple[int, str, str], _Checked] = {}
    with torch.set_grad_enabled(measure.trains):
        for index, (problem, row) in enumerate(zip(problems, rows, strict=True)):
            for who in measure.entrants(problem.job):
                if crash := crashes.get((row.shape, name, who)):
                    row.failed[who] = crash
                    continue
                wait((row.shape, name, row.tokens, who))
                for label, entry in enter(problem, measure, who, row).items():
                    entries[index, who, label] = entry
        if measure.needs_quiet_host:
            wait(None)
        rounds = problems[0].job.bench.rounds
        read = {
            unit: timing.take_turns({key: e.laps[unit] for key, e in entries.items()}, rounds)
            for unit in measure.meters
        }
    first = next(iter(read.values()))
    for key in sorted(entries, key=lambda key: first[key].us):
        (index, who, label), values = key, {unit: found[key].us for unit, found in read.items()}
        reading = Reading(label, entries[key].error, first[key].noise, **values)
        rows[index].readings.setdefault(who, reading)
    return rows


def _empty_row(problem: BenchProblem, name: str) -> Row:
    case, batch, gpu = problem.case, problem.batch, problem.job.gpu
    row = Row(case.name, asdict(batch.shape), batch.tokens, baseline=case.baseline)
    pass_name = "backward" if MEASURES[name].trains else "forward"
    if tuned_tiles(batch.shape, batch.tokens, gpu, pass_name):
        row.tables = [path.name for path in table_paths(batch.shape, gpu)]
    return row


def enter(problem: BenchProblem, measure: Measure, who: str, row: Row) -> dict[str, _Checked]:
    """The contender's entries whose output is right. `row` records why others failed."""
    runs = {}
    try:
        runs = measure.contenders[who].entries(problem)
    except NotApplicableError as reason:
        row.skipped[who] = str(reason)
    except Exception as error:
        row.failed[who] = one_line(error)
    passed, tolerance = {}, problem.batch.tolerance * measure.slack
    for label, run in runs.items():
        try:
            if not (difference := measure.error(problem, run)) < tolerance:
                raise ArithmeticError(f"its relative error is {difference:.3g}, over {tolerance:g}")
            laps = {unit: meter(problem, run) for unit, meter in measure.meters.items()}
            passed[label] = _Checked(difference, laps)
        except Exception as error:
            row.failed[who] = one_line(error) + (f" [{label}]" if label else "")
    _check_gpu(who, row)
    return passed


def _check_gpu(who: str, row: Row) -> None:
    """After an illegal access, every later call in the process fails too."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        raise TunerError(
            f"{who} left the GPU unusable on {row.shape} at T={row.tokens} ({one_line(error)}): "
            "leave it out of bench.peers"
        ) from error
