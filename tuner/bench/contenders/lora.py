"""LoRA on both projections: our low-rank path, and PEFT's merged weights on our kernels."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from moe.inputs import DIFFERENTIABLE, LoRA
from tuner.bench.contenders.base import BenchProblem, Contender, Entries, Step, leaf, leaves_of
from tuner.bench.contenders.ours import call_experts, dry_run_step
from tuner.config.job import Job
from tuner.peers.base import require, require_package
from tuner.workload.batches import Call

_SCALE = 2.0  # alpha over the rank
_NAMES = "gate_up_proj", "down_proj"


@lru_cache(maxsize=1)
def adapters(problem: BenchProblem) -> list[LoRA]:
    """Both projections' adapters, in fp32 as PEFT keeps them. They change W by about half."""
    call, rank = problem.batch.calls[0], problem.job.bench.lora_rank
    generator = torch.Generator().manual_seed(problem.job.seed)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(call.x.device) * size[-1] ** -0.5

    return [
        LoRA(normal(count, rank, depth), normal(count, rows, rank) / (2 * _SCALE), _SCALE)
        for count, rows, depth in (call.gate_up.shape, call.down.shape)
    ]


def _ours(problem: BenchProblem) -> Entries:
    gate_up, down = (LoRA(leaf(a), leaf(b), scale) for a, b, scale in adapters(problem))
    calls = problem.frozen
    step = Step(
        lambda index: call_experts(calls[index], gate_up_lora=gate_up, down_lora=down),
        lambda index: [*leaves_of(calls[index]), *gate_up[:2], *down[:2]],
    )
    return {"low rank": step}


def _dry_run(problem: BenchProblem) -> None:
    gate_up, down = adapters(problem)
    trained = tuple(name for name in DIFFERENTIABLE if "lora" in name)
    dry_run_step(problem, trained, gate_up_lora=gate_up, down_lora=down)


class _Experts(nn.Module):
    """The experts' weights, under the names that transformers gives them."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(call.experts.gate_up.values, requires_grad=False)
        self.down_proj = nn.Parameter(call.experts.down.values, requires_grad=False)

    def forward(self, x: Tensor, call: Call) -> Tensor:
        return call_experts(call._replace(x=x, gate_up=self.gate_up_proj, down=self.down_proj))


def _check_peft(job: Job) -> None:
    require(job.format in ("bf16", "fp16"), "it merges only into plain 16-bit weights")
    require_package("peft", "PEFT")


def _peft(problem: BenchProblem) -> Entries:
    """PEFT stores an adapter as a [E * r, K] and b [rows, r * E]."""
    _check_peft(problem.job)
    import peft

    calls, rank = problem.frozen, problem.job.bench.lora_rank
    model: Any = nn.ModuleDict({"experts": _Experts(calls[0])})
    targets = [f"experts.{name}" for name in _NAMES]
    config = peft.LoraConfig(
        r=rank, lora_alpha=int(_SCALE * rank), target_modules=[], target_parameters=targets
    )
    peft.get_peft_model(model, config)  # in place
    wrappers = {getattr(module, "parameter_name", None): module for module in model.modules()}
    trained = []
    for name, (a, b, _) in zip(_NAMES, adapters(problem), strict=True):
        first, second = wrappers[name].lora_A.default.weight, wrappers[name].lora_B.default.weight
        first.detach().copy_(a.flatten(0, 1))
        second.detach().copy_(b.permute(1, 2, 0).flatten(1))
        trained += [first, second]

    def restore(x: Tensor, topk_weights: Tensor, *factors: Tensor) -> list[Tensor]:
        found = [x, topk_weights]
        for a, b in zip(factors[::2], factors[1::2], strict=True):
            found += [a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).permute(2, 0, 1)]
        return found

    step = Step(
        lambda index: model.experts(calls[index].x, calls[index]),
        lambda index: [*leaves_of(calls[index]), *trained],
        restore,
    )
    return {"merged": step}


MOE_LORA = Contender(_ours, _dry_run)
PEFT = Contender(_peft, check=_check_peft)
