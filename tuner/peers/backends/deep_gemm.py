"""DeepGEMM for block fp8: quantise, permute, two GEMMs, activation and sum.

vLLM itself leaves out I <= 512, where its Triton path is usually faster. Here both run.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tuner.config.job import Job
from tuner.peers.backends import common
from tuner.peers.backends.common import vllm_module
from tuner.peers.base import Entries, require, require_layer, require_package
from tuner.workload.batches import Batch

_BLOCK = 128  # DeepGEMM's scale block, and the fewest tokens for which vLLM picks it


def check(job: Job) -> None:
    shape = job.shape
    require_layer(job, ["fp8"], ["swiglu"])
    ragged = shape.hidden_size % _BLOCK or shape.intermediate_size % _BLOCK
    whole = {*shape.up_block, *shape.down_block} == {_BLOCK} and not ragged
    require(whole, "it takes whole 128 x 128 blocks")
    require(job.gpu.capability >= 90, "it needs an NVIDIA GPU from Hopper on")
    require_package("vllm", "vLLM")


def entries(job: Job, batch: Batch) -> Entries:
    check(job)
    require(batch.tokens >= _BLOCK, f"vLLM uses it from {_BLOCK} tokens")
    shape, calls = batch.shape, batch.calls
    kind = vllm_module("fused_moe.experts.deep_gemm_moe", "DeepGemmExperts").DeepGemmExperts
    quantize = vllm_module("fused_moe.utils").moe_kernel_quantize_input
    silu, x = common.vllm_activation(job), calls[0].x
    paths = [_without_engine(kind, call.gate_up, call.down, x.dtype) for call in calls]
    local, total = shape.num_experts, shape.total_experts
    columns = 2 * shape.intermediate_size, shape.hidden_size
    sizes = paths[0].workspace_shapes(len(x), *columns, shape.top_k, total, local, None, silu)
    shared = {
        "activation": silu,
        "global_num_experts": total,
        "expert_map": common.expert_map(batch),
        "workspace13": x.new_empty(sizes[0]),  # A server keeps its workspaces too.
        "workspace2": x.new_empty(sizes[1]),
        "a2_scale": None,
        "expert_tokens_meta": None,
        "apply_router_weight_on_input": False,
    }

    def run(index: int) -> Tensor:
        x, (ids, topk_weights), experts = calls[index][:3]
        out, weights = torch.empty_like(x), (experts.gate_up.values, experts.down.values)
        values, scales = quantize(x, None, torch.float8_e4m3fn, False, [_BLOCK, _BLOCK])
        paths[index].apply(out, values, *weights, topk_weights, ids, a1q_scale=scales, **shared)
        return out

    return {"": run}


def _without_engine(kind: Any, gate_up: Any, down: Any, dtype: torch.dtype) -> Any:
    """The constructor needs a running engine's configuration, of which `apply` reads only this."""
    path = object.__new__(kind)
    path.quant_config = vllm_module("fused_moe.config").fp8_w8a8_moe_quant_config(
        w1_scale=gate_up.scales, w2_scale=down.scales, block_shape=[_BLOCK, _BLOCK]
    )
    path.moe_config, path.mxfp8 = SimpleNamespace(in_dtype=dtype), False
    path.gemm1_clamp_limit, path.gemm1_alpha, path.gemm1_beta = None, 1.0, 0.0
    return path
