"""Our router in vLLM's own runner, against the same runner with vLLM's gate and top-k."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from moe.kernels.logits import FEW_TOKENS
from moe.reference import relative_error

pytestmark = pytest.mark.vllm

E, H, K = 16, 128, 3
BIASED = {"e_score_correction_bias": True, "routed_scaling_factor": 2.5}
GROUPED = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}


def stand_in(scoring):
    """For one of vLLM's CUDA kernels, from its own PyTorch router with a single group."""
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

    def top_k(weights, ids, _, logits, renormalize, bias=None, scale=1.0, is_padding=None):
        rule = ids.shape[1], renormalize, 1, 1, scoring, scale
        found = grouped_topk(logits, logits.float(), *rule, bias, is_padding)
        weights.copy_(found[0]), ids.copy_(found[1])

    return top_k


@pytest.fixture
def ours(engine, device, monkeypatch, plain):
    """A spy on our router. It also gives vLLM one rank, and what it lacks on a CPU."""
    from moe.integrations.vllm import routing

    engine.kernel_config.moe_backend = "moe"
    engine.scheduler_config.max_num_batched_tokens = 4
    alone = SimpleNamespace(world_size=1, rank_in_group=0, device=torch.device(device))
    for group in ("_TP", "_DP", "_PCP"):
        monkeypatch.setattr(f"vllm.distributed.parallel_state.{group}", alone)
    if device == "cpu":
        monkeypatch.setattr("vllm._custom_ops.topk_softmax", stand_in("softmax"))
        monkeypatch.setattr("vllm._custom_ops.topk_sigmoid", stand_in("sigmoid"))
    monkeypatch.setattr(routing, "route_tokens", spy := Mock(wraps=routing.route_tokens))
    with torch.compiler.set_stance("force_eager"):
        yield spy


class Shared(torch.nn.Module):
    def forward(self, x):
        return x.flip(1) * 0.25


def make_runner(gate_fields=None, hands_gate=True, **fields):
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    gate = GateLinear(H, E, params_dtype=torch.bfloat16, prefix="gate", **gate_fields or {})
    if fields.get("e_score_correction_bias"):
        fields["e_score_correction_bias"] = torch.nn.Parameter(torch.randn(E) * 0.2)
    fields |= {"params_dtype": torch.bfloat16, "prefix": "layers.0.experts"}
    runner = FusedMoEFactory(E, K, H, 64, gate=gate if hands_gate else None, **fields)
    experts = runner.routed_experts
    for parameter in (*gate.parameters(), experts.w13_weight, experts.w2_weight):
        parameter.data.copy_(torch.randn(parameter.shape) / H**0.5)
    experts.quant_method.process_weights_after_loading(experts)
    return runner


def run(runner, x, logits=None, padding=None, by_vllm=False, **keywords):
    """The function behind vLLM's opaque operator, which looks the runner up by name."""
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe.runner import moe_runner

    shared = None if runner.shared_experts is None else x
    arguments = x, x if logits is None else logits, shared, keywords.get("input_ids")
    context = set_forward_context(None, get_current_vllm_config(), is_padding=padding)
    with torch.inference_mode(), context:
        if by_vllm:
            out = type(runner)._forward_impl(runner, *arguments)
        else:
            out = moe_runner._moe_forward(*arguments, runner.layer_name, 0)
        return (out if shared is None else out[0] + out[1]).clone()


def tokens(count=5):
    return torch.randn(count, H).bfloat16()


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"renormalize": False, "gate_fields": {"bias": True}},
        {"scoring_func": "sigmoid", "gate_fields": {"force_fp32_compute": True, "bias": True}},
        BIASED | {"scoring_func": "sigmoid"},
        GROUPED | {"renormalize": False, "routed_scaling_factor": 16.0},
        GROUPED | BIASED | {"scoring_func": "sigmoid", "shared_experts": Shared()},
        BIASED | {"scoring_func": "softmax"},
        # vLLM computes this scoring only in GPU kernels.
        pytest.param(BIASED | {"scoring_func": "sqrtsoftplus"}, marks=pytest.mark.gpu),
    ],
    ids=["qwen3", "router_bias", "fp32", "minimax", "deepseek_v2", "deepseek_v3", "ernie", "v4"],
)
def test_it_routes_as_vllm_does(fields, ours):
    if "scoring_func" in fields:
        fields = fields | {
            "gate_fields": fields.get("gate_fields", {}) | {"out_dtype": torch.float}
        }
    runner, x = make_runner(**fields), tokens()
    assert relative_error(run(runner, x), run(runner, x, by_vllm=True)) < 0.01
    assert ours.call_count == 1
    runner.gate.weight.data.neg_()  # as a reload does
    assert relative_error(run(runner, x), run(runner, x, by_vllm=True)) < 0.01


