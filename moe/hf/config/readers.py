"""How each of `MoELayer`'s keywords follows from a config's fields."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from moe.hf.config import names
from moe.hf.config.activation import is_gated, read_activation, read_shared_activation
from moe.hf.config.fields import Fields
from moe.reference import SCORINGS

MAX_EXPERTS = 2**16

Found = Mapping[str, Any]  # the keywords read so far
Reader = Callable[[Fields, Found], Any]

_ROUTER_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("", "bfloat16", "bf16", "float16", "fp16"), None),
}


def _hidden_size(fields: Fields, found: Found) -> int:
    return fields.count("hidden_size", "hidden_size", "d_model")


def experts_hidden_size(fields: Fields, found: Found) -> int:
    return fields.count("hidden_size", *names.LATENT, default=0) or _hidden_size(fields, found)


def _intermediate_size(fields: Fields, found: Found) -> int:
    dense = fields.family.dense_width or fields.has("first_k_dense_replace", "mlp_only_layers")
    if dense or fields.has(*names.WIDTH):
        return fields.count("intermediate_size", *names.WIDTH)
    return fields.count("intermediate_size", names.WIDTH[0], "intermediate_size")


def _num_experts(fields: Fields, found: Found) -> int:
    if not fields.flag("num_experts", *names.SWITCHES, default=True):
        raise ValueError(
            f"{fields.model_type} has {next(filter(fields.has, names.SWITCHES))}=false, so no "
            "experts: use a Mixture-of-Experts model, or pass num_experts="
        )
    if (count := fields.count("num_experts", *names.EXPERTS)) > MAX_EXPERTS:
        raise ValueError(f"the config has {count} experts: pass num_experts= up to {MAX_EXPERTS}")
    return count


def any_activation(fields: Fields, found: Found) -> str:
    try:
        return read_activation(fields)
    except ValueError:
        return "swiglu" if is_gated(fields) else "relu2"


def _scoring(fields: Fields, found: Found) -> str:
    if fields.has("moe_router_use_sigmoid") and not any(map(fields.gives, names.SCORING)):
        return "sigmoid" if fields.flag("scoring", "moe_router_use_sigmoid") else "softmax"
    # DeepSeek's fields are used with both functions, and some configs leave out which.
    hints = "n_group", "topk_method", *names.SCALING, *names.SELECTION_BIAS
    if not fields.has(*names.SCORING) and (fields.foreign or fields.has(*hints)):
        hint = next(filter(fields.has, hints), None)
        raise ValueError(
            f"the config of {fields.model_type} {f'has {hint}, but ' if hint else ''}does not say "
            'how experts are scored: pass scoring="softmax" or "sigmoid", and selection_bias=True '
            "if its router has one"
        )
    name = fields.text("scoring", *names.SCORING, default="softmax")
    if name not in SCORINGS:
        raise ValueError(
            f"the config has {next(filter(fields.has, names.SCORING))}={reprlib.repr(name)}, which "
            f"MoELayer lacks: if one of {', '.join(SCORINGS)} will do, pass it as scoring="
        )
    return name


def _selection_bias(fields: Fields, found: Found) -> bool:
    method = fields.text("selection_bias", "topk_method", default="greedy")
    if method not in ("greedy", "group_limited_greedy", "noaux_tc"):
        raise ValueError(
            f"the config has topk_method={reprlib.repr(method)}, which is not understood: pass "
            "selection_bias= to say whether a bias guides the choice"
        )
    if found["top_groups"] < found["num_groups"]:
        if fields.family.zero_bias:
            return True
        if fields.foreign and not fields.has("topk_method", *names.SELECTION_BIAS):
            raise ValueError(
                f"the config of {fields.model_type} does not say how groups of experts are ranked: "
                "pass selection_bias=True for the sum of their two best scores, as in DeepSeek-V3, "
                "or False for their best score"
            )
    return fields.flag("selection_bias", *names.SELECTION_BIAS, default=method == "noaux_tc")


def _renormalize(fields: Fields, found: Found) -> bool:
    if fields.family.softmax_of_picks and found["scoring"] == "softmax":
        return True
    if fields.foreign and not fields.has(*names.RENORMALIZE):
        raise ValueError(
            f"the config of {fields.model_type} has no norm_topk_prob, and the family is not "
            "listed: pass renormalize=True if a token's top-k weights are divided by their sum, "
            "and False if not"
        )
    return fields.flag("renormalize", *names.RENORMALIZE, default=True)


def _num_groups(fields: Fields, found: Found) -> int:
    greedy = str(fields.values.get("topk_method")).lower() == "greedy"
    if greedy or not fields.flag("num_groups", "use_grouped_topk", default=True):
        return 1
    return fields.count("num_groups", *names.GROUPS, default=1) or 1


def _top_groups(fields: Fields, found: Found) -> int:
    return fields.count("top_groups", "topk_group") if found["num_groups"] > 1 else 1


def _router_dtype(fields: Fields, found: Found) -> torch.dtype | None:
    name = fields.text("router_dtype", *names.ROUTER_DTYPE).removeprefix("torch.")
    if name not in _ROUTER_DTYPES:
        field = next(filter(fields.has, names.ROUTER_DTYPE))
        raise ValueError(f"the config has {field}={reprlib.repr(name)}: pass router_dtype=")
    return torch.float32 if fields.flag("router_dtype", "need_fp32_gate") else _ROUTER_DTYPES[name]


def _shared_size(fields: Fields, found: Found) -> int:
    keyword, inner = "shared_intermediate_size", found["intermediate_size"]
    if not fields.flag(keyword, "use_mixed_mlp_moe", default=True):
        return 0
    if not fields.has(*names.SHARED_WIDTH):
        width = fields.count(keyword, *names.SHARED_COUNT, default=0) * inner
    else:
        width = fields.count(keyword, *names.SHARED_WIDTH, default=0)
        count = fields.count(keyword, *names.SHARED_COUNT, default=1)
        if count != 1 and width not in (0, count * inner):
            raise ValueError(
                f"the config has {next(filter(fields.has, names.SHARED_COUNT))}={count} and a "
                f"shared width of {width}, for each or for all: pass {keyword}= for all"
            )
    strategy = fields.text(keyword, "shared_expert_combination_strategy", default="sum")
    if width and strategy != "sum":
        raise ValueError(
            f"the config has shared_expert_combination_strategy={reprlib.repr(strategy)}, but "
            f"MoELayer adds them: pass {keyword}=, with routed_scaling_factor=0.5 and "
            "shared_scaling_factor=0.5 for an average"
        )
    return width


def _shared_gate(fields: Fields, found: Found) -> bool:
    """Qwen names the width so, and gates the expert."""
    return fields.has("shared_expert_intermediate_size") and found["shared_intermediate_size"] > 0


def _shared_activation(fields: Fields, found: Found) -> str | None:
    shared = found["shared_intermediate_size"]
    return read_shared_activation(fields, found["activation"]) if shared else None


def _latent_norm_eps(fields: Fields, found: Found) -> float | None:
    if found["latent_size"] and fields.flag("latent_norm_eps", "latent_moe_use_norm"):
        return fields.number("latent_norm_eps", "rms_norm_eps", default=1e-5)
    return None


def _dense_bias(keyword: str, size: str) -> dict[str, Reader]:
    """`mlp_bias` is the dense matrices': transformers gives no routed expert a bias by it."""
    return {keyword: lambda fields, found: bool(found[size]) and fields.flag(keyword, "mlp_bias")}


