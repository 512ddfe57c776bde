"""A Hugging Face config as `MoELayer`'s keyword arguments.

Configs are read by field, so an architecture that nobody listed works if its fields are ordinary.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from moe.activations import CLAMP_LIMIT
from moe.hf.config.fields import Fields
from moe.hf.source import load_config

_Layer = TypeVar("_Layer")
_Found = Mapping[str, Any]  # the keywords read so far
_Reader = Callable[[Fields, _Found], Any]

_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu2": "relu2"}
_SCORING = ("scoring_func", "score_function", "score_func", "expert_selection_fn")
_SCALING = ("routed_scaling_factor", "moe_routed_scaling_factor", "router_scaling_factor")
_SHARED_WIDTH = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
)
_SHARED_COUNT = (
    "n_shared_experts",
    "num_shared_experts",
    "num_shared_expert",
    "moe_num_shared_experts",
)


def from_config(cls: Callable[..., _Layer], config: Any, **overrides: Any) -> _Layer:
    """A layer with random weights. `layer=` is needed only if the layers differ."""
    return cls(**read_config(config, **overrides))


def read_config(source: Any, layer: int | None = None, **overrides: Any) -> dict[str, Any]:
    """`MoELayer`'s keywords, from a dict, a config object, a config.json, its folder or a hub id.

    An override is taken as given, and the fields behind it are not read.
    """
    fields = Fields(load_config(source), layer)
    if feature := _unsupported(fields):
        raise ValueError(
            f"{fields.model_type} has {feature}, which MoELayer lacks: run it in transformers "
            'with moe.register_transformers() and experts_implementation="moe"'
        )
    return _read(_SIZES | _RULES, fields, overrides)


def read_sizes(source: Any, layer: int | None = None, **overrides: Any) -> dict[str, Any]:
    """The five keywords that decide the experts' GEMMs, whatever the router may be."""
    return _read(_SIZES, Fields(load_config(source), layer), overrides)


def _read(readers: Mapping[str, _Reader], fields: Fields, overrides: _Found) -> dict[str, Any]:
    found = dict(overrides)
    for keyword, reader in readers.items():
        if keyword not in found:
            fixed = fields.family.fixed
            found[keyword] = fixed[keyword] if keyword in fixed else reader(fields, found)
    return found


def _unsupported(fields: Fields) -> str:
    if fields.has("moe_latent_size"):
        return "a latent projection around its experts (moe_latent_size)"
    averaged = fields.values.get("shared_expert_combination_strategy") == "average"
    if averaged and fields.values.get("num_shared_experts"):
        return "shared experts that are averaged in (shared_expert_combination_strategy)"
    if fields.values.get("moe_router_logit_softcapping"):
        return "capped router logits (moe_router_logit_softcapping)"
    limit = fields.values.get("swiglu_limit", CLAMP_LIMIT.value)
    if fields.family.fixed.get("activation") == "swiglu_clamped" and limit != CLAMP_LIMIT.value:
        return f"an activation clamped at swiglu_limit={limit}"
    return fields.family.unsupported


def _hidden_size(fields: Fields, found: _Found) -> int:
    latent = fields.has("moe_latent_size")
    return fields.count("hidden_size", "moe_latent_size" if latent else "hidden_size")


def _intermediate_size(fields: Fields, found: _Found) -> int:
    names = ("moe_intermediate_size", "expert_intermediate_size", "moe_ffn_hidden_size")
    dense = fields.family.dense_width or fields.has("first_k_dense_replace", "mlp_only_layers")
    if dense or fields.has(*names):
        return fields.count("intermediate_size", *names)
    return fields.count("intermediate_size", names[0], "intermediate_size")


def _num_experts(fields: Fields, found: _Found) -> int:
    names = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return fields.count("num_experts", *names)


