"""Liger's fused experts, for training."""

from functools import cache, partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from triton.runtime import Autotuner

from tuner.bench.contenders import Cell, Contender, Entries, NotApplicableError


@cache
def _function() -> Any:
    """Its autotuner keeps every configuration, but times each for 10 ms and not for 100."""
    from liger_kernel.ops import fused_moe
    from triton.testing import do_bench

    for kernel in vars(fused_moe).values():
        if isinstance(kernel, Autotuner):
            kernel.do_bench = partial(do_bench, warmup=1, rep=10)
    return fused_moe.LigerFusedMoEFunction


def _entries(cell: Cell) -> Entries:
    if find_spec("liger_kernel") is None:
        raise NotApplicableError("Liger is not installed")
    if cell.job.activation != "swiglu":
        raise NotApplicableError("it has only swiglu")
    if cell.case.position >= (count := cell.job.bench.liger_shapes):
        raise NotApplicableError(f"bench.liger_shapes={count} leaves these shapes out")
    function = _function()

    def run(index: int) -> Tensor:
        x, routing, _, gate_up, down = cell.trainable[index]
        return function.apply(x, gate_up, down, *routing)

    return {"autotuned": run}


def _rehearse(cell: Cell) -> None:
    (run,) = _entries(cell).values()

    def compile_all(kernel: Any, *args: Any, warmup: bool, **options: Any) -> Any:
        return kernel.warmup(*args, **options)

    with (
        patch.object(Autotuner, "run", compile_all),
        patch.object(torch.Tensor, "item", lambda _: 1),  # It reads back how many tiles there are.
    ):
        cell.gradients(0, run(0))


LIGER = Contender(_entries, _rehearse)
