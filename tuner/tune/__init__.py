"""`mode=tune` and `mode=plan`: the search for the fastest tiles, and the file that holds them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tuner.config.job import Job

PRELOAD = "tuner.tune.preload"  # what the workers' fork server imports


def run(job: "Job", started: float | None = None) -> str:
    """Tune, and return a summary in one line. The budget counts from `started`."""
    from tuner.tune.runner import run_tuning

    return run_tuning(job, started)


def plan(job: "Job") -> str:
    """Print what `run` would work on, and return the file that it would write."""
    from tuner.output import show
    from tuner.targets import get_target
    from tuner.tune.report import heading

    target = get_target(job)
    show(*heading(target), f"Table: {target.path()}", *target.notes())
    return str(target.path())
