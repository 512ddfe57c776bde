"""Cases that train torchtitan's debug models, with and without these kernels."""

from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule

import moe
from tests.distributed.world import full
from tests.support.oracle import assert_close

NEEDED = pytest.mark.skipif(find_spec("torchtitan") is None, reason="needs torchtitan 0.3")


def debug_model(family):
    """One layer of it, with fewer and narrower experts."""
    flavor = "debugmodel_moe" if family == "qwen3" else "debugmodel"
    spec = import_module(f"torchtitan.models.{family}").model_registry(flavor, attn_backend="flex")
    spec.model.layers = spec.model.layers[-1:]
    block = spec.model.layers[0].moe
    routed = block.routed_experts
    for part in (block, block.router, routed.inner_experts, routed.token_dispatcher):
        part.num_experts = 8
    block.router.gate.out_features, routed.inner_experts.hidden_dim = 8, 32
    block.router.top_k = routed.token_dispatcher.top_k = 2
    return spec


def causal(self, q_BLNH, k_BLNH, v_BLNH, **_):
    """In place of FlexAttention, which has no backward pass on the CPU."""
    heads = (tensor.transpose(1, 2) for tensor in (q_BLNH, k_BLNH, v_BLNH))
    return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2)


def train(world, family, ep, ours):
    """As torchtitan's trainer does. The first weights, the first gradients, and the losses."""
    from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
    from torchtitan.distributed import ParallelDims, utils

    # Its default back end does not get through torch 2.13's fully_shard.
    parallelism = ParallelismConfig(expert_parallel_degree=ep, spmd_backend="partial_dtensor")
    dims, spec = ParallelDims.from_config(parallelism, dist.get_world_size()), debug_model(family)
    utils.set_spmd_backend(parallelism.spmd_backend)
    if ours:
        moe.use_in_torchtitan(spec.model)
    plan = getattr(
        import_module(f"torchtitan.models.{family}.sharding"), f"set_{family}_sharding_config"
    )
    plan(spec.model, enable_sp=False, enable_ep=ep > 1)
    with torch.device("meta"):
        model = spec.model.build()
    model.verify_module_protocol()
    spec.parallelize_fn(
        model,
        parallel_dims=dims,
        training=TrainingConfig(),
        parallelism=parallelism,
        compile_config=CompileConfig(),
        ac_config=None,
        dump_folder=str(world.folder),
    )
    for module in model.modules():
        if isinstance(module, FSDPModule):  # gloo cannot scale as it sums.
            module.set_force_sum_reduction_for_comms(True)
    torch.manual_seed(dist.get_rank())
    with torch.no_grad():
        model.to_empty(device=world.device).init_weights()
    first = {name: full(tensor).clone() for name, tensor in model.state_dict().items()}
    text = torch.randint(64, (2, 13), device=world.device)
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3, foreach=False), []
    for step in range(3):
        with utils.get_spmd_context(parallel_dims=dims)():
            loss = F.cross_entropy(model(text[:, :-1]).flatten(0, 1).float(), text[:, 1:].flatten())
            loss.backward()
        if step == 0:
            grads = {name: full(p.grad) for name, p in model.named_parameters() if "moe" in name}
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return first, grads, losses


def follows_the_stock_model(world, family, ep):
    from torchtitan.models.common.attention import FlexAttention

    from moe.integrations.torchtitan import experts

    with (
        patch("torchtitan.distributed.parallel_dims.device_type", world.device),
        patch.object(FlexAttention, "forward", causal),
        patch.object(experts, "fused_experts", wraps=moe.fused_experts) as spy,
    ):
        stock, ours = (train(world, family, ep, ours) for ours in (False, True))
    assert spy.call_count == 3
    assert_close(ours[0], stock[0], 0)
    assert_close(ours[1], stock[1], 0.04)
    assert ours[2] == pytest.approx(stock[2], rel=0.01)
    assert ours[2][-1] < ours[2][0]


def with_fsdp(world):
    follows_the_stock_model(world, "qwen3", 1)


def with_ep(world):
    follows_the_stock_model(world, "qwen3", 2)


def gpt_oss_with_ep(world):
    follows_the_stock_model(world, "gpt_oss", 2)


CASES = with_fsdp, with_ep, gpt_oss_with_ep
