"""SonicMoE's top-k layer without its router. Its entry for general routings would be slower."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

from torch import Tensor

from moe.inputs import Routing
from tuner import timing
from tuner.bench.contenders.base import Contender, Entries, Problem, Step, leaf
from tuner.config.job import Job
from tuner.peers.backends import common
from tuner.workload.batches import Call


def _check(job: Job) -> None:
    common.require_layer(job, ["bf16"], ["swiglu"])
    whole = job.shape.num_experts == job.shape.total_experts
    common.require(whole, "it has no expert parallelism")
    common.require(job.gpu.capability // 10 in (9, 10), "it needs a Hopper or Blackwell GPU")
    common.require_package("sonicmoe", "SonicMoE")


@cache
def _load() -> tuple[Any, Any]:
    """Its layer's module and its summing kernel, with their tuners cut short.

    QuACK still tries all its tiles, but for 4 calls each and not for half a second. Picks are not
    saved: they may have been made beside other processes.
    """
    tuner: Any = import_module("quack.autotuner")
    layer: Any = import_module("sonicmoe.functional")
    total = import_module("sonicmoe.functional.reduction_over_k_gather").token_gather_sum_kernel
    clock = timing.GraphClock()

    def quantiles(call: Callable[[], object], **_: object) -> list[float]:
        return [timing.race({0: lambda _: call()}, 2, 2, clock)[0].us / 1e3] * 3

    def time_tile(function: Any, args: Any, options: Any, extra_kwargs: Any, **_: object) -> Any:
        return quantiles(partial(function, *args[0], **options[0], **extra_kwargs))

    tuner._bench_cuda_graph_l2_rotate, tuner._gpu_warmup = time_tile, lambda: None
    tuner._pick_l2_rotate_count = lambda *_: 1
    tuner._clone_l2_rotate_inputs = lambda args, options, _: ([args], [options])
    tuner.Autotuner.check_disk_cache = lambda self, key, tiles, tune: tune()
    total.do_bench = quantiles
    total.configs = [
        tile
        for tile in total.configs
        if tile.kwargs["BLOCK_H"] in (256, 1024, 2048) and tile.kwargs["BLOCK_K"] in (1, 4)
    ]
    # The operator's schema refuses the None that inference passes for the saved projection.
    layer._up_projection_forward = layer._up_projection_forward._init_fn
    return layer, total


def _experts(x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Tensor:
    (layer, _), (ids, topk_weights) = _load(), routing
    (tokens, top_k), count, swiglu = ids.shape, down.shape[2], layer.ActivationType.SWIGLU
    rows, inference = tokens * top_k, not x.requires_grad
    counts, offsets, *maps = (ids.new_empty(size) for size in (count, count + 1, rows, rows, rows))
    layer.TC_topk_router_metadata_triton(ids, count, counts, offsets, *maps)
    plan = top_k, *maps, None, False, swiglu
    hidden = layer._UpProjection.apply(x, gate_up, None, offsets, rows, *plan, inference, False)
    return layer._DownProjection.apply(*hidden, down, None, topk_weights, offsets, tokens, *plan)


def _convert(call: Call) -> tuple[Tensor, Tensor]:
    """[2I, H, E] with gate and up rows in turns, and [H, I, E]."""
    gate_up, down = common.interleave(call.experts.gate_up.values), call.experts.down.values
    return gate_up.permute(1, 2, 0), down.permute(1, 2, 0)


def _restore(x: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor) -> list[Tensor]:
    halves = gate_up.permute(2, 0, 1).unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
    return [x, topk_weights, halves, down.permute(2, 0, 1)]


def _weights(problem: Problem) -> list[tuple[Tensor, Tensor]]:
    _check(problem.job)
    _load()[1].cache.clear()  # The summing kernel's key leaves out the token count.
    return common.converted(problem.batch, _convert)


def _inference(problem: Problem) -> Entries:
    weights, calls = _weights(problem), problem.batch.calls
    return {"autotuned": lambda index: _experts(*calls[index][:2], *weights[index])}


def _training(problem: Problem) -> Entries:
    weights, calls = [[*map(leaf, pair)] for pair in _weights(problem)], problem.frozen
    step = Step(
        lambda index: _experts(calls[index].x, calls[index].routing, *weights[index]),
        lambda index: [calls[index].x, calls[index].routing.topk_weights, *weights[index]],
        _restore,
    )
    return {"autotuned": step}


SONIC = Contender(_inference, check=_check)
SONIC_TRAINING = Contender(_training, check=_check)
