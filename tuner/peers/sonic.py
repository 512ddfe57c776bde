"""SonicMoE's top-k layer without its router. Its entry for general routings would be slower."""

from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

from moe.inputs import Routing
from tuner.config.job import Job
from tuner.peers.base import Entries, converted, interleave, require, require_layer, require_package
from tuner.workload.batches import Batch, Call


def check(job: Job) -> None:
    require_layer(job, ["bf16"], ["swiglu"])
    require(job.shape.num_experts == job.shape.total_experts, "it has no expert parallelism")
    require(job.gpu.capability // 10 in (9, 10), "it needs a Hopper or Blackwell GPU")
    require_package("sonicmoe", "SonicMoE")


def entries(job: Job, batch: Batch) -> Entries:
    pairs, calls = weights(job, batch), batch.calls
    return {"autotuned": lambda index: experts(calls[index].x, calls[index].routing, *pairs[index])}


def weights(job: Job, batch: Batch) -> list[tuple[Tensor, Tensor]]:
    """Each call's gate_up as [2I, H, E], with rows that alternate, and its down as [H, I, E]."""
    check(job)
    # The autotuner of its sum ignores the token count, and would keep another count's tile.
    import_module(
        "sonicmoe.functional.reduction_over_k_gather"
    ).token_gather_sum_kernel.cache.clear()
    return converted(batch, _convert)


def experts(x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Tensor:
    layer, (ids, topk_weights) = _load(), routing
    (tokens, top_k), count, swiglu = ids.shape, down.shape[2], layer.ActivationType.SWIGLU
    rows, inference = tokens * top_k, not x.requires_grad
    counts, offsets, *maps = (ids.new_empty(size) for size in (count, count + 1, rows, rows, rows))
    layer.TC_topk_router_metadata_triton(ids, count, counts, offsets, *maps)
    plan = top_k, *maps, None, False, swiglu
    hidden = layer._UpProjection.apply(x, gate_up, None, offsets, rows, *plan, inference, False)
    return layer._DownProjection.apply(*hidden, down, None, topk_weights, offsets, tokens, *plan)


def restore(x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor) -> list[Tensor]:
    """The four gradients, with those of the weights in our layout."""
    halves = gate_up.permute(2, 0, 1).unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
    return [x, topk_weights, halves, down.permute(2, 0, 1)]


@cache
def _load() -> Any:
    layer: Any = import_module("sonicmoe.functional")
    # The operator's schema refuses the None that inference passes for the saved projection.
    layer._up_projection_forward = layer._up_projection_forward._init_fn
    return layer


def _convert(call: Call) -> tuple[Tensor, Tensor]:
    gate_up, down = interleave(call.experts.gate_up.values), call.experts.down.values
    return gate_up.permute(1, 2, 0), down.permute(1, 2, 0)
