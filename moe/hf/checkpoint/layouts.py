"""Where a checkpoint keeps one MoE block's tensors. The names decide, not the architecture."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from moe.activations import get_activation
from moe.hf.checkpoint.tensors import Checkpoint
from moe.hf.config.families import Family

_ROUTERS = tuple(
    f"{name}.weight" for name in ("gate", "router", "gate.wg", "router.layer", "router.gate")
)
_BLOCKS = "mlp|block_sparse_moe|feed_forward|mixer|ffn|moe"
_BLOCK = rf"(.*?\blayers\.%d\.(?:{_BLOCKS})\.)({'|'.join(_ROUTERS)})"
_SIDE_MODELS = re.compile(r"\b(mtp|talker|visual|vision_\w+)\.")
_SHARED = ("shared_experts.", "shared_expert.", "shared_mlp.")
_SHARED_BESIDE = ("shared_mlp.", "share_expert.")  # outside the block, in Granite and Step

# By MoELayer's keyword: its parameter, and that one's names in checkpoints.
_OPTIONAL = {
    "router_bias": ("router.bias", ("router.bias", "gate.bias")),
    "selection_bias": (
        "router.selection_bias",
        (
            *("gate.e_score_correction_bias", "experts.e_score_correction_bias"),
            *("e_score_correction_bias", "expert_bias", "gate.expert_bias", "router_bias"),
        ),
    ),
    "shared_gate": ("shared.gate", ("shared_expert_gate.weight",)),
    "latent_norm_eps": ("latent.norm", ("routed_expert_norm.weight",)),
}
_LATENT = {
    "latent.down": ("fc1_latent_proj", "routed_expert_down_proj"),
    "latent.up": ("fc2_latent_proj", "routed_expert_up_proj"),
}
# The names of an expert's gate and up matrices, with the rows that each holds, and of its down.
_NAMINGS = (
    ({"gate_proj": "gate", "up_proj": "up"}, "down_proj"),
    ({"w1": "gate", "w3": "up"}, "w2"),
    ({"linear_gate": "gate", "up_proj": "up"}, "down_proj"),  # HY-V4, as transformers saves it
    ({"gate_up_proj": "gate up"}, "down_proj"),
    ({"gate_and_up_proj": "up gate"}, "down_proj"),
    ({"input_linear": "gate up"}, "output_linear"),
)
_UNGATED_NAMINGS = (({"up_proj": "up"}, "down_proj"),)
_PART_NAMES = (
    *("weight", "bias", "weight_scale", "input_scale", "weight_scale_2", "weight_global_scale"),
    *("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("qweight", "qzeros", "scales", "g_idx", "blocks"),
)
# What follows a matrix's name, and the part that it is.
_PARTS = {separator + name: name for separator in "._" for name in _PART_NAMES} | {
    "": "weight",
    ".weight_scale_inv": "weight_scale",
    "_scale_inv": "weight_scale",
    ".scale": "weight_scale",
    "_scale": "weight_scale",
    ".input_global_scale": "input_scale",
    ".activation_scale": "input_scale",
    "_activation_scale": "input_scale",
}


@dataclass(frozen=True)
class StoredMatrix:
    """Where the checkpoint keeps one of an expert's matrices."""

    name: str
    parts: Mapping[str, str]  # tensor names
    holds: tuple[str, ...]  # the runs of rows, in order: "gate", "up" or "down"
    expert: int | None = None  # its index, if the tensors stack all experts
    transposed: bool = False


Expert = tuple[StoredMatrix, ...]  # The last one is down.


@dataclass(frozen=True)
class StoredLayer:
    parameters: Mapping[str, str]  # the tensors that every rank holds whole, by MoELayer's names
    experts: list[Expert]
    shared: Expert | None
    latent: Mapping[str, StoredMatrix]  # by MoELayer's names


def find_block(names: Iterable[str], layer: int) -> str:
    """The prefix of the layer's MoE block, such as `model.layers.3.mlp.`."""
    pattern = re.compile(_BLOCK % layer)
    found = sorted({match[1] for name in names if (match := pattern.fullmatch(name))})
    found = [prefix for prefix in found if not _SIDE_MODELS.search(prefix)] or found
    if len(found) != 1:
        raise ValueError(
            f"the checkpoint has {' and '.join(found) or 'no router'} for layer={layer}: pass a "
            "layer that has experts, or name its block, as in prefix='model.layers.3.mlp'"
        )
    return found[0]


