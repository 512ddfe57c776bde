"""The helpers that vLLM's back ends share."""

from typing import Any

import torch
from torch import Tensor

from moe.tables.server_names import VLLM
from tuner.config.job import Job
from tuner.peers.base import interleave, require_package
from tuner.peers.common import import_from
from tuner.peers.vllm import VLLM_ACTIVATIONS, load
from tuner.workload.batches import Batch, Call


def vllm_module(name: str, *names: str) -> Any:
    """A module under vLLM's `model_executor.layers`, checked to have `names`."""
    require_package(VLLM.package, VLLM.title)
    load()
    return import_from(VLLM, f"model_executor.layers.{name}", *names)


def vllm_activation(job: Job) -> Any:
    return getattr(vllm_module("fused_moe").MoEActivation, VLLM_ACTIVATIONS[job.activation])


def in_vllm_order(rows: Tensor, call: Call) -> Tensor:
    """One of gate_up's tensors, with its rows as vLLM's kernel for the activation takes them."""
    return interleave(rows) if call.experts.activation.name == "swiglu_clamped" else rows


def expert_map(batch: Batch) -> Tensor | None:
    """Each expert's number on this rank, or -1. None if the rank has them all."""
    local, total = batch.shape.num_experts, batch.shape.total_experts
    numbers = torch.arange(total, dtype=torch.int32, device=batch.calls[0].x.device)
    return numbers.where(numbers < local, -1) if local < total else None


def unsigned_codes(values: Tensor) -> Tensor:
    """A copy of quantised values, as 32-bit words. The kernels take int8 with 128 added."""
    return (values.view(torch.uint8) ^ (128 if values.dtype == torch.int8 else 0)).view(torch.int32)
