"""What calling any of the back ends takes."""

from collections.abc import Callable, Collection
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from moe.tables.server_names import VLLM
from tuner.config.job import Job
from tuner.peers.common import import_from
from tuner.peers.vllm import VLLM_ACTIVATIONS, load
from tuner.timing import Run
from tuner.workload.batches import Batch, Call

Entries = dict[str, Run]  # ways of doing the work, by label; the likely best comes first
_Weights = TypeVar("_Weights")

_converted: WeakIdKeyDictionary = WeakIdKeyDictionary()


class NotApplicableError(ValueError):
    """A peer is not installed, or has no path for the work."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotApplicableError(reason)


def require_package(package: str, title: str) -> None:
    require(find_spec(package) is not None, f"{title} is not installed")


def require_layer(
    job: Job, formats: Collection[str], activations: Collection[str], bias: bool = False
) -> None:
    require(job.format in formats, f"it is raced in {', '.join(formats)}")
    require(job.activation in activations, f"it is raced with {', '.join(activations)}")
    require(bias or not job.layer.get("expert_bias"), "it is raced without expert biases")


def vllm_module(name: str, *names: str) -> Any:
    """A module under vLLM's `model_executor.layers`, checked to have `names`."""
    require_package(VLLM.package, VLLM.title)
    load()
    return import_from(VLLM, f"model_executor.layers.{name}", *names)


def vllm_activation(job: Job) -> Any:
    return getattr(vllm_module("fused_moe").MoEActivation, VLLM_ACTIVATIONS[job.activation])


def converted(batch: Batch, convert: Callable[[Call], _Weights]) -> list[_Weights]:
    """Each call's weights in a peer's layout, which is made once and lives as long as they do."""
    found = []
    for call in batch.calls:
        layouts = _converted.setdefault(call.gate_up, {})
        if convert not in layouts:
            layouts[convert] = convert(call)
        found.append(layouts[convert])
    return found


def interleave(rows: Tensor) -> Tensor:
    """[E, 2I, ...] with gate rows first -> gate and up rows in turns."""
    return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()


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
