"""Whose kernel is timed and whose file is written. Each target is one module with a `TARGET`."""

import importlib
from typing import TYPE_CHECKING

from tuner.errors import TunerError

if TYPE_CHECKING:  # The schema imports this package, before torch is wanted.
    from tuner.job import Job
    from tuner.targets.base import Target

TARGETS = ("moe", "vllm", "sglang")


def get_target(job: "Job") -> "Target":
    if job.target not in TARGETS:
        raise TunerError(f"target={job.target}: use one of {', '.join(TARGETS)}")
    return importlib.import_module(f"tuner.targets.{job.target}").TARGET(job)
