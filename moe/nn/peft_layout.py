"""One layer's adapters as PEFT lays them out for transformers' experts, and back.

PEFT stacks all experts' factors: A is [E * r, depth], and B is [rows, r * E] with the expert
varying fastest. It nests one wrapper for each weight, so the first has `base_layer` in its keys.
Files made for transformers 4 have a pair of factors for each linear layer of each expert.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.inputs import LoRA

_LINEARS = (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"))
Shape = tuple[int, int, int]  # E, rows, depth


def weight_names(gated: bool) -> tuple[str, str]:
    return "gate_up_proj" if gated else "up_proj", "down_proj"


def to_peft(experts: str, gate_up: LoRA, down: LoRA) -> dict[str, Tensor]:
    """The tensors for the experts' module of that name."""
    tensors = {}
    for name, (a, b, _) in ((f"{experts}.base_layer", gate_up), (experts, down)):
        tensors[f"{name}.lora_A.weight"] = a.flatten(0, 1).contiguous()
        tensors[f"{name}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1).contiguous()
    return tensors


def from_peft(
    experts: str, tensors: dict[str, Tensor], config: Mapping[str, Any], shapes: tuple[Shape, Shape]
) -> tuple[LoRA | None, LoRA | None]:
    """The adapters of `gate_up` and `down`. What they are made of is removed from `tensors`."""
    gated = shapes[0][1] != shapes[1][2]
    paths = [f"{experts}.{name}" for name in weight_names(gated)]
    if f"{experts}.lora_A.weight" not in tensors:
        return _from_linears(experts, tensors, config, shapes, gated)
    keys: list[str | None] = [f"{experts}.base_layer", experts]
    if f"{keys[0]}.lora_A.weight" not in tensors:
        targets = config.get("target_parameters") or ()
        is_down = any(f".{paths[1]}".endswith(f".{target}") for target in targets)
        keys = [None, experts] if is_down else [experts, None]
    pairs = [key and _pop_pair(tensors, key) for key in keys]
    if any(pair and _is_swapped(pair, shape) for pair, shape in zip(pairs, shapes, strict=True)):
        unstack = _unstack_swapped
    else:
        unstack = _unstack
    gate_up, down = (
        _adapter(*unstack(*pair, shape[0]), shape, path, config) if pair else None
        for pair, shape, path in zip(pairs, shapes, paths, strict=True)
    )
    return gate_up, down


def widen(adapter: LoRA, rank: int, scale: float) -> LoRA:
    """The same change of the weights, at another scale and no lower a rank."""
    a, b, own = adapter
    more = rank - a.shape[1]
    b = b if own == scale else (b.float() * (own / scale)).to(b.dtype)
    return LoRA(F.pad(a, (0, 0, 0, more)), F.pad(b, (0, more)), scale)


def _pop_pair(tensors: dict[str, Tensor], key: str) -> tuple[Tensor, Tensor]:
    a, b = (tensors.pop(f"{key}.lora_{factor}.weight", None) for factor in "AB")
    if a is None or b is None or a.dim() != 2 or b.dim() != 2 or len(a) != b.shape[1]:
        raise ValueError(f"{key} lacks a matching lora_A and lora_B: save the adapters again")
    return a, b


def _is_swapped(pair: Any, shape: Shape) -> bool:
    """Older PEFT took every stack of experts for [E, depth, rows], so A and B traded places."""
    return (pair[0].shape[1], pair[1].shape[0]) == shape[1:] != shape[:0:-1]


def _unstack(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    if len(a) % experts:
        raise ValueError(
            f"an adapter's {len(a)} rows do not split over {experts} experts: load it into the "
            "model that it was trained on"
        )
    return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)


def _unstack_swapped(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    a, b = _unstack(a, b, experts)
    return b.mT, a.mT


def _adapter(a: Tensor, b: Tensor, shape: Shape, path: str, config: Mapping[str, Any]) -> LoRA:
    rank = _setting(config, "rank_pattern", "r", path)
    if (found := (len(a), b.shape[1], a.shape[2])) != shape or a.shape[1] != rank:
        raise ValueError(
            f"{path}'s adapter has rank {a.shape[1]} and fits weights {list(found)}, not rank "
            f"{rank} and {list(shape)}: load it into the model that it was trained on"
        )
    alpha = _setting(config, "alpha_pattern", "lora_alpha", path)
    return LoRA(a, b, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _setting(config: Mapping[str, Any], patterns: str, field: str, path: str) -> float:
    try:
        special = (config.get(patterns) or {}).items()
        matches = [value for key, value in special if re.fullmatch(rf"(.*\.)?({key})", path)]
    except (AttributeError, re.error) as error:
        raise ValueError(
            f"adapter_config.json has {patterns}={config[patterns]!r}: it must map regular "
            "expressions to numbers"
        ) from error
    value = matches[0] if matches else config.get(field)
    if type(value) not in (int, float) or not 0 < value < math.inf:  # type: ignore[operator]
        raise ValueError(f"adapter_config.json has {field}={value!r}: it must be a positive number")
    return value  # type: ignore[return-value]


def _from_linears(
    experts: str,
    tensors: dict[str, Tensor],
    config: Mapping[str, Any],
    shapes: tuple[Shape, Shape],
    gated: bool,
) -> tuple[LoRA | None, LoRA | None]:
    count, hidden, inner = shapes[1]

    def stacked(names: tuple[str, str], rows: int, depth: int) -> LoRA | None:
        name = next((n for n in names if f"{experts}.0.{n}.lora_A.weight" in tensors), None)
        if name is None:
            return None
        each = []
        for path in (f"{experts}.{expert}.{name}" for expert in range(count)):
            a, b = _pop_pair(tensors, path)
            each.append(_adapter(a[None], b[None], (1, rows, depth), path, config))
        rank, scale = max(one.a.shape[1] for one in each), each[0].scale
        a_parts, b_parts, _ = zip(*(widen(one, rank, scale) for one in each), strict=True)
        return LoRA(torch.cat(a_parts), torch.cat(b_parts), scale)

    up, down = stacked(_LINEARS[1], inner, hidden), stacked(_LINEARS[2], hidden, inner)
    if not gated:
        return up, down
    # One adapter of their ranks together, whose B is block diagonal.
    halves = [
        half._replace(b=F.pad(half.b, (0, 0, place * inner, inner - place * inner)))
        for place, half in enumerate((stacked(_LINEARS[0], inner, hidden), up))
        if half is not None
    ]
    if not halves:
        return None, down
    a_parts, b_parts, scales = zip(
        *(widen(half, half.a.shape[1], halves[0].scale) for half in halves), strict=True
    )
    return LoRA(torch.cat(a_parts, 1), torch.cat(b_parts, 2), scales[0]), down
