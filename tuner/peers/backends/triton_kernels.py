"""OpenAI's triton_kernels, as bundled with vLLM, which runs them for gpt-oss.

Their fused activation is g * sigmoid(alpha * g) * (u + 1). With an alpha of 1, no limit and a bias
of -1 on the up rows, that is plain swiglu.
"""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moe.formats.base import Projection
from tuner.config.job import Job
from tuner.peers.backends import common
from tuner.peers.backends.common import vllm_module
from tuner.peers.base import Entries, converted, interleave, require, require_layer, require_package
from tuner.workload.batches import Batch, Call

_ACTIVATIONS = {"swiglu": {"swiglu_alpha": 1.0, "swiglu_limit": 1e30}, "swiglu_clamped": {}}
_MODULE = "fused_moe.experts.gpt_oss_triton_kernels_moe"


def check(job: Job) -> None:
    require_layer(job, ["bf16", "mxfp4"], _ACTIVATIONS, bias=True)
    shape = job.shape
    ragged = shape.hidden_size % 64 or shape.intermediate_size % 64
    require(not ragged, "it is timed on H and I in multiples of 64")
    require(job.gpu.capability >= 90, "it needs an NVIDIA GPU from Hopper on")
    require_package("vllm", "vLLM")


def entries(job: Job, batch: Batch) -> Entries:
    check(job)
    module, shape = vllm_module(_MODULE, "triton_kernel_fused_experts"), batch.shape
    weights, expert_map = converted(batch, _convert), common.expert_map(batch)
    options = {"topk": shape.top_k, **_ACTIVATIONS[job.activation]}

    def run(index: int) -> Tensor:
        x, (ids, topk_weights), *_ = batch.calls[index]
        gate_up, down, config = weights[index]
        if expert_map is not None:
            ids = module.remap_topk_to_local(ids, expert_map)
        routing = module.make_routing_data(ids, topk_weights, shape.num_experts)
        return module.triton_kernel_fused_experts(
            torch.empty_like(x), x, gate_up, down, *routing, quant_config=config, **options
        )

    return {"": run}


def _convert(call: Call) -> tuple[Any, Any, SimpleNamespace]:
    gate_up, down = call.experts.gate_up, call.experts.down
    # Swizzling mxfp4 forbids split-k in the whole process, which would slow bf16 afterwards.
    _bundled("matmul_ogs_details.opt_flags").reset_opt_flags_constraints()
    scales = None if gate_up.scales is None else interleave(gate_up.scales)
    first, first_precision = _matrix(gate_up._replace(values=interleave(gate_up.values)), scales)
    second, second_precision = _matrix(down, down.scales)
    bias = torch.zeros(gate_up.shape[:2], device=call.x.device)
    if gate_up.bias is not None:
        bias += interleave(gate_up.bias)
    if call.experts.activation.name == "swiglu":
        bias[:, 1::2] -= 1
    config = SimpleNamespace(
        w1_bias=bias,
        w2_bias=None if down.bias is None else down.bias.float(),
        w1_precision=first_precision,
        w2_precision=second_precision,
    )
    return first, second, config


def _matrix(weights: Projection, scales: Tensor | None) -> tuple[Any, Any]:
    """The weights as [E, K, N], and the `PrecisionConfig` that holds their scales."""
    if scales is None:
        return weights.values.mT, None
    swizzle = vllm_module("quantization.utils.mxfp4_utils", "_swizzle_mxfp4")._swizzle_mxfp4
    values, flex, scales = swizzle(weights.values, scales)
    matmul = _bundled("matmul_ogs")
    return values, matmul.PrecisionConfig(
        weight_scale=scales, flex_ctx=matmul.FlexCtx(rhs_data=flex)
    )


def _bundled(name: str) -> Any:
    vllm_module(_MODULE)  # Importing it makes `triton_kernels` a name for the bundled copy.
    return import_module(f"triton_kernels.{name}")
