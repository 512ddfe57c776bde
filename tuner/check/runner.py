"""The steps of `mode=check`."""

import time
from collections.abc import Callable

from moe.tiles.ranking import BATCH_SIZES
from tuner.check import report
from tuner.check.baselines import find_baselines
from tuner.check.deployment import ServingPlan, plan_deployment
from tuner.check.numbers import check_numbers
from tuner.check.speed import preparing
from tuner.config.job import Job
from tuner.errors import TunerError
from tuner.output import show
from tuner.targets.server.advice import TOKENS
from tuner.targets.server.launch import our_lines, serve_command
from tuner.timing import Clock, GraphClock
from tuner.workers import PRELOAD
from tuner.workers.processes import start_server

_CHECKED_TOKENS = (1, 8, 64, 256, 1024, 4096)
_BUDGET_S = 170.0  # With Python's start and exit, that is under three minutes.


def run_check(job: Job, started: float | None, clock: Callable[[], Clock] = GraphClock) -> str:
    """A wrong number raises TunerError."""
    deadline = (started or time.monotonic()) + (job.budget_s or _BUDGET_S)
    if job.device:
        start_server(PRELOAD)  # It imports torch while the config is read.
    deployment = plan_deployment(job)
    show(*report.describe(deployment))
    if deployment.declined or job.device is None:
        text, backend = report.verdict_without_gpu(deployment)
    else:
        text, backend = _on_gpu(deployment, deadline, clock)
    server = deployment.server
    lines = our_lines(server, job, backend) if backend else [serve_command(server, job)]
    show("", f"Verdict: {text}", *lines)
    return text


def _on_gpu(deployment: ServingPlan, deadline: float, clock: Callable[[], Clock]) -> report.Verdict:
    job = deployment.job
    given = None if tuple(job.batch_sizes) == BATCH_SIZES else job.batch_sizes
    show("", "Checking one layer of this shape, with random weights...")
    baselines, no_default = find_baselines(deployment.server, job)
    with preparing(deployment, baselines, given or TOKENS, deadline) as measure_speeds:
        found = check_numbers(deployment, given or _CHECKED_TOKENS)
        show(*report.accuracy_lines(found))
        if faults := [f"{name} is WRONG: {it.fault}" for name, it in found.items() if it.fault]:
            show("", f"Verdict: {'. '.join(faults)}. Do not serve with it on this GPU.")
            raise TunerError(f"{faults[0]}. Serve with the server's own back end, and report this")
        left = max(deadline - time.monotonic(), 0)
        show("", f"Timing it, for at most {left:.0f} s (budget_s= sets the limit)...")
        speeds = measure_speeds(clock)
    show(*report.speed_lines(deployment, speeds))
    return report.verdict_on_gpu(deployment, speeds, no_default)
