"""The experts from PyTorch's own operators: a sort and two `torch._grouped_mm`."""

from typing import Any

import torch
from torch import Tensor

from moe.activations import Activation
from moe.reference import activate
from tuner.config.job import Job
from tuner.peers.base import Entries, NotApplicableError
from tuner.workload.batches import Batch


class _Gather(torch.autograd.Function):
    """Autograd undoes an index with atomic adds. A permutation needs only another gather."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows[order]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[ctx.saved_tensors[0]], None, None


def _experts(
    x: Tensor,
    ids: Tensor,
    topk_weights: Tensor,
    weights: tuple[Tensor, Tensor],
    activation: Activation,
    split: bool,
    gathers: bool,
) -> Tensor:
    (gate_up, down), (tokens, top_k) = weights, ids.shape
    sorted_ids, order = ids.flatten().sort()
    numbers = torch.arange(len(down), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(sorted_ids, numbers, right=True, out_int32=True)
    inverse = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=ids.device))
    if gathers:
        rows = _Gather.apply(x[:, None].expand(-1, top_k, -1).flatten(0, 1), order, inverse)
    else:
        rows = x[order // top_k]
    projected = torch._grouped_mm(rows, gate_up.mT, ends)
    rows = torch._grouped_mm(activate(projected, activation.name, activation.gated), down.mT, ends)
    rows = _Gather.apply(rows, inverse, order) if gathers else rows[inverse]
    rows = rows.view(tokens, top_k, -1)
    if split:  # Other ranks' rows come last, and were never written.
        rows = torch.where(ids[:, :, None] < len(down), rows, 0)
    return (rows * topk_weights.to(x.dtype)[:, :, None]).sum(1)


def check(job: Job) -> None:
    shape = job.shape
    if shape.format != "bf16" or shape.hidden_size % 8 or shape.intermediate_size % 8:
        raise NotApplicableError("it takes bf16, with H and I in multiples of 8")
    if job.device != "cpu" and job.gpu.capability // 10 not in (9, 10):
        raise NotApplicableError(f"it has no kernel of its own on {job.gpu.arch}")


def entries(job: Job, batch: Batch, compiled: bool = False, gathers: bool = False) -> Entries:
    """With `gathers`, the backward pass gathers where autograd would add atomically."""
    check(job)
    shape, calls = batch.shape, batch.calls
    function: Any = _experts
    if compiled:
        function = torch.compile(_experts, fullgraph=True, dynamic=False)
    split = shape.num_experts < shape.total_experts

    def run(index: int) -> Tensor:
        x, routing, experts, gate_up, down = calls[index]
        return function(x, *routing, (gate_up, down), experts.activation, split, gathers)

    return {"torch.compile" if compiled else "eager": run}
