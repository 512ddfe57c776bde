"""`mode=serve`: a whole model generating text, on each set of expert kernels.

With `serve.engine=vllm` or `sglang`, `comparison` starts real servers and `turns` times them. What
differs between the two servers is in their folders. `transformers` runs the model in this process.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tuner.errors import TunerError

if TYPE_CHECKING:
    from tuner.config.job import Job


def run(job: "Job") -> str:
    """Print and save the results, and return their summary in one line."""
    import torch

    if job.serve.engine != "transformers":
        (outcome,) = run_together([job])
        if isinstance(outcome, TunerError):
            raise outcome
        return outcome
    _require("transformers", "accelerate")
    from tuner.serve.transformers.runner import run_serving

    with torch.cuda.device(job.device or -1):
        return run_serving(job)


def run_together(jobs: Sequence["Job"]) -> list[str | TunerError]:
    """Run several jobs, whose servers start side by side. Returns each one's summary or error."""
    if any(job.serve.engine == "transformers" for job in jobs):
        raise TunerError(
            "serve.engine=transformers runs one job at a time: use python -m tuner --multirun"
        )
    _require("transformers")
    from tuner.serve.comparison import run_servers

    return run_servers(jobs)


def _require(*packages: str) -> None:
    from moe.hf.source import require

    try:
        for package in packages:
            require(package, "mode=serve")
    except ImportError as error:
        raise TunerError(str(error)) from error
