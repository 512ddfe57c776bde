"""What a contender is, and the problem that it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from tuner.bench.grids import Case
from tuner.config.job import Job
from tuner.peers.base import Entries
from tuner.timing import Run
from tuner.workload.batches import Batch, Call
from tuner.workload.gradients import output_gradient


def leaf(tensor: Tensor) -> Tensor:
    """A leaf of autograd that shares the tensor's memory."""
    return tensor.detach().requires_grad_()


@dataclass(frozen=True)
class Step:
    """A forward pass whose leaves are not those of `BenchProblem.trainable`."""

    forward: Run
    # This gives the last call's x, its top-k weights, and then the tensors that train.
    leaves: Callable[[int], Sequence[Tensor]]
    # This puts their gradients into the problem's own layout. Only the check calls it.
    restore: Callable[..., Sequence[Tensor]] = lambda *gradients: gradients

    def __call__(self, index: int) -> Tensor:
        return self.forward(index)


@dataclass(frozen=True, eq=False)
class BenchProblem:
    """One shape at one token count. On meta tensors it serves to compile the kernels."""

    case: Case
    batch: Batch

    @property
    def job(self) -> Job:
        return self.case.job

    @cached_property
    def grad_out(self) -> Tensor:
        return output_gradient(self.batch)

    @cached_property
    def frozen(self) -> list[Call]:
        """The calls, with the tokens and the top-k weights as leaves."""

        def on_leaves(call: Call) -> Call:
            routing = call.routing._replace(topk_weights=leaf(call.routing.topk_weights))
            return call._replace(x=leaf(call.x), routing=routing)

        return [on_leaves(call) for call in self.batch.calls]

    @cached_property
    def trainable(self) -> list[Call]:
        """The calls, with the weights as leaves too."""

        def on_leaves(call: Call) -> Call:
            assert isinstance(call.gate_up, Tensor) and isinstance(call.down, Tensor)
            return call._replace(gate_up=leaf(call.gate_up), down=leaf(call.down))

        return [on_leaves(call) for call in self.frozen]

    def step(self, run: Run, index: int) -> tuple[Tensor, Sequence[Tensor]]:
        """Forward and backward: the output, and the gradients of the leaves."""
        out = run(index)
        leaves = run.leaves(index) if isinstance(run, Step) else leaves_of(self.trainable[index])
        # `moe_new_count` has more rows than `grad_out`, and any gradient serves for timing.
        grad_out = self.grad_out if len(out) == self.batch.tokens else out.detach()
        return out, torch.autograd.grad(out, leaves, grad_out)


def leaves_of(call: Call) -> list[Tensor]:
    tensors = call.x, call.routing.topk_weights, call.gate_up, call.down
    return [tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.requires_grad]


class Contender(NamedTuple):
    entries: Callable[[BenchProblem], Entries]  # its ways of doing the work; the best one counts
    # Makes the entries' Triton launches on a meta problem, so that they can compile side by side.
    dry_run: Callable[[BenchProblem], object] | None = None
    # If this is set, the contender first runs in another process, where it compiles or crashes.
    # The function loads nothing, and raises NotApplicableError where the contender cannot run.
    check: Callable[[Job], object] | None = None
