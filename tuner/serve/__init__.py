"""`mode=serve`: a whole transformers model generating text, on each experts implementation."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tuner.job import Job


def run(job: "Job") -> str:
    """Print and save the results, and return their summary in one line."""
    from moe.hf.source import require

    require("transformers", "mode=serve")
    from tuner.serve.race import race

    return race(job)
