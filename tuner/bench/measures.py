"""The comparisons: their contenders, how an output is checked, and which meters are read."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from moe.formats.registry import FORMATS
from tuner.bench import checks, meters
from tuner.bench.contenders import layer, lora, ours, peers, vllm
from tuner.bench.contenders.base import BenchProblem, Contender
from tuner.bench.contenders.peers import contender
from tuner.bench.grids import Case
from tuner.bench.results import OURS
from tuner.config.job import Job
from tuner.timing import Run

_GRADIENT_SLACK = 2  # Gradients pass through twice the roundings.
_FORWARD_PEERS = (
    "deep_gemm", "cutlass", "flashinfer", "flashinfer_fused", "humming", "marlin", "triton_kernels",
    "sonic",
)  # fmt: skip


class Measure(NamedTuple):
    # Contenders that compile in this process come first, while the pool compiles for the others.
    contenders: Mapping[str, Contender]
    meters: Mapping[str, meters.Meter]  # by unit; the first one picks a contender's best entry
    error: Callable[[BenchProblem, Run], float] = checks.output_error
    tokens: Callable[[Case], list[int]] = lambda case: list(case.tokens)
    slack: float = 1  # times the workload's tolerance
    trains: bool = False
    needs_quiet_host: bool = False

    def entrants(self, job: Job) -> dict[str, Contender]:
        """Ours, and the peers that the job asks for."""
        wanted = *OURS, *job.bench.peer_names
        return {name: found for name, found in self.contenders.items() if name in wanted}


def _up_to(most: int, case: Case) -> list[int]:
    return [tokens for tokens in case.tokens if tokens <= most] or list(case.tokens[:1])


def _has_all_experts(case: Case) -> bool:
    return case.job.shape.num_experts == case.job.shape.total_experts


def _layer_tokens(case: Case) -> list[int]:
    """A `MoELayer` needs several processes for EP, and vLLM's function weighs only outputs."""
    whole = _has_all_experts(case) and not case.job.layer.get("weight_on_input")
    return _up_to(8, case) if whole else []


def _training_tokens(case: Case) -> list[int]:
    """The peers' backward passes cannot skip other ranks' experts."""
    trains = _has_all_experts(case) and FORMATS[case.job.format].quantize is None
    return list(case.tokens) if trains else []


def _frozen_tokens(case: Case) -> list[int]:
    return list(case.tokens) if _has_all_experts(case) else []


_training = partial(Measure, slack=_GRADIENT_SLACK, trains=True, needs_quiet_host=True)
_WALL_AND_PEAK = {"us": meters.wall_time, "bytes": meters.step_memory}

MEASURES = {
    "time": Measure(
        {
            **{name: contender(name) for name in _FORWARD_PEERS},
            "grouped_mm": contender("grouped_mm_eager"),
            "grouped_mm_compiled": contender("grouped_mm_compiled"),
            "vllm": vllm.OWN,
            "vllm_tuned": vllm.TUNED,
            "moe_untuned": ours.UNTUNED,
            "moe": ours.MOE,
        },
        {"us": meters.graph_time},
    ),
    "layer": Measure(
        {"vllm": layer.VLLM_OWN, "vllm_tuned": layer.VLLM_TUNED, "moe": layer.MOE_LAYER},
        {"us": meters.graph_time},
        layer.error,
        _layer_tokens,
    ),
    "memory": Measure({"vllm": vllm.OWN, "moe": ours.MOE}, {"bytes": meters.peak_memory}),
    "host": Measure(
        {"vllm": vllm.OWN, "moe": ours.MOE, "moe_new_count": ours.NEW_COUNT},
        {"us": meters.host_time},
        tokens=partial(_up_to, 1024),
        needs_quiet_host=True,
    ),
    "training": _training(
        {
            "grouped_mm": contender("grouped_mm_compiled", trains=True),
            "grouped_mm_gather": contender("grouped_mm_gather", trains=True),
            "sonic": peers.SONIC_TRAINING,
            "moe": ours.MOE_TRAINING,
            "liger": peers.LIGER,
        },
        {"us": meters.step_time, "bytes": meters.kept_memory},
        checks.training_error,
        _training_tokens,
    ),
    "step": _training(
        {
            "grouped_mm_eager": contender("grouped_mm_eager", trains=True),
            "grouped_mm": contender("grouped_mm_compiled", trains=True),
            "grouped_mm_gather": contender("grouped_mm_gather", trains=True),
            "moe": ours.MOE_TRAINING,
            "moe_new_count": ours.NEW_COUNT_TRAINING,
        },
        {"us": meters.wall_time},
        checks.training_error,
        _training_tokens,
    ),
    "frozen": _training(
        {"moe": ours.MOE_FROZEN}, _WALL_AND_PEAK, checks.frozen_error, _frozen_tokens
    ),
    "lora": _training(
        {"peft": lora.PEFT, "moe": lora.MOE_LORA}, _WALL_AND_PEAK, checks.lora_error, _frozen_tokens
    ),
    "invariant": Measure(
        {"moe_invariant": ours.INVARIANT, "moe": ours.MOE}, {"us": meters.graph_time}
    ),
}
