"""Our router in place of vLLM's gate and top-k, for a few tokens.

The runner's `_forward_impl` runs inside vLLM's opaque operator, so it sees each real token count.
We wrap it on the layers whose experts are ours. For a call that suits us, vLLM's own code then runs
on a view of the runner that has no gate and has our router.
"""

import functools
import inspect
import os
from typing import Any

import torch
import vllm.envs
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from moe.formats.registry import PLAIN
from moe.inputs import Rule
from moe.kernels.logits import FEW_TOKENS
from moe.ops.route import Gate, route_tokens, warm_up_router
from moe.reference import SCORINGS

SWITCH = "MOE_FUSED_ROUTER"
_ROUTERS = FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter
_PARAMETERS = ["self", "hidden_states", "router_logits", "shared_experts_input", "input_ids"]

_log = init_logger("vllm.moe")


def take_over_routing(layer: Any) -> None:
    """Give our router to the runner of `layer`, a `RoutedExperts`, where that changes no result."""
    engine = get_current_vllm_config_or_none()
    runner = engine and engine.compilation_config.static_forward_context.get(layer.layer_name)
    if runner is None or "_forward_impl" in vars(runner):
        return
    if reason := _lasting_refusal(runner) or _refusal(runner):
        _log.info_once("moe leaves routing to vLLM: %s.", reason)
        return
    router = runner.router
    arguments = _gate(runner.gate), _selection_bias(router), _rule(router)
    warm_up_router(runner.moe_config.in_dtype, *arguments, layer.w2_weight.device)
    runner._forward_impl = functools.partial(_forward, runner)
    _log.info_once("moe routes up to %d tokens itself; %s=0 turns that off.", FEW_TOKENS, SWITCH)


def _forward(runner: Any, hidden_states: Tensor, *rest: Any, **keywords: Any) -> Any:
    if 0 < len(hidden_states) <= FEW_TOKENS and _suits(runner, hidden_states):
        parts = vars(runner) | {"gate": None, "router": _Router(runner.gate, runner.router)}
        runner = object.__new__(type(runner))
        runner.__dict__ = parts
    return MoERunner._forward_impl(runner, hidden_states, *rest, **keywords)


class _Router:
    """What a runner asks of its router, for experts of the modular kind."""

    def __init__(self, gate: Any, router: Any) -> None:
        self._arguments = _gate(gate), _selection_bias(router), _rule(router)

    def select_experts(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        topk_indices_dtype: torch.dtype | None = None,
        *,
        input_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`router_logits` is only the model's placeholder, since the gate has not run."""
        padding = get_moe_padding_mask(len(hidden_states))
        ids, weights, _ = route_tokens(hidden_states, *self._arguments, padding)
        return weights, ids if topk_indices_dtype is None else ids.to(topk_indices_dtype)


def _suits(runner: Any, x: Tensor) -> bool:
    if _refusal(runner):
        return False
    gate, bias = _gate(runner.gate), _selection_bias(runner.router)
    return (
        x.shape[1:] == gate.weight.shape[1:]
        and (gate.wide or x.dtype == gate.weight.dtype)
        and all(it is None or it.device == x.device for it in (gate.weight, bias))
    )


def _lasting_refusal(runner: Any) -> str | None:
    if (setting := os.environ.get(SWITCH) or "1") not in ("0", "1"):
        raise ValueError(f"{SWITCH}={setting!r}: use 0 for vLLM's router, or 1 for ours")
    if setting == "0":
        return f"{SWITCH}=0"
    if vllm.envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT asks for one router at every token count"
    if type(runner) is not MoERunner:
        return f"the model has a runner of its own, {type(runner).__name__}"
    if list(inspect.signature(MoERunner._forward_impl).parameters) != _PARAMETERS:
        return "this release's runner takes other arguments"
    if runner.gate is None:
        return "the model computes the router's logits itself"
    if runner.shared_expert_gate is not None:
        return "the router also weighs the shared experts"
    if runner.routed_input_transform is not None:
        return "the experts work at a width of their own"
    return None


def _refusal(runner: Any) -> str | None:
    """Why vLLM must route. All of this can change after loading, so each call asks again."""
    config, gate, router = runner.moe_config, runner.gate, runner.router
    if config.dp_size > 1 or config.pcp_size > 1 or config.is_sequence_parallel:
        return "tokens are dispatched between ranks"
    if type(router) not in _ROUTERS or {"select_experts", "_compute_routing"} & vars(router).keys():
        return f"the model routes with {type(router).__name__}"
    if router.eplb_state is not None:
        return "the expert balancer is on"
    if router.capture_fn is not None or router._routing_replay_out is not None:
        return "the routed experts are captured"
    if getattr(router, "_hash_indices_table", None) is not None or router.bias_vl is not None:
        return "the routing depends on the token ids"
    if getattr(router, "num_fused_shared_experts", 0):
        return "shared experts are routed too"
    if not _is_plain_rule(_rule(router), router.global_num_experts):
        return "its groups or its scoring are unusual"
    return _gate_refusal(gate, router.global_num_experts)


def _is_plain_rule(rule: Rule, experts: int) -> bool:
    """vLLM ignores groups that do not divide the experts, or that hold one each."""
    members, rest = divmod(experts, rule.num_groups)
    return (
        rule.scoring in SCORINGS
        and (rule.num_groups == 1 or (members > 1 and not rest))
        and rule.top_k <= rule.top_groups * members <= experts
    )


def _gate_refusal(gate: Any, experts: int) -> str | None:
    if type(gate) not in (GateLinear, ReplicatedLinear):
        return "the gate is of another class, or has adapters"
    if "forward" in vars(gate) or gate._forward_hooks or gate._forward_pre_hooks:
        return "the gate has hooks"
    if not isinstance(gate.quant_method, UnquantizedLinearMethod) or gate.weight.dtype not in PLAIN:
        return "the gate is quantised"
    dtypes = None, gate.weight.dtype, torch.float32
    if len(gate.weight) != experts or getattr(gate, "out_dtype", None) not in dtypes:
        return "the gate's logits have an unusual width or dtype"
    return None


def _gate(gate: Any) -> Gate:
    wide = torch.float32 in (gate.weight.dtype, getattr(gate, "out_dtype", None))
    bias = None if gate.skip_bias_add or gate.bias is None else gate.bias.data
    return Gate(gate.weight.data, bias, wide)


def _selection_bias(router: Any) -> Tensor | None:
    bias = getattr(router, "e_score_correction_bias", None)
    return None if bias is None else bias.data


def _rule(router: Any) -> Rule:
    return Rule(
        router.top_k,
        router.scoring_func,
        bool(router.renormalize),
        float(getattr(router, "routed_scaling_factor", 1.0)),
        getattr(router, "num_expert_group", 1) or 1,
        getattr(router, "topk_group", 1) or 1,
    )