def test_padded_rows_reach_no_expert(ours, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "1")
    runner, x, padding = make_runner(), tokens(), torch.arange(8) >= 3
    expected = run(runner, x)
    x[3:] = torch.nan
    out = run(runner, x, padding=padding)
    assert torch.equal(out[:3], expected[:3]) and not out[3:].any()
    assert ours.call_count == 2


def assert_vllm_routes(runner, spy, count=5, **keywords):
    x = tokens(count)
    out = run(runner, x, **keywords)
    assert out.any() and torch.equal(out, run(runner, x, by_vllm=True, **keywords))
    spy.assert_not_called()


def test_many_tokens_keep_vllms_router(ours):
    assert_vllm_routes(make_runner(), ours, FEW_TOKENS + 1)


@pytest.mark.parametrize("setting", ["MOE_FUSED_ROUTER=0", "VLLM_BATCH_INVARIANT=1"])
def test_the_environment_can_keep_it(setting, ours, monkeypatch):
    with monkeypatch.context() as loading:
        loading.setenv(*setting.split("="))
        runner = make_runner()
    assert_vllm_routes(runner, ours)


def test_a_misspelt_switch_is_refused(ours, monkeypatch):
    monkeypatch.setenv("MOE_FUSED_ROUTER", "off")
    with pytest.raises(ValueError, match="MOE_FUSED_ROUTER='off': use 0"):
        make_runner()


def test_a_model_that_computes_its_logits_keeps_it(ours):
    assert_vllm_routes(make_runner(hands_gate=False), ours, logits=torch.randn(5, E))


def test_custom_routing_keeps_it(ours):
    def worst_first(hidden_states, gating_output, topk, renormalize):
        weights, ids = gating_output.float().topk(topk, largest=False)
        return weights, ids.int()

    assert_vllm_routes(make_runner(custom_routing_function=worst_first), ours)


def test_hash_routing_keeps_it(ours, device, monkeypatch):
    def look_up(weights, ids, _, logits, renormalize, scale, bias, tokens, table, *rest, **more):
        weights.fill_(1 / K), ids.copy_(table[tokens])

    if device == "cpu":
        monkeypatch.setattr("vllm._custom_ops.topk_hash_softplus_sqrt", look_up)
    table = torch.rand(7, E).argsort()[:, :K].int().contiguous()
    runner = make_runner(scoring_func="sqrtsoftplus", hash_indices_table=table)
    assert_vllm_routes(runner, ours, input_ids=torch.arange(5, dtype=torch.int32))


def test_the_balancer_keeps_it(ours, device, monkeypatch):
    def count_and_map(topk_ids, logical_to_physical_map, expert_load_view, **rest):
        ids = logical_to_physical_map[topk_ids.long(), 0]
        expert_load_view += ids.flatten().bincount(minlength=E)
        return ids

    if device == "cpu":
        routers = "vllm.model_executor.layers.fused_moe.router.base_router"
        monkeypatch.setattr(f"{routers}.eplb_map_to_physical_and_record", count_and_map)
    runner, load = make_runner(enable_eplb=True), torch.zeros(1, E, dtype=torch.int32)
    runner.set_eplb_state(0, load, torch.randperm(E).view(1, E, 1), torch.ones_like(load).long())
    runner.eplb_state.should_record_tensor = torch.tensor(True)
    runner.eplb_state.num_unpadded_tokens_tensors = [torch.tensor(5, dtype=torch.int32)]
    assert_vllm_routes(runner, ours)
    assert load.sum() == 2 * 5 * K


def test_capturing_the_routed_experts_keeps_it(ours):
    runner, captured = make_runner(), []
    runner.router.set_capture_fn(captured.append)  # vLLM binds it after loading.
    assert_vllm_routes(runner, ours)
    assert len(captured) == 2


def test_a_quantised_gate_keeps_it(ours):
    def in_four_bits(layer, x, bias=None):
        return x @ (layer.weight * 32).round().clamp(-8, 7).T / 32

    runner = make_runner()
    runner.gate.quant_method = SimpleNamespace(apply=in_four_bits)  # vLLM's own need CUDA.
    assert_vllm_routes(runner, ours)


def test_a_hook_on_the_gate_keeps_it(ours):
    runner = make_runner()
    runner.gate.register_forward_hook(lambda gate, inputs, output: (-output[0], None))
    assert_vllm_routes(runner, ours)


def test_dispatch_between_ranks_keeps_it(ours):
    """Elastic EP gives a loaded runner such a config."""
    runner = make_runner()
    parallel = replace(runner.moe_config.moe_parallel_config, dp_size=2, use_ep=True)
    assert parallel.use_all2all_kernels
    runner.moe_config = replace(runner.moe_config, moe_parallel_config=parallel)
    assert_vllm_routes(runner, ours)
