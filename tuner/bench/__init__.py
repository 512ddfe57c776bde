"""`mode=bench`: our kernels against every installed peer, on the same work, in one run."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tuner.config.job import Job


def run(job: "Job") -> str:
    """Print and save the results, and return their summary in one line."""
    from tuner.bench.runner import run_benchmarks

    return run_benchmarks(job)
