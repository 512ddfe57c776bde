"""`mode=serve`: a whole model generating text, in transformers or vLLM, on each set of kernels."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tuner.config.job import Job


def run(job: "Job") -> str:
    """Print and save the results, and return their summary in one line."""
    import torch

    from moe.hf.source import require

    require("transformers", "mode=serve")
    if job.serve.engine == "vllm":
        from tuner.serve.vllm.runner import run_servers

        return run_servers(job)
    from tuner.serve.transformers.runner import run_serving

    with torch.cuda.device(job.device or -1):
        return run_serving(job)
