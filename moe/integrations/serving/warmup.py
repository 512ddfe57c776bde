"""Compiles a layer's kernels as the model loads, before the KV cache takes the free memory."""

from collections.abc import Hashable
from logging import Logger
from typing import Any

import torch
from torch import Tensor

from moe.formats.weight import QuantizedWeight
from moe.functional import gather_experts, warmup_experts
from moe.tables.lookup import table_paths
from moe.tiles.gpu import Gpu

_LAYOUT = ("gate_up", "down", "activation", "total_experts", "interleaved")
_warmed: set[Hashable] = set()  # A model's layers share their kernels.


def warm_up(
    arguments: dict[str, Any], top_k: int, dtype: torch.dtype, max_tokens: int | None, log: Logger
) -> None:
    """Compile for `fused_experts(x, topk_ids=..., topk_weights=..., **arguments)`.

    `x` has `dtype` and up to `max_tokens` rows, the ids are int32 and their weights are fp32.
    """
    experts = gather_experts(**{name: arguments[name] for name in _LAYOUT if name in arguments})
    shape, device = experts.shape(top_k), experts.down.values.device
    key = shape, device, dtype, max_tokens, *((name, _kind(it)) for name, it in arguments.items())
    if key in _warmed:
        return
    x = torch.empty(1, shape.hidden_size, dtype=dtype, device="meta")
    ids = torch.empty(1, top_k, dtype=torch.int32, device="meta")
    count = warmup_experts(
        x, topk_ids=ids, topk_weights=ids.float(), max_tokens=max_tokens, **arguments
    )
    tables = ", ".join(map(str, table_paths(shape, Gpu.of(device)))) or "the cost model"
    log.info("moe compiled %d %s kernels, with tiles from %s", count, shape.format, tables)
    _warmed.add(key)


def _kind(argument: Any) -> Hashable:
    """The properties of an argument that decide which kernels are compiled."""
    if isinstance(argument, QuantizedWeight):
        return tuple((name, _kind(tensor)) for name, tensor in argument.tensors().items())
    return (argument.dtype, argument.shape) if isinstance(argument, Tensor) else argument