def _plain(keyword: str, read: Callable[..., Any], **default: Any) -> dict[str, Reader]:
    """A keyword that is its fields' value, or that only a family or an override can set."""
    return {
        keyword: lambda fields, _: read(fields, keyword, *names.BEHIND.get(keyword, ()), **default)
    }


SIZES: dict[str, Reader] = {
    "num_experts": _num_experts,
    "hidden_size": _hidden_size,
    "intermediate_size": _intermediate_size,
    **_plain("top_k", Fields.count),
    "activation": lambda fields, found: read_activation(fields),
}
_RULES: dict[str, Reader] = {
    "num_groups": _num_groups,
    "top_groups": _top_groups,
    "scoring": _scoring,
    "selection_bias": _selection_bias,
    "shared_intermediate_size": _shared_size,
    "shared_gate": _shared_gate,
    "router_dtype": _router_dtype,
    "renormalize": _renormalize,
    **_plain("routed_scaling_factor", Fields.number, default=1.0),
    **_plain("router_jitter", Fields.number),
    **_plain("weight_on_input", Fields.flag),
    **_plain("router_bias", Fields.flag),
    **_plain("expert_bias", Fields.flag),
}
# These are left out unless they are set.
RARE: dict[str, Reader] = {
    **_plain("latent_size", Fields.count, default=0),
    "latent_norm_eps": _latent_norm_eps,
    **_dense_bias("latent_bias", "latent_size"),
    **_dense_bias("shared_bias", "shared_intermediate_size"),
    "shared_activation": _shared_activation,
    **_plain("router_softcap", Fields.number),
}
ALL = SIZES | _RULES | RARE
