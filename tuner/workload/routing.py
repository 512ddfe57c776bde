"""Which experts the tokens of a workload choose."""

import os
from pathlib import Path

import torch
from torch import Tensor

from moe.inputs import Routing
from moe.tables.files import user_path
from moe.tiles.shape import Shape
from tuner.errors import TunerError
from tuner.workload.recorded import read_ids

# The deviation of a bias that each expert's logits share. The logits' own is 1.
_SKEW = {"uniform": 0.0, "skewed": 1.0}


def draw_routing(kind: str, shape: Shape, tokens: int, generator: torch.Generator) -> Routing:
    """int32 ids over the experts of all ranks, and fp32 weights. This rank's experts come first."""
    device = generator.device

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device)

    if kind in _SKEW:
        logits = normal(tokens, shape.total_experts) + _SKEW[kind] * normal(shape.total_experts)
        logits, ids = logits.topk(shape.top_k)
    else:  # Neighbouring tokens tend to agree, so they stay together.
        recorded = _read(kind, shape)
        first = int(torch.randint(len(recorded), (), generator=generator, device=device))
        ids = recorded[torch.arange(first, first + tokens) % len(recorded)].to(device)
        logits = normal(tokens, shape.top_k)
    return Routing(ids.int().contiguous(), logits.softmax(-1))


def check_routing(kind: str, shape: Shape) -> None:
    if kind not in _SKEW:
        _read(kind, shape)


def routing_identity(kind: str, shape: Shape) -> str:
    """The routing's name, which changes with a file's content."""
    if kind in _SKEW:
        return kind
    ids = _read(kind, shape).flatten()
    checksum = int(((ids + 2) * (torch.arange(len(ids)) % 65521 + 1)).sum()) % 2**32
    return f"{Path(kind).name}:{checksum:08x}"


def _read(kind: str, shape: Shape) -> Tensor:
    path = user_path(kind)
    if not os.path.isfile(path):  # noqa: PTH113 (it never raises)
        raise TunerError(f"routing={kind}: use uniform, skewed, or a file of top-k ids")
    try:
        ids = read_ids(path)
    except ValueError as error:
        raise TunerError(f"routing={kind}: cannot read top-k ids from it: {error}") from error
    if ids.dim() < 2 or ids.shape[-1] != shape.top_k or ids.numel() == 0:
        raise TunerError(
            f"routing={kind} has shape {list(ids.shape)}: save [tokens, {shape.top_k}], with one "
            "token a row and no other column"
        )
    if (largest := int(ids.max())) >= shape.total_experts:
        raise TunerError(
            f"routing={kind} names expert {largest}, and this model's ids end at "
            f"{shape.total_experts - 1}: count from 0, and record on the same model"
        )
    if largest < 0:
        raise TunerError(f"routing={kind} names no expert, only empty slots: record real tokens")
    return ids.reshape(-1, shape.top_k)
