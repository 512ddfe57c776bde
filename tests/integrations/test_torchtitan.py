"""In one process. tests/distributed trains its models with FSDP and with EP."""

import copy

import pytest
import torch

import moe
from tests.distributed.titan import NEEDED, debug_model
from tests.support.oracle import assert_close, gradients

pytestmark = NEEDED


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_a_built_block_keeps_its_output_and_gradients(family, device, plain):
    config = debug_model(family).model.layers[0].moe
    if family == "gpt_oss":
        config.routed_experts.inner_experts.swiglu_limit = 5.0
    stock = config.build().to(device, torch.bfloat16)
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    if family == "gpt_oss":
        # A clamp's gradient jumps at its limit, so each unit stays far to one side of that.
        bias = stock.routed_experts.inner_experts.mlp1_bias_EG.detach()
        bias += 10 * torch.randint_like(bias, -1, 2)
    moe.use_in_torchtitan(ours := copy.deepcopy(stock))
    x = torch.randn(2, 5, config.routed_experts.inner_experts.dim, device=device).bfloat16()
    assert type(ours.routed_experts).__module__.startswith("moe.")
    assert_close(gradients(ours, x), gradients(stock, x), 0.05)


def test_the_documented_flag_names_the_override():
    from torchtitan.config import OverrideConfig, apply_overrides

    flag = OverrideConfig(imports=["moe.integrations.torchtitan.experts.fused"])
    assert len(apply_overrides(flag, debug_model("qwen3").model)) == 1


def test_what_it_cannot_stand_in_for_is_refused():
    from torchtitan.models import qwen3
    from torchtitan.overrides.fused_swiglu import fused_grouped_experts

    block = debug_model("qwen3").model.layers[0].moe
    split = block.build()
    split.routed_experts._parallelized = True
    routed = block.routed_experts
    routed.inner_experts = fused_grouped_experts(routed.inner_experts)
    for target, message in (
        (block, "FusedGroupedExperts"),
        (block.build(), "FusedGroupedExperts"),
        (split, "already parallelized"),
        (qwen3.model_registry("debugmodel").model, "no routed experts"),
        ("qwen3", "target is a str"),
    ):
        with pytest.raises(ValueError, match=message):
            moe.use_in_torchtitan(target)
