"""What a contender is, and the problem that it is given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from moe.kernels import passes
from tuner.bench.grids import Case
from tuner.config.job import Job
from tuner.timing import Run
from tuner.workload.batches import Batch, Call
from tuner.workload.gradients import output_gradient

Entries = dict[str, Run]  # a contender's ways of doing the work, by label; its best one counts


class NotApplicableError(Exception):
    """A contender is not installed, or has no path for the work."""


@dataclass(frozen=True, eq=False)
class Problem:
    """One shape at one token count. On meta tensors it serves to compile the kernels."""

    case: Case
    batch: Batch

    @property
    def job(self) -> Job:
        return self.case.job

    @property
    def grad_out(self) -> Tensor:
        return output_gradient(self.batch)

    @cached_property
    def trainable(self) -> list[Call]:
        """The calls, on leaves of autograd that share their memory."""

        def leaf(tensor: Tensor) -> Tensor:
            return tensor.detach().requires_grad_()

        def on_leaves(call: Call) -> Call:
            x, routing, experts, gate_up, down = call
            assert isinstance(gate_up, Tensor) and isinstance(down, Tensor)  # Only these train.
            routing = routing._replace(topk_weights=leaf(routing.topk_weights))
            return Call(leaf(x), routing, experts, leaf(gate_up), leaf(down))

        return [on_leaves(call) for call in self.batch.calls]

    def gradients(self, index: int, out: Tensor) -> passes.Gradients:
        x, routing, _, *weights = self.trainable[index]
        leaves = x, routing.topk_weights, *weights
        return passes.Gradients(*torch.autograd.grad(out, leaves, self.grad_out))  # type: ignore[arg-type]


class Contender(NamedTuple):
    entries: Callable[[Problem], Entries]
    # Makes the entries' Triton launches on a meta problem, so that they can compile side by side.
    dry_run: Callable[[Problem], object] | None = None
