"""Liger's fused experts, for training."""

from functools import cache, partial
from typing import Any

from torch import Tensor

from moe.runtime.compile import autotuned_kernels
from tuner.config.job import Job
from tuner.peers.base import Entries, require_layer, require_package
from tuner.workload.batches import Batch


def check(job: Job) -> None:
    require_package("liger_kernel", "Liger")
    require_layer(job, ["bf16", "fp16", "fp32"], ["swiglu"])


def entries(job: Job, batch: Batch) -> Entries:
    check(job)
    function = _function()

    def run(index: int) -> Tensor:
        x, routing, _, gate_up, down = batch.calls[index]
        return function.apply(x, gate_up, down, *routing)

    return {"autotuned": run}


@cache
def _function() -> Any:
    """Its autotuner keeps every configuration, but times each for 10 ms and not for 100."""
    from liger_kernel.ops import fused_moe
    from triton.testing import do_bench

    for kernel in autotuned_kernels(fused_moe):
        kernel.do_bench = partial(do_bench, warmup=1, rep=10)
    return fused_moe.LigerFusedMoEFunction
