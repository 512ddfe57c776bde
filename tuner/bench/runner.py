"""Runs the chosen measures over the chosen shapes, saving each row as it ends."""

import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

import torch
import torch._dynamo

import moe
from moe.tables.lookup import table_paths, tables_from, tuned_tiles
from tuner import timing
from tuner.bench.contenders import vllm
from tuner.bench.contenders.base import Contender, NotApplicableError, Problem
from tuner.bench.grids import Case, cases
from tuner.bench.measures import MEASURES, Measure
from tuner.bench.report import headline, progress, write_report
from tuner.bench.results import OURS, Reading, Results, Row
from tuner.config.job import Job
from tuner.errors import TunerError, one_line
from tuner.output import base_versions, safe_name
from tuner.workers.compile_pool import DryRun
from tuner.workers.forked_pool import Wait, compiling


def run_benchmarks(job: Job) -> str:
    chosen = _checked_cases(job)
    results = {name: _empty_results(job, name) for name in job.bench.measures}
    stem = job.bench.name or job.bench.grid or chosen[0].name
    stem += f"_{job.model}" if job.bench.grid == "formats" and not job.bench.name else ""
    paths = {name: _path(job, stem, name) for name in results}
    with (
        tables_from(job.layer_folders),
        torch.cuda.device(-1 if job.device == "cpu" else job.device),
        torch._dynamo.config.patch(
            recompile_limit=256
        ),  # A compiled peer compiles for each problem.
    ):
        try:
            _measure_all(job, chosen, results, paths)
        finally:  # An interrupted run still leaves its report.
            for name, found in results.items():
                if found.rows:
                    print("\n" + write_report(found, paths[name]), flush=True)
    rows = [row for found in results.values() for row in found.rows]
    if wrong := [row for row in rows if row.failed.keys() & OURS]:
        raise TunerError(f"our own kernels failed in {len(wrong)} of {len(rows)} cells: see above")
    return "; ".join(headline(found) for found in results.values() if found.rows)


def _checked_cases(job: Job) -> list[Case]:
    job.bench.check()
    if job.device is None:
        raise TunerError(f"mode=bench measures, and there is no {job.gpu.name} here: use hw=auto")
    if (folder := job.bench.vllm_folder) and not Path(folder).expanduser().is_dir():
        raise TunerError(f"bench.vllm_folder={folder} is no folder: give that of the tuned files")
    chosen = cases(job)
    if not any(MEASURES[name].tokens(case) for name in job.bench.measures for case in chosen):
        raise TunerError(
            f"bench.measure={job.bench.measures} fits no shape here: layer needs ep=1 and weights "
            "on the output, training needs ep=1 and a dtype that is not quantised"
        )
    try:
        for case in chosen:
            vllm.tuned_files(case.job)
    except ValueError as error:
        raise TunerError(str(error)) from error
    return chosen


def _measure_all(
    job: Job, chosen: list[Case], results: dict[str, Results], paths: dict[str, Path]
) -> None:
    started = time.monotonic()
    dry_runs = {key: task for case in chosen for key, task in _dry_runs(case).items()}
    with compiling(dry_runs, job.gpu, job.workers, job.timeout_s) as wait:
        for case in chosen:
            workload = case.job.workload()
            for name, found in results.items():
                for tokens in MEASURES[name].tokens(case):
                    problem = Problem(case, workload.batch(tokens))
                    found.rows.append(row := _measure(problem, name, wait))
                    if name == "time":
                        rates = timing.ceilings()
                        found.ceilings = rates._asdict()
                        row.floor_us = problem.batch.floor_us(*rates.rates(case.job.format))
                    found.write(paths[name])
                    print(
                        f"[{time.monotonic() - started:4.0f} s] {progress(found, row)}", flush=True
                    )
            del workload
            torch.cuda.empty_cache()


def _dry_runs(case: Case) -> dict[Hashable, DryRun]:
    workload = case.job.workload("meta")
    found: dict[Hashable, DryRun] = {}
    for name in case.job.bench.measures:
        for tokens in MEASURES[name].tokens(case):
            problem = Problem(case, workload.batch(tokens))
            for who, contender in _contenders(case.job, MEASURES[name]).items():
                if contender.dry_run:
                    found[case.name, name, tokens, who] = partial(contender.dry_run, problem)
    return found


def _contenders(job: Job, measure: Measure) -> dict[str, Contender]:
    wanted = *OURS, *job.bench.peer_names
    return {name: contender for name, contender in measure.contenders.items() if name in wanted}


def _measure(problem: Problem, name: str, wait: Wait) -> Row:
    measure, (case, batch) = MEASURES[name], (problem.case, problem.batch)
    row = Row(case.name, asdict(batch.shape), batch.tokens)
    pass_name = "backward" if measure.trains else "forward"
    if tuned_tiles(batch.shape, batch.tokens, problem.job.gpu, pass_name):
        row.tables = [path.name for path in table_paths(batch.shape, problem.job.gpu)]
    with torch.set_grad_enabled(measure.trains):
        entries: dict[tuple[str, str], tuple[float, dict[str, timing.Lap]]] = {}
        for who, contender in _contenders(problem.job, measure).items():
            wait((case.name, name, batch.tokens, who))
            for label, entry in _enter(problem, measure, who, contender, row).items():
                entries[who, label] = entry
        if measure.needs_quiet_host:
            wait(None)
        rounds = problem.job.bench.rounds
        read = {
            unit: timing.take_turns({key: laps[unit] for key, (_, laps) in entries.items()}, rounds)
            for unit in measure.meters
        }
    first = next(iter(read.values()))
    for who, label in sorted(entries, key=lambda key: first[key].us):
        values = {unit: readings[who, label].us for unit, readings in read.items()}
        reading = Reading(label, entries[who, label][0], first[who, label].noise, **values)
        row.readings.setdefault(who, reading)
    return row


def _enter(
    problem: Problem, measure: Measure, who: str, contender: Contender, row: Row
) -> dict[str, tuple[float, dict[str, timing.Lap]]]:
    """The error and the laps of each entry whose output is right. `row` is told of the others."""
    try:
        runs = contender.entries(problem)
    except NotApplicableError as reason:
        row.skipped[who] = str(reason)
        return {}
    except Exception as error:
        row.failed[who] = one_line(error)
        return {}
    passed, tolerance = {}, problem.batch.tolerance * measure.slack
    for label, run in runs.items():
        try:
            if not (difference := measure.error(problem, run)) < tolerance:
                raise ArithmeticError(f"its relative error is {difference:.3g}, over {tolerance:g}")
            laps = {unit: meter(problem, run) for unit, meter in measure.meters.items()}
            passed[label] = difference, laps
        except Exception as error:
            row.failed[who] = one_line(error) + (f" [{label}]" if label else "")
    return passed


def _empty_results(job: Job, measure: str) -> Results:
    versions = base_versions() | {"moe": moe.__version__}
    for package in ("vllm", "liger-kernel"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Results(measure, job.gpu.name, job.routing, job.command, versions)


def _path(job: Job, stem: str, measure: str) -> Path:
    name = "_".join([stem, measure, Path(job.routing).stem, job.gpu.name])
    return job.out / "bench" / (safe_name(name) + ".json")
