"""Liger's fused experts, for training."""

from functools import cache, partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from moe.runtime.compile import autotuned_kernels, every_configuration
from tuner.bench.contenders.base import Contender, Entries, Problem
from tuner.peers.backends.common import NotApplicableError


@cache
def _function() -> Any:
    """Its autotuner keeps every configuration, but times each for 10 ms and not for 100."""
    from liger_kernel.ops import fused_moe
    from triton.testing import do_bench

    for kernel in autotuned_kernels(fused_moe):
        kernel.do_bench = partial(do_bench, warmup=1, rep=10)
    return fused_moe.LigerFusedMoEFunction


def _entries(problem: Problem) -> Entries:
    if find_spec("liger_kernel") is None:
        raise NotApplicableError("Liger is not installed")
    if problem.job.activation != "swiglu":
        raise NotApplicableError("it has only swiglu")
    if problem.case.position >= (count := problem.job.bench.liger_shapes):
        raise NotApplicableError(f"bench.liger_shapes={count} leaves these shapes out")
    function = _function()

    def run(index: int) -> Tensor:
        x, routing, _, gate_up, down = problem.trainable[index]
        return function.apply(x, gate_up, down, *routing)

    return {"autotuned": run}


def _dry_run(problem: Problem) -> None:
    (run,) = _entries(problem).values()

    with (
        every_configuration(),
        patch.object(torch.Tensor, "item", lambda _: 1),  # It reads back how many tiles there are.
    ):
        problem.step(run, 0)


LIGER = Contender(_entries, _dry_run)
