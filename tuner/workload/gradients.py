"""Running and checking the backward pass on a workload's batch."""

from functools import lru_cache

import torch
from torch import Tensor

from moe import reference
from moe.inputs import Routing, differentiable
from moe.kernels import passes
from moe.tiles.gpu import Gpu
from moe.tiles.kinds import UNSORTED
from moe.tiles.ranking import default_tiles
from moe.tiles.tile import Tiles
from tuner.timing import Run
from tuner.workload.batches import Batch

_CHECKED_TOKENS = 4  # The reference keeps an fp32 copy of every expert that they reach.


def bind_backward(batch: Batch, tiles: Tiles, gpu: Gpu) -> Run:
    """A function of i that gives the gradients of `batch.calls[i]`."""
    # On the meta device the forward pass must be launched each time, to be listed each time.
    save = _saved.__wrapped__ if batch.calls[0].x.is_meta else _saved
    saved, grad_out = save(batch, gpu), output_gradient(batch)

    def run(index: int) -> dict[str, Tensor]:
        x, routing, experts = batch.calls[index][:3]
        wanted = differentiable(x, routing, experts)
        return passes.gradients(grad_out, x, saved[index], routing, experts, tiles, gpu, wanted)

    return run


def backward_error(batch: Batch, run: Run) -> float:
    """The worst relative error over some tokens' gradients and one expert's."""
    index, rows, expert, expected = _expected(batch)
    found = run(index)
    some = found["x"][rows], found["gate_up"][expert], found["down"][expert]
    pairs = zip(some, expected, strict=True)
    return max(reference.relative_error(*pair) for pair in pairs)


@lru_cache(maxsize=1)
def output_gradient(batch: Batch) -> Tensor:
    """The gradient that `backward_error` takes a pass to have been given."""
    return batch.calls[0].x.flip(1)


@lru_cache(maxsize=1)
def _saved(batch: Batch, gpu: Gpu) -> list[Tensor]:
    tiles, saved = default_tiles(batch.shape, batch.tokens, gpu, "forward", UNSORTED), []
    for x, routing, experts, *_ in batch.calls:
        saved.append(passes.empty_saved(x, routing, experts))
        passes.forward(x, routing, experts, tiles, gpu, saved[-1])
    return saved


@lru_cache(maxsize=1)
def _expected(batch: Batch) -> tuple[int, Tensor, int, tuple[Tensor, ...]]:
    index, rows = batch.checked
    rows = rows[:: max(len(rows) // _CHECKED_TOKENS, 1)]
    (x, (ids, topk_weights), experts), grad_out = batch.calls[index][:3], output_gradient(batch)
    some = x[rows].float().requires_grad_()
    out = reference.forward(some, Routing(ids[rows], topk_weights[rows]), experts)
    grad_x = torch.zeros_like(some)
    if out.requires_grad:  # Otherwise all these tokens went to other ranks.
        (grad_x,) = torch.autograd.grad(out, some, grad_out[rows].float())
    expert = int(ids[ids >= 0].min()) % batch.shape.num_experts
    alone = experts._replace(
        gate_up=experts.gate_up.by_expert()[expert], down=experts.down.by_expert()[expert]
    )
    routing = Routing(ids - expert, topk_weights)
    weights = reference.backward(grad_out, x, routing, alone, ("gate_up", "down"))
    return index, rows, expert, (grad_x, weights["gate_up"][0], weights["down"][0])
