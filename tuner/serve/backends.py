"""Which back ends a job compares."""

from moe.integrations.serving import NAMES, PLAIN
from moe.integrations.serving.backends import served_format, source_of
from tuner.config.job import Job
from tuner.errors import TunerError

DEFAULT, TRITON = "default", "triton"
VLLM_ROUTER = "moe_vllm_router"  # our experts behind vLLM's router, to show what ours gains


def flag_value(backend: str) -> str | None:
    """What the server is told. For the default it is told nothing."""
    return {DEFAULT: None, VLLM_ROUTER: PLAIN}.get(backend, backend)


def is_ours(backend: str) -> bool:
    return flag_value(backend) in NAMES


def backends_of(job: Job, tuned_triton: bool) -> list[str]:
    """The servers' own come first. `tuned_triton` says that the user has a tuned file for it."""
    stored = source_of(job.format)[1]
    ours = [name for name in NAMES if name == PLAIN or served_format(name, stored) != stored]
    asked = job.serve.backend_names or [DEFAULT, *[TRITON] * tuned_triton, *ours]
    ours = [VLLM_ROUTER] * (job.serve.engine == "vllm") + ours
    for name in asked:
        if name.startswith(PLAIN) and name not in ours:
            raise TunerError(
                f"serve.backends names {name}, which is not one of our back ends for "
                f"dtype={job.format} in {job.serve.engine}: use {', '.join(ours)}"
            )
    theirs = sorted((name for name in asked if name not in ours), key=DEFAULT.__ne__)
    return theirs + [name for name in ours if name in asked]
