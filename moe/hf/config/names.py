"""The config fields behind each keyword, and the refusal of those that nothing reads."""

import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

# Fields that say one thing under several names. They must agree.
EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
TOP_K = (
    *("num_experts_per_tok", "experts_per_token", "num_experts_per_token"),
    *("moe_topk", "moe_top_k", "moe_k", "top_k_experts"),
)
WIDTH = (
    *("moe_intermediate_size", "expert_intermediate_size", "expert_hidden_dim"),
    *("moe_ffn_hidden_size", "expert_ffn_hidden_size"),
)
LATENT = ("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size")
ACTIVATION = ("hidden_act", "hidden_activation", "activation_function")
LIMIT = ("swiglu_limit", "swiglu_limits", "expert_swiglu_limit_list")
SHARED_LIMIT = ("swiglu_limits_shared", "share_expert_swiglu_limit_list")
SITU = ("activation_situ_beta", "activation_situ_linear_beta")
SCORING = (
    *("scoring_func", "score_function", "score_func", "expert_selection_fn"),
    *("moe_router_activation", "moe_router_activation_func"),
)
SCALING = (
    *("routed_scaling_factor", "moe_routed_scaling_factor", "router_scaling_factor"),
    *("moe_router_scaling_factor", "route_scale"),
)
RENORMALIZE = ("norm_topk_prob", "moe_renormalize", "route_norm", "norm_expert_weight")
SELECTION_BIAS = (
    *("use_routing_bias", "use_expert_bias"),
    *("moe_router_enable_expert_bias", "use_moe_router_bias"),
)
GROUPS = ("n_group", "num_expert_group")
SHARED_WIDTH = (
    *("shared_expert_intermediate_size", "shared_experts_intermediate_size"),
    *("moe_shared_expert_intermediate_size", "shared_intermediate_size"),
    *("share_expert_dim", "share_expert_dims"),
)
SHARED_COUNT = (
    *("n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts"),
)
ROUTER_DTYPE = ("moe_router_dtype", "router_dtype")
SWITCHES = ("enable_moe_block", "use_moe", "is_moe")

BEHIND: Mapping[str, tuple[str, ...]] = {
    "num_experts": (*EXPERTS, *SWITCHES),
    "top_k": TOP_K,
    "intermediate_size": WIDTH,
    "latent_size": LATENT,
    "latent_norm_eps": ("latent_moe_use_norm",),
    "activation": (*ACTIVATION, "mlp_hidden_act", *LIMIT, "swiglu_alpha", *SITU),
    "shared_activation": SHARED_LIMIT,
    "scoring": (*SCORING, "moe_router_use_sigmoid"),
    "selection_bias": (*SELECTION_BIAS, "topk_method"),
    "num_groups": (*GROUPS, "use_grouped_topk"),
    "top_groups": ("topk_group",),
    "shared_intermediate_size": (
        *(*SHARED_WIDTH, *SHARED_COUNT),
        *("use_mixed_mlp_moe", "shared_expert_combination_strategy"),
    ),
    "renormalize": RENORMALIZE,
    "routed_scaling_factor": SCALING,
    "router_jitter": ("router_jitter_noise",),
    "router_softcap": ("moe_router_logit_softcapping",),
    "router_bias": ("router_bias",),
    "router_dtype": (*ROUTER_DTYPE, "need_fp32_gate"),
    "weight_on_input": ("moe_apply_router_weight_on_input",),
}
_READ = {name for names in BEHIND.values() for name in names}

# They concern speed, storage, sampling or rounding, and not what the block computes.
_HARMLESS = {
    *("output_router_logits", "moe_shared_expert_overlap", "enable_moe_fp32_combine"),
    *("moe_impl", "expert_dtype", "top_k", "output_gate_type"),
}
# They change nothing at this value.
_NEUTRAL: Mapping[str, Any] = {
    "moe_drop_tokens": False,
    "moe_random_routing_dropped_token": False,
    "group_limited_greedy": False,
    "moe_every_n_layer": 1,
    "moe_layer_offset": 0,
    "zero_expert_num": 0,
}
# A field is judged by the words of its name.
_OF_EXPERTS = re.compile(r"moe|experts?|routers?|routed?|routing|swiglu")
_PERHAPS = re.compile(r"act|activation|gate|gating|glu|topk|scoring|score|shared?|clamp|capacity")
_OF_OTHER_PARTS = re.compile(
    r"attn|attention|index|indexer|mamba|ssm|kv|qkv?|mla|kda|conv|heads?|embeddings"
    r"|vision|image|audio|projector"
)
_OF_NO_OUTPUT = re.compile(r"mtp|aux|loss|update|implementation|parallel|checkpointing")
# The keyword that settles a field, by a part of its name. The first match holds.
_WAIVERS = {
    "shared_intermediate_size": ("share",),
    "latent_size": ("latent",),
    "routed_scaling_factor": ("scal",),
    "selection_bias": ("bias",),
    "renormalize": ("norm",),
    "num_groups": ("group",),
    "router_jitter": ("jitter", "noise"),
    "scoring": ("router", "routing", "route_", "scor", "gating", "topk", "hash"),
    "activation": ("act_", "_act", "activation", "glu", "clamp", "limit", "softcap"),
}


def find_unread(values: Mapping[str, Any], understood: Collection[str]) -> dict[str, Any]:
    """The fields about experts, routing or activation that no keyword stands for."""
    unread = (
        (name, values[name]) for name in values if name not in _READ and name not in understood
    )
    return {name: value for name, value in unread if _matters(name, value)}


def check_waived(unread: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    for name, value in unread.items():
        waivers = (key for key, parts in _WAIVERS.items() if any(part in name for part in parts))
        if (keyword := next(waivers, None)) not in overrides and name not in overrides:
            choice = f"{keyword}= to say what holds, or " if keyword else ""
            field = name if name.isidentifier() else reprlib.repr(name)
            raise ValueError(
                f"the config has {field}={reprlib.repr(value)}, which may change the layer and is "
                f"not understood: pass {choice}{field}=None to ignore it"
            )


def _matters(name: str, value: Any) -> bool:
    def says(word: re.Pattern[str]) -> bool:
        return any(map(word.fullmatch, name.lower().split("_")))

    if name in _HARMLESS or says(_OF_NO_OUTPUT):
        return False
    if name in _NEUTRAL:
        return value != _NEUTRAL[name]
    return says(_OF_EXPERTS) or (says(_PERHAPS) and not says(_OF_OTHER_PARTS))
