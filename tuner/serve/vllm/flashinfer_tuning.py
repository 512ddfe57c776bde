"""A worker extension for vLLM's default on Hopper, which lets FlashInfer tune itself as it starts.

By itself FlashInfer compiles its candidates one at a time, for minutes. Here they compile side by
side and stay on disk. The candidates and the way that it picks one are unchanged.
"""

from contextlib import suppress
from functools import wraps
from typing import Any

from tuner.peers.backends import flashinfer_cache
from tuner.peers.backends.flashinfer import one_gemm_at_a_time
from tuner.serve.quiet import wait_for_quiet
from tuner.serve.vllm.random_weights import Extension

__all__ = ["Extension"]


def compile_candidates_together(tuner: Any) -> None:
    """`tuner` is FlashInfer's `sm90_tuner` module."""
    candidates = tuner.CuteDslFusedMoESm90Runner.get_valid_tactics

    @wraps(candidates)
    def compiled_candidates(runner: Any, inputs: Any, *args: Any, **keywords: Any) -> Any:
        offered = candidates(runner, inputs, *args, **keywords)
        tactics = [tuner.DEFAULT_SM90_MOE_TACTIC, *(it for it in offered if it != -1)]
        with flashinfer_cache.compiling_together():
            for tactic in one_gemm_at_a_time(tactics):
                with suppress(Exception):  # FlashInfer's tuner meets it again, and skips it.
                    runner.forward(inputs, tactic=tactic)
        wait_for_quiet()
        return offered

    tuner.CuteDslFusedMoESm90Runner.get_valid_tactics = compiled_candidates


with suppress(ImportError, AttributeError):  # Another release only starts more slowly.
    compile_candidates_together(flashinfer_cache.module("sm90_tuner"))
