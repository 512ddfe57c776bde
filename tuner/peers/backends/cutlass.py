"""vLLM's CUTLASS path, for fp8 with a scale for each row or for each expert."""

from typing import Any

import torch
from torch import Tensor

from tuner.config.job import Job
from tuner.peers.backends import common
from tuner.peers.backends.common import vllm_module
from tuner.peers.base import Entries, require, require_layer, require_package
from tuner.workload.batches import Batch


def check(job: Job) -> None:
    require_layer(job, ["fp8_channel", "fp8_tensor"], ["swiglu", "geglu", "geglu_tanh"])
    ragged = job.shape.hidden_size % 16 or job.shape.intermediate_size % 16
    require(not ragged, "it takes H and I in multiples of 16")
    require(job.gpu.capability // 10 in (9, 10), "it needs a Hopper or Blackwell GPU")
    require_package("vllm", "vLLM")


def entries(job: Job, batch: Batch) -> Entries:
    check(job)
    run_experts = vllm_module("fused_moe.experts.cutlass_moe").run_cutlass_moe_fp8
    quantize = vllm_module("fused_moe.utils").moe_kernel_quantize_input
    by_row, shared = job.format == "fp8_channel", _shared_arguments(job, batch)

    def run(index: int) -> Tensor:
        x, (ids, topk_weights), experts = batch.calls[index][:3]
        out, gate_up, down = torch.empty_like(x), experts.gate_up, experts.down
        assert gate_up.scales is not None and down.scales is not None
        values, scales = quantize(x, gate_up.input_scale, torch.float8_e4m3fn, by_row, None)
        run_experts(
            output=out,
            hidden_states=values,
            a1q_scale=scales,
            a2_scale=down.input_scale,
            w1=gate_up.values,
            w2=down.values,
            w1_scale=gate_up.scales if by_row else gate_up.scales.flatten(),
            w2_scale=down.scales if by_row else down.scales.flatten(),
            topk_ids=ids,
            topk_weights=topk_weights,
            per_act_token=by_row,
            per_out_ch=by_row,
            **shared,
        )
        return out

    return {"": run}


def _shared_arguments(job: Job, batch: Batch) -> dict[str, Any]:
    """The arguments of every call. A server also keeps the strides and the scratch memory."""
    shape, x = batch.shape, batch.calls[0].x
    hidden, inner, rows = shape.hidden_size, shape.intermediate_size, len(x) * shape.top_k
    scratch = vllm_module("fused_moe.moe_permute_unpermute").MoEPermuteScratch(
        shape.total_experts, shape.num_experts, x.device
    )
    scratch.reserve(rows)

    def strides(length: int) -> Tensor:
        return torch.full((shape.num_experts,), length, dtype=torch.int64, device=x.device)

    return {
        "activation": common.vllm_activation(job),
        "global_num_experts": shape.total_experts,
        "expert_map": common.expert_map(batch),
        "ab_strides1": strides(hidden),
        "ab_strides2": strides(inner),
        "c_strides1": strides(2 * inner),
        "c_strides2": strides(hidden),
        "workspace13": x.new_empty(rows, max(2 * inner, hidden)),
        "workspace2": x.new_empty(rows, max(inner, hidden)),
        "permute_scratch": scratch,
        "expert_num_tokens": None,
        "out_dtype": x.dtype,
        "use_batched_format": False,
    }
