"""FlashInfer's CuTe DSL kernels for Hopper, which vLLM runs for 16-bit weights."""

from functools import partial
from typing import Any

from torch import Tensor

from tuner import timing
from tuner.config.job import Job
from tuner.peers.backends import flashinfer_cache
from tuner.peers.backends.flashinfer_cache import module
from tuner.peers.base import Entries, converted, require, require_layer, require_package
from tuner.workload.batches import Batch, Call

Tactic = tuple[int, Any, Any]  # the rows of a tile, then the settings of each GEMM

_GPT_OSS = {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 7.0}
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "swiglu": ("Swiglu", {}),
    "swiglu_clamped": ("Swiglu", _GPT_OSS),
    "geglu_tanh": ("GegluTanh", {}),
    "relu2": ("Relu2", {}),
}
_TUNING_CALLS, _TUNING_ROUNDS = 4, 2


def check(job: Job) -> None:
    require_layer(job, ["bf16", "fp16"], _ACTIVATIONS)
    shape = job.shape
    ragged = shape.hidden_size % 8 or shape.intermediate_size % (32 if shape.gated else 8)
    require(not ragged, "it takes H in multiples of 8, and a gated I in multiples of 32")
    require(job.gpu.capability == 90, "these kernels need a Hopper GPU")
    require_package("flashinfer", "FlashInfer")
    require_package("cutlass", "the CuTe DSL")


def entries(job: Job, batch: Batch, fused: bool = False) -> Entries:
    """The best of its tuner's tactics for each height of tile.

    vLLM asks for the repeatable mode. With `fused`, FlashInfer's own default, the second GEMM adds
    into the output in 16 bits and in no fixed order.
    """
    check(job)
    api, shape, (family, constants) = (
        module("sm90_fused_moe"),
        batch.shape,
        _ACTIVATIONS[job.activation],
    )
    options = {
        "num_experts": shape.total_experts,
        "top_k": shape.top_k,
        "num_local_experts": shape.num_experts,
        "use_fused_finalize": fused,
        "activation_type": int(api.ActivationType[family]),
        **constants,
    }
    calls = batch.calls
    gate_up = converted(batch, _convert) if shape.gated else [c.gate_up for c in calls]
    inputs = [(c.x, *c.routing, first, c.down) for c, first in zip(calls, gate_up, strict=True)]

    def run(tactic: Tactic, index: int) -> Tensor:
        return api.cute_dsl_fused_moe_bf16(*inputs[index], tactic=tactic, **options)

    tuner = module("sm90_tuner")
    offered = tuner.CuteDslFusedMoESm90Runner(None, **options).get_valid_tactics(inputs[0], None)
    tactics = [tuner.DEFAULT_SM90_MOE_TACTIC, *(tactic for tactic in offered if tactic != -1)]
    trials = {tactic: partial(run, tactic) for tactic in one_gemm_at_a_time(tactics)}
    with flashinfer_cache.compiling_together():
        for trial in trials.values():
            trial(0)
    times = timing.time_runs(trials, min(len(calls), _TUNING_CALLS), _TUNING_ROUNDS)
    winners = best_pairings({tactic: found.us for tactic, found in times.items()})
    return {str(tactic): partial(run, tactic) for tactic in winners}


def one_gemm_at_a_time(tactics: list[Tactic]) -> list[Tactic]:
    """The tactics that differ in at most one GEMM from the first with their tile height.

    Its own tuner times every pairing, ten times as many. As the GEMMs' times add, these suffice.
    """
    anchors = {tactic[0]: tactic for tactic in reversed(tactics)}
    return [t for t in tactics if t[1] == anchors[t[0]][1] or t[2] == anchors[t[0]][2]]


def best_pairings(us: dict[Tactic, float]) -> list[Tactic]:
    """For each tile height, the best first GEMM with the best second, from those tactics' times."""
    predicted = {}
    for height, first, second in {tactic[0]: tactic for tactic in reversed(us)}.values():
        ups = min((t for t in us if t[0] == height and t[2] == second), key=us.__getitem__)
        downs = min((t for t in us if t[0] == height and t[1] == first), key=us.__getitem__)
        predicted[height, ups[1], downs[2]] = us[ups] + us[downs] - us[height, first, second]
    return sorted(predicted, key=predicted.__getitem__)


def _convert(call: Call) -> Tensor:
    return module(flashinfer_cache.FIRST_GEMM).interleave_up_gate_sm90(call.gate_up)
