"""Whose kernel is timed and whose file is written."""

from tuner.config.job import Job
from tuner.errors import TunerError
from tuner.targets.base import Target
from tuner.targets.moe import MoeTarget
from tuner.targets.server.sglang import SglangTarget
from tuner.targets.server.vllm import VllmTarget

TARGETS: dict[str, type[Target]] = {"moe": MoeTarget, "vllm": VllmTarget, "sglang": SglangTarget}


def get_target(job: Job) -> Target:
    if job.target not in TARGETS:
        raise TunerError(f"target={job.target}: use one of {', '.join(TARGETS)}")
    return TARGETS[job.target](job)
