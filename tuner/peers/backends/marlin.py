"""Marlin, which vLLM runs for weight-only formats on most GPUs."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.formats.weight import as_projection
from moe.tables.server_names import VLLM
from tuner.config.job import Job
from tuner.peers.backends import common
from tuner.peers.backends.common import vllm_module
from tuner.peers.base import Entries, converted, require, require_layer, require_package
from tuner.peers.common import import_from
from tuner.peers.vllm import VLLM_ACTIVATIONS
from tuner.workload.batches import Batch, Call

_TYPES = {"int8": "uint8b128", "int4": "uint4b8", "mxfp4": "float4_e2m1f"}
_MXFP4_GROUP = 32
_PADDING_SCALE = 120  # 2**-7. The padded values are zero, so any finite scale would do.


class _Repacked(NamedTuple):
    w1: Tensor
    w2: Tensor
    w1_scale: Tensor
    w2_scale: Tensor


def check(job: Job) -> None:
    require_layer(job, _TYPES, VLLM_ACTIVATIONS)
    shape = job.shape
    groups = {shape.up_block[1], shape.down_block[1]}
    if job.format == "mxfp4":
        fits = groups == {_MXFP4_GROUP}
    else:
        ragged = shape.hidden_size % 128 or shape.intermediate_size % max(64, *groups)
        fits = groups <= {0, 32, 64, 128} and not ragged
    require(fits, "its tiles do not fit these sizes or scale groups")
    require(job.gpu.capability >= 80, "it needs an NVIDIA GPU from Ampere on")
    require_package("vllm", "vLLM")


def entries(job: Job, batch: Batch) -> Entries:
    """Where vLLM pads the hidden size, padding the tokens is not timed."""
    check(job)
    run_experts = vllm_module("fused_moe.experts.marlin_moe").fused_marlin_moe
    weights = converted(batch, _mxfp4 if job.format == "mxfp4" else _integers)
    hidden = batch.shape.hidden_size
    x = F.pad(batch.calls[0].x, (0, 16 * weights[0].w1.shape[1] - hidden))
    shared = {
        "bias1": None,
        "bias2": None,
        "quant_type_id": getattr(_vllm("scalar_type").scalar_types, _TYPES[job.format]).id,
        "global_num_experts": batch.shape.total_experts,
        "expert_map": (expert_map := common.expert_map(batch)),
        "activation": common.vllm_activation(job),
        "moe_sum": _sum if expert_map is None else None,
        "workspace": vllm_module("quantization.utils.marlin_utils").get_marlin_workspace(x.device),
    }

    def run(index: int) -> Tensor:
        ids, topk_weights = batch.calls[index].routing
        layout = weights[index]._asdict()
        return run_experts(x, topk_ids=ids, topk_weights=topk_weights, **layout, **shared)[
            :, :hidden
        ]

    return {"": run}


def _vllm(name: str) -> Any:
    return import_from(VLLM, name)


def _sum(rows: Tensor, out: Tensor, *routing: object) -> Tensor:
    """vLLM's layer passes its own kernel, where the function's default is `torch.sum`."""
    _vllm("_custom_ops").moe_sum(rows, out)
    return out


def _integers(call: Call) -> _Repacked:
    permute = vllm_module("quantization.utils.marlin_utils").marlin_moe_permute_scales
    values, scales = [], []
    for weight in call.gate_up, call.down:
        projection = as_projection(weight)
        assert projection.scales is not None
        (_, rows, depth), bits = projection.shape, projection.format.bits
        pair = [common.unsigned_codes(projection.values), projection.scales.to(call.x.dtype)]
        if weight is call.gate_up:
            pair = [common.in_vllm_order(tensor, call) for tensor in pair]
        codes, factors = (tensor.mT.contiguous() for tensor in pair)  # GPTQ's layout
        values.append(_vllm("_custom_ops").gptq_marlin_moe_repack(codes, depth, rows, bits))
        scales.append(permute(factors, depth, rows, projection.block[1] or -1))
    return _Repacked(*values, *scales)


def _mxfp4(call: Call) -> _Repacked:
    """vLLM pads H to a multiple of 256, and I to one of 128."""
    gate_up, down = call.experts.gate_up, call.experts.down
    assert gate_up.scales is not None and down.scales is not None
    hidden, inner = -down.shape[1] % 256, -down.shape[2] % 128
    parts = 1 + call.experts.activation.gated
    padded = []
    for first, second, weights_each, fill in (
        (gate_up.values, down.values, 2, 0),
        (gate_up.scales, down.scales, _MXFP4_GROUP, _PADDING_SCALE),
    ):
        first = first.unflatten(1, (parts, -1))
        first = F.pad(first, (0, hidden // weights_each, 0, inner), value=fill).flatten(1, 2)
        second = F.pad(second, (0, inner // weights_each, 0, hidden), value=fill)
        padded += [common.in_vllm_order(first, call), second]
    prepare = vllm_module("quantization.utils.marlin_utils_fp4").prepare_moe_mxfp4_layer_for_marlin
    layer = SimpleNamespace(params_dtype=torch.bfloat16)
    return _Repacked(*prepare(layer, *padded, None, None)[:4])