def _top_k(fields: Fields, found: _Found) -> int:
    names = ("experts_per_token", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts")
    return fields.count("top_k", "num_experts_per_tok", *names)


def _activation(fields: Fields, found: _Found) -> str:
    names = ["mlp_hidden_act"] if fields.has("mlp_hidden_act") else ["hidden_act"]
    name = fields.get("activation", *names, "hidden_activation", default="silu")
    if fields.has("swiglu_limit"):
        name = f"{name} with swiglu_limit={fields.values['swiglu_limit']}"
    if name not in _ACTIVATIONS:
        raise ValueError(
            f"the config's activation is {name}, which MoELayer lacks: if swiglu, geglu, relu2 or "
            "swiglu_clamped will do, pass it as activation="
        )
    return _ACTIVATIONS[name]


def _scoring(fields: Fields, found: _Found) -> str:
    # DeepSeek's fields are used with both functions, and some configs leave out which.
    if not fields.has(*_SCORING) and fields.has("n_group", "topk_method", *_SCALING):
        raise ValueError(
            f"the config of {fields.model_type} does not say how experts are scored: pass "
            'scoring="softmax" or "sigmoid", and selection_bias=True if its router has one'
        )
    name = fields.get("scoring", *_SCORING, default="softmax")
    if name not in ("softmax", "sigmoid"):
        raise ValueError(
            f"the config scores experts by {name!r}, which MoELayer lacks: if softmax or sigmoid "
            "will do, pass it as scoring="
        )
    return name


def _selection_bias(fields: Fields, found: _Found) -> bool:
    names = ("use_routing_bias", "use_expert_bias", "moe_router_enable_expert_bias")
    usual = fields.values.get("topk_method") == "noaux_tc"
    return bool(fields.get("selection_bias", *names, default=usual))


def _num_groups(fields: Fields, found: _Found) -> int:
    if fields.values.get("topk_method") == "greedy":
        return 1
    return fields.count("num_groups", "n_group", "num_expert_group", default=1) or 1


def _top_groups(fields: Fields, found: _Found) -> int:
    return fields.count("top_groups", "topk_group") if found["num_groups"] > 1 else 1


def _shared_size(fields: Fields, found: _Found) -> int:
    keyword = "shared_intermediate_size"
    if not fields.values.get("use_mixed_mlp_moe", True):
        return 0
    if fields.has(*_SHARED_WIDTH):
        return fields.count(keyword, *_SHARED_WIDTH, default=0)
    return fields.count(keyword, *_SHARED_COUNT, default=0) * found["intermediate_size"]


def _shared_gate(fields: Fields, found: _Found) -> bool:
    """Qwen names the width so, and gates the expert."""
    return fields.has("shared_expert_intermediate_size") and found["shared_intermediate_size"] > 0


def _setting(keyword: str, default: Any, *names: str) -> dict[str, _Reader]:
    """A keyword that is one field's value, or that only a family or an override can set."""

    def read(fields: Fields, found: _Found) -> Any:
        value = fields.get(keyword, *names, default=default)
        if names and not isinstance(value, int | float):
            raise ValueError(f"the config has {names[0]}={value!r}: pass {keyword}=")
        return value if default is None else type(default)(value)

    return {keyword: read}


_SIZES: dict[str, _Reader] = {
    "num_experts": _num_experts,
    "hidden_size": _hidden_size,
    "intermediate_size": _intermediate_size,
    "top_k": _top_k,
    "activation": _activation,
}
_RULES: dict[str, _Reader] = {
    "scoring": _scoring,
    "selection_bias": _selection_bias,
    "num_groups": _num_groups,
    "top_groups": _top_groups,
    "shared_intermediate_size": _shared_size,
    "shared_gate": _shared_gate,
    **_setting("renormalize", True, "norm_topk_prob", "moe_renormalize", "route_norm"),
    **_setting("routed_scaling_factor", 1.0, *_SCALING, "route_scale"),
    **_setting("router_jitter", 0.0, "router_jitter_noise"),
    **_setting("weight_on_input", False, "moe_apply_router_weight_on_input"),
    **_setting("router_bias", False),
    **_setting("router_dtype", None),
    **_setting("expert_bias", False),
}
