"""`mode=check`: what a server's user will get from our back ends, found out before deploying."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tuner.config.job import Job


def run(job: "Job", started: float | None = None) -> str:
    """Print the findings, and return the verdict. The time limit counts from `started`."""
    from tuner.check.runner import run_check

    return run_check(job, started)