def find_layout(
    checkpoint: Checkpoint, prefix: str, keywords: Mapping[str, Any], family: Family
) -> StoredLayer:
    names = checkpoint.files
    parameters = {"router.weight": _first(names, prefix, _ROUTERS, "prefix= or layer=")}
    for keyword, (parameter, choices) in _OPTIONAL.items():
        if not keywords.get(keyword) or (keyword == "selection_bias" and family.zero_bias):
            continue
        if keyword == "selection_bias":
            choices += family.selection_bias_names
        off = None if keyword == "latent_norm_eps" else False
        parameters[parameter] = _first(names, prefix, choices, f"{keyword}={off}")
    gated, shared = get_activation(keywords["activation"]).gated, None
    if keywords["shared_intermediate_size"]:
        shared = _expert(names, _shared_places(prefix), gated, "shared_intermediate_size=0")
    latent = {}
    for parameter, choices in _LATENT.items() if keywords.get("latent_size") else ():
        found = [prefix + name for name in choices if _parts(names, prefix + name)]
        if not found:
            raise ValueError(f"the checkpoint has no {prefix}{choices[0]}: pass latent_size=0")
        latent[parameter] = StoredMatrix(found[0], _parts(names, found[0]), ("down",))
    return StoredLayer(parameters, _routed(checkpoint, prefix, keywords, gated), shared, latent)


def check_nothing_is_left(
    layout: StoredLayer, names: Iterable[str], prefix: str, overridden: Iterable[str]
) -> None:
    """Account for every tensor of the block, since one left over would be a silent error."""
    used = set(layout.parameters.values())
    for matrices in (*layout.experts, layout.shared or (), layout.latent.values()):
        used.update(name for matrix in matrices for name in matrix.parts.values())
    owners = {key: [prefix + name for name in choices] for key, (_, choices) in _OPTIONAL.items()}
    owners["shared_intermediate_size"] = _shared_places(prefix) + owners["shared_gate"]
    owners["latent_size"] = [prefix + name for choices in _LATENT.values() for name in choices]
    places = (prefix, *_shared_places(prefix))
    for name in sorted(name for name in names if name.startswith(places) and name not in used):
        keywords = [key for key, starts in owners.items() if name.startswith(tuple(starts))]
        if set(overridden).isdisjoint(keywords):  # An override may drop a part on purpose.
            remedy = f"pass {keywords[0]}=" if keywords else "check num_experts= and activation="
            raise ValueError(
                f"the checkpoint has {name}, which its config does not account for: {remedy}, "
                "unless this block does something that MoELayer cannot"
            )


def _shared_places(prefix: str) -> list[str]:
    parent = prefix.rsplit(".", 2)[0]
    return [*(prefix + name for name in _SHARED), *(f"{parent}.{name}" for name in _SHARED_BESIDE)]


def _routed(
    checkpoint: Checkpoint, prefix: str, keywords: Mapping[str, Any], gated: bool
) -> list[Expert]:
    names, indices = checkpoint.files, range(keywords["num_experts"])
    remedy = "the right num_experts= and activation="
    if any(name.startswith(f"{prefix}experts.0.") for name in names):
        return [_expert(names, [f"{prefix}experts.{e}."], gated, remedy) for e in indices]
    stack = _expert(names, [f"{prefix}experts.", prefix], gated, remedy)
    # One matrix may be square, but gate_up and down never both are.
    hidden = keywords.get("latent_size") or keywords["hidden_size"]
    inner = keywords["intermediate_size"]
    upright = [(inner * len(matrix.holds), hidden) for matrix in stack[:-1]] + [(hidden, inner)]
    shapes = [checkpoint.shape(m.parts["weight"])[1:] for m in stack if "weight" in m.parts]
    transposed = any(
        shapes == [(depth // packing, rows) for rows, depth in upright]
        and shapes != [(rows, depth // packing) for rows, depth in upright]
        for packing in (1, 2)
    )
    return [tuple(replace(m, expert=e, transposed=transposed) for m in stack) for e in indices]


def _expert(names: Mapping[str, str], places: list[str], gated: bool, remedy: str) -> Expert:
    for place in places:
        for first, down in _NAMINGS if gated else _UNGATED_NAMINGS:
            matrices = tuple(
                StoredMatrix(place + name, _parts(names, place + name), tuple(holds.split()))
                for name, holds in (*first.items(), (down, "down"))
            )
            if all(matrix.parts for matrix in matrices):
                return matrices
    raise ValueError(
        f"the checkpoint has no {'gate, ' * gated}up and down matrices under {places[0]}: check "
        f"that it is whole, or pass {remedy}"
    )


def _parts(names: Mapping[str, str], matrix: str) -> dict[str, str]:
    return {part: matrix + ending for ending, part in _PARTS.items() if matrix + ending in names}


def _first(names: Mapping[str, str], prefix: str, choices: tuple[str, ...], remedy: str) -> str:
    for choice in choices:
        if prefix + choice in names:
            return prefix + choice
    raise ValueError(f"the checkpoint has no {prefix}{choices[0]}: pass {remedy}")
