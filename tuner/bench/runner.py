"""Runs the chosen measures over the chosen shapes, saving each row as it ends."""

import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from itertools import chain
from pathlib import Path

import torch

import moe
from moe.tables.files import user_path
from tuner import timing
from tuner.bench import warm
from tuner.bench.cell import Crashes, conditions, measure_cell
from tuner.bench.contenders import vllm
from tuner.bench.contenders.base import BenchProblem
from tuner.bench.grids import Case, by_baseline, cases
from tuner.bench.measures import MEASURES
from tuner.bench.report import headline, progress, write_report
from tuner.bench.results import OURS, Results, Row
from tuner.config.job import Job
from tuner.errors import TunerError
from tuner.output import base_versions, safe_name
from tuner.workers.compile_pool import DryRun
from tuner.workers.forked_pool import Wait, compiling

_PEER_PACKAGES = (
    "vllm", "flashinfer-python", "humming-kernels", "sonic-moe", "quack-kernels", "liger-kernel",
    "peft",
)  # fmt: skip


def run_benchmarks(job: Job) -> str:
    chosen = _checked_cases(job)
    results = {name: _empty_results(job, name) for name in job.bench.measures}
    stem = job.bench.name or job.bench.grid or chosen[0].name
    if job.bench.grid in ("formats", "activations") and not job.bench.name:
        stem += f"_{job.model}"
    paths = {name: _path(job, stem, name) for name in results}
    with conditions(job):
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
    if (folder := job.bench.vllm_folder) and not user_path(folder).is_dir():
        raise TunerError(f"bench.vllm_folder={folder} is no folder: give that of the tuned files")
    chosen = cases(job)
    if not any(MEASURES[name].tokens(case) for name in job.bench.measures for case in chosen):
        raise TunerError(
            f"bench.measure={job.bench.measures} fits no shape here: layer needs ep=1 and weights "
            "on the output, frozen and lora need ep=1, and training and step also a dtype that is "
            "not quantised"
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
    with compiling(dry_runs(chosen), job.gpu, job.workers, job.timeout_s) as wait:
        crashes = _warm(job, chosen)
        for group in by_baseline(chosen):
            for name, row in _measure_group(group, results, wait, crashes):
                results[name].rows.append(row)
                results[name].write(paths[name])
                seconds = time.monotonic() - started
                print(f"[{seconds:4.0f} s] {progress(results[name], row)}", flush=True)
            torch.cuda.empty_cache()


def _warm(job: Job, chosen: list[Case]) -> Crashes:
    if not job.bench.warm or job.device == "cpu" or not (found := list(warm.trials(chosen))):
        return {}
    workers = min(warm.workers_for(found), job.workers or len(found))
    log = job.out / "bench" / "trials.log"
    print(
        f"Trying {len(found)} calls in {workers} processes first; they print to {log}", flush=True
    )
    return warm.warm(found, workers, log)


def _measure_group(
    group: list[Case], results: dict[str, Results], wait: Wait, crashes: Crashes
) -> Iterator[tuple[str, Row]]:
    workloads = {case.name: case.job.workload() for case in group}
    for name, found in results.items():
        counts = {case.name: MEASURES[name].tokens(case) for case in group}
        for tokens in dict.fromkeys(chain(*counts.values())):
            problems = [
                BenchProblem(case, workloads[case.name].batch(tokens))
                for case in group
                if tokens in counts[case.name]
            ]
            rows = measure_cell(problems, name, wait, crashes)
            for problem, row in zip(problems, rows, strict=True):
                if name == "time":
                    rates = timing.ceilings()
                    found.ceilings = rates._asdict()
                    row.floor_us = problem.batch.floor_us(*rates.rates(problem.job.format))
                yield name, row


def dry_runs(chosen: list[Case]) -> dict[Hashable, DryRun]:
    """The contenders' dry runs, in the order in which their kernels will be needed."""
    found: dict[Hashable, DryRun] = {}
    for case in chain(*by_baseline(chosen)):
        workload = case.job.workload("meta")
        for name in case.job.bench.measures:
            for tokens in MEASURES[name].tokens(case):
                problem = BenchProblem(case, workload.batch(tokens))
                for who, contender in MEASURES[name].entrants(case.job).items():
                    if contender.dry_run:
                        found[case.name, name, tokens, who] = partial(contender.dry_run, problem)
    return found


def _empty_results(job: Job, name: str) -> Results:
    versions = base_versions() | {"moe": moe.__version__}
    for package in _PEER_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    left_out = [who for who in MEASURES[name].contenders if who not in MEASURES[name].entrants(job)]
    return Results(name, job.gpu.name, job.routing, job.command, versions, left_out=left_out)


def _path(job: Job, stem: str, measure: str) -> Path:
    name = "_".join([stem, measure, Path(job.routing).stem, job.gpu.name])
    return job.out / "bench" / (safe_name(name) + ".json")
