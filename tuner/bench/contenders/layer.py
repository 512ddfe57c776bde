"""The whole layer, router included, against the same router GEMM and vLLM's top-k and experts.

Shared experts are left out: they are the same dense GEMMs on both sides.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe import MoELayer, reference
from moe.inputs import Routing
from moe.nn.router import Router
from moe.ops.linear import wide_logits
from moe.reference import plain_route
from tuner.bench.contenders import vllm
from tuner.bench.contenders.base import BenchProblem, Entries
from tuner.bench.contenders.ours import MOE
from tuner.peers.backends.common import vllm_module
from tuner.peers.base import NotApplicableError
from tuner.timing import Run

TopK = Callable[[Tensor, Tensor], tuple[Tensor, ...]]  # (x, logits) -> weights, ids, ...


class _Inputs(NamedTuple):
    layers: list[MoELayer]  # one for each call; they share a router
    tokens: list[Tensor]  # Each call has its own, and so reaches other experts.


def error(problem: BenchProblem, run: Run) -> float:
    layers, tokens = _inputs(problem)
    router = layers[0].router
    routing = Routing(*plain_route(_logits(router, tokens[0]), router.selection_bias, router.rule))
    expected = reference.forward(tokens[0], routing, problem.batch.calls[0].experts)
    return reference.relative_error(run(0), expected)


@lru_cache(maxsize=1)
def _inputs(problem: BenchProblem) -> _Inputs:
    batch, x = problem.batch, problem.batch.calls[0].x
    keywords = {**problem.job.layer, "intermediate_size": batch.shape.intermediate_size}
    keywords |= {"shared_intermediate_size": 0, "shared_gate": False}
    layers = [MoELayer(**keywords, device="meta", dtype=x.dtype).eval() for _ in batch.calls]
    router = layers[0].router.to_empty(device=x.device)
    router.reset_parameters()
    router.weight.normal_(std=1 / math.sqrt(batch.shape.hidden_size))
    for layer, call in zip(layers, batch.calls, strict=True):
        layer.router = router
        layer.experts.set_weights(call.gate_up, call.down)
    return _Inputs(layers, [torch.randn_like(x) for _ in layers])


def _logits(router: Router, x: Tensor) -> Tensor:
    if router.logits_dtype != torch.float32:
        return F.linear(x, router.weight, router.bias)
    logits = wide_logits(x, router.weight)
    return logits if router.bias is None else logits + router.bias


def _ours(problem: BenchProblem) -> Entries:
    layers, tokens = _inputs(problem)
    (label,) = MOE.entries(problem)
    return {label: lambda index: layers[index](tokens[index])}


def _top_k_kernels(router: Router) -> dict[str, TopK]:
    """Each of vLLM's kernels that follows the router's rule."""
    (top_k, scoring, renormalize, scale, groups, top_groups) = router.rule
    bias, ungrouped = router.selection_bias, top_groups == groups
    common = {"topk": top_k, "renormalize": renormalize, "scoring_func": scoring}

    def kernel(source: str, name: str, **options: Any) -> dict[str, TopK]:
        function = getattr(vllm_module(f"fused_moe.router.{source}_router", name), name)
        return {name: partial(function, **common, **options)}

    if bias is None:
        if not ungrouped or scale != 1:
            raise NotApplicableError("vLLM has no fused top-k for this router")
        return kernel("fused_topk", "fused_topk")
    biased = {"e_score_correction_bias": bias, "routed_scaling_factor": scale}
    grouping = {"num_expert_group": groups, "topk_group": top_groups}
    found = kernel("grouped_topk", "fused_grouped_topk", **biased, **grouping)
    return found | kernel("fused_topk_bias", "fused_topk_bias", **biased) if ungrouped else found


def _vllm(choices: Callable[[BenchProblem], vllm.Choices], problem: BenchProblem) -> Entries:
    (layers, tokens), experts = _inputs(problem), vllm.experts_of(problem)
    router = layers[0].router

    def run(top_k: TopK, tile: Any, index: int) -> Tensor:
        x = tokens[index]
        topk_weights, ids, *_ = top_k(x, _logits(router, x))
        return experts[index](x, ids, topk_weights, tile)

    return {
        f"{name}, {label}": partial(run, top_k, tile)
        for name, top_k in _top_k_kernels(router).items()
        for label, tile in choices(problem).items()
    }


MOE_LAYER = MOE._replace(entries=_ours)
VLLM_OWN = vllm.OWN._replace(entries=partial(_vllm, vllm.own_choice))
VLLM_TUNED = vllm.TUNED._replace(entries=partial(_vllm, vllm.tuned_choices))
