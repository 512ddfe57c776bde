"""The five comparisons: who takes part, how an output is checked, and what is read."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from moe.formats.registry import FORMATS
from moe.inputs import Gradients
from moe.reference import relative_error
from tuner.bench import meters
from tuner.bench.contenders import grouped_mm, layer, liger, vllm
from tuner.bench.contenders.base import Contender, Problem
from tuner.bench.contenders.ours import MOE, MOE_TRAINING, UNTUNED
from tuner.bench.grids import Case
from tuner.timing import Run
from tuner.workload.gradients import backward_error

_GRADIENT_SLACK = 2  # Gradients pass through twice the roundings.


def _output_error(problem: Problem, run: Run) -> float:
    return problem.batch.error(run)


def _training_error(problem: Problem, run: Run) -> float:
    """The worst over the output and all four gradients."""
    index = problem.batch.checked[0]
    out, topk_weights = run(index), problem.batch.calls[index].routing.topk_weights
    found: Gradients = problem.gradients(index, out)
    assert found.topk_weights is not None
    # The output is linear in the top-k weights, so it gives each token's sum of their gradient.
    by_token = (out.detach().float() * problem.grad_out).sum(1)
    errors = [
        problem.batch.error(lambda _: out),
        backward_error(problem.batch, lambda _: found),
        relative_error((found.topk_weights * topk_weights).sum(1), by_token),
    ]
    return max(errors)


class Measure(NamedTuple):
    # Those that compile in this process come first, while the pool compiles for the others.
    contenders: Mapping[str, Contender]
    meters: Mapping[str, meters.Meter]  # by unit; the first one picks a contender's best entry
    error: Callable[[Problem, Run], float] = _output_error
    tokens: Callable[[Case], list[int]] = lambda case: list(case.tokens)
    slack: float = 1  # times the workload's tolerance
    trains: bool = False
    needs_quiet_host: bool = False


def _up_to(most: int, case: Case) -> list[int]:
    return [tokens for tokens in case.tokens if tokens <= most] or list(case.tokens[:1])


def _has_all_experts(case: Case) -> bool:
    return case.job.shape.num_experts == case.job.shape.total_experts


def _layer_tokens(case: Case) -> list[int]:
    """One process cannot hold a share of the experts, and vLLM's function weighs only outputs."""
    whole = _has_all_experts(case) and not case.job.layer.get("weight_on_input")
    return _up_to(8, case) if whole else []


def _training_tokens(case: Case) -> list[int]:
    """The peers' backward passes take no absent experts."""
    trains = _has_all_experts(case) and FORMATS[case.job.format].quantize is None
    return list(case.tokens) if trains else []


MEASURES = {
    "time": Measure(
        {
            "deep_gemm": vllm.DEEP_GEMM,
            "grouped_mm": grouped_mm.EAGER,
            "grouped_mm_compiled": grouped_mm.COMPILED,
            "vllm": vllm.OWN,
            "vllm_tuned": vllm.TUNED,
            "moe_untuned": UNTUNED,
            "moe": MOE,
        },
        {"us": meters.graph_time},
    ),
    "layer": Measure(
        {"vllm": layer.VLLM_OWN, "vllm_tuned": layer.VLLM_TUNED, "moe": layer.MOE_LAYER},
        {"us": meters.graph_time},
        layer.error,
        _layer_tokens,
    ),
    "memory": Measure({"vllm": vllm.OWN, "moe": MOE}, {"bytes": meters.peak_memory}),
    "host": Measure(
        {"vllm": vllm.OWN, "moe": MOE},
        {"us": meters.host_time},
        tokens=partial(_up_to, 1024),
        needs_quiet_host=True,
    ),
    "training": Measure(
        {
            "grouped_mm": grouped_mm.TRAINING,
            "grouped_mm_gather": grouped_mm.TRAINING_GATHER,
            "moe": MOE_TRAINING,
            "liger": liger.LIGER,
        },
        {"us": meters.step_time, "bytes": meters.kept_memory},
        _training_error,
        _training_tokens,
        slack=_GRADIENT_SLACK,
        trains=True,
        needs_quiet_host=True,
    ),
}
