"""What an architecture's code decides, and its config.json therefore does not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Family:
    fixed: Mapping[str, Any] = field(default_factory=dict)  # keywords that no field may contradict
    defaults: Mapping[str, Any] = field(default_factory=dict)  # fields, where the config has none
    dense_width: bool = False  # `intermediate_size` belongs to the dense layers
    gated: bool = True
    clamp: str = "swiglu"  # the activation that SiLU with a limit stands for
    shared_limits: tuple[str, ...] | None = None  # their fields, if not the routed experts'
    # It ranks groups by their two best scores, as MoELayer does under a selection bias.
    zero_bias: bool = False
    softmax_of_picks: bool = False  # Its softmax follows the top-k, so the weights sum to 1.
    ignored: tuple[str, ...] = ()  # fields that look like the block's, and are not
    interleaved: bool = False  # the checkpoint's rows alternate gate, up
    selection_bias_names: tuple[str, ...] = ()  # in the checkpoint, beside the usual ones
    unsupported: str = ""  # what its block does that MoELayer cannot


_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_FP32_ROUTER = {"router_dtype": torch.float32}
_DEEPSEEK = Family(_FP32_ROUTER, _SIGMOID, dense_width=True)
_GPT_OSS_CLAMP = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}


def _like_deepseek(defaults: Mapping[str, Any], **changes: Any) -> Family:
    return replace(_DEEPSEEK, defaults={**_SIGMOID, **defaults}, **changes)


_FAMILIES = {
    "qwen2_moe qwen3_moe": Family(defaults={"norm_topk_prob": False}, dense_width=True),
    "qwen3_next qwen3_5_moe_text qwen3_vl_moe_text": Family(dense_width=True),
    "mixtral minimax granitemoe granitemoeshared granitemoehybrid granitemoe_swa": Family(),
    "cohere2_moe": Family(
        defaults={"shared_expert_combination_strategy": "average"}, softmax_of_picks=True
    ),
    "flint": Family({"shared_gate": False, **_FP32_ROUTER}, {"scoring_func": "sigmoid"}),
    "lara_mini": Family({"shared_gate": False, **_FP32_ROUTER}),
    "olmoe flex_olmo jamba": Family(defaults={"norm_topk_prob": False}),
    "deepseek_v2": Family(
        _FP32_ROUTER, {"scoring_func": "softmax", "norm_topk_prob": False}, dense_width=True
    ),
    "deepseek_v3 deepseek_v32 kimi_k2 kimi_linear glm4_moe glm4_moe_lite glm4v_moe_text "
    "glm_moe_dsa dots1 exaone_moe mimo_v2_flash solar_open": _DEEPSEEK,
    "deepseek_v4": _like_deepseek(
        {
            "scoring_func": "sqrtsoftplus",
            "routed_scaling_factor": 1.5,
            "swiglu_limit": 10.0,
            "n_shared_experts": 1,
            "num_hash_layers": 3,
        },
        selection_bias_names=("gate.bias",),
    ),
    "glm5_next_text": _like_deepseek({"swiglu_limit": 10.0, "routed_scaling_factor": 2.5}),
    "hy_v3": _like_deepseek({"router_scaling_factor": 2.826}),
    "hy_v4 hy_v4_vl_text": _like_deepseek(
        {"swiglu_limit": 10.0, "routed_scaling_factor": 2.827}, shared_limits=()
    ),
    "nemotron_h": _like_deepseek({"mlp_hidden_act": "relu2"}, gated=False),
    "step3p5 step3p7": _like_deepseek(
        {"first_k_dense_replace": 3}, fixed={}, clamp="swiglu_step", shared_limits=()
    ),
    "bailing_hybrid": _like_deepseek(
        {"routed_scaling_factor": 2.5}, clamp="swiglu_step", shared_limits=()
    ),
    "minimax_m2": Family(defaults=_SIGMOID),
    "minimax_m3 minimax_m3_vl minimax_m3_vl_text": Family(
        defaults=_SIGMOID | _GPT_OSS_CLAMP | {"routed_scaling_factor": 2.0}
    ),
    "mistral4": Family(defaults={"scoring_func": "softmax"}, dense_width=True, zero_bias=True),
    "lfm2_moe": Family(defaults=_SIGMOID, dense_width=True),
    "laguna": Family({"shared_gate": False}, _SIGMOID, dense_width=True, ignored=("gating",)),
    "hunyuan_image_3_moe": Family({"scoring": "softmax", **_FP32_ROUTER}),
    "hunyuan_v1_moe": Family({"scoring": "softmax", **_FP32_ROUTER}, {"num_shared_expert": 1}),
    "gpt_oss": Family({"router_bias": True, "expert_bias": True}, _GPT_OSS_CLAMP, interleaved=True),
    "llama4 llama4_text": Family(
        {"scoring": "sigmoid", "renormalize": False, "weight_on_input": True},
        {"n_shared_experts": 1},
    ),
    # Their fields look ordinary, and would be misread.
    "phimoe zaya afmoe ernie4_5_moe ernie4_5_vl_moe_text inkling_text inkling2_text "
    "inkling2_loop_text openai_privacy_filter kolibri1 kolibri1_1 doge": Family(
        unsupported="a router of its own design"
    ),
    "axk1": Family(unsupported="a norm on the block's output"),
    "jetmoe": Family(unsupported="a bias on the block's output"),
    "gemma4 gemma4_text diffusion_gemma_text": Family(
        unsupported="a router with its own input, a norm and a scale for each expert"
    ),
}
FAMILIES = {name: family for names, family in _FAMILIES.items() for name in names.split()}
# Repacked checkpoints invent a model_type, and servers go by the class.
_CLASSES = {"DeepseekV3ForCausalLM": "deepseek_v3", "DeepseekV4ForCausalLM": "deepseek_v4"}


def find_family(model_type: str, architectures: Any) -> Family | None:
    classes = architectures if isinstance(architectures, list | tuple) else ()
    known = (_CLASSES[name] for name in _CLASSES if name in classes)
    return (
        FAMILIES.get(model_type)
        or FAMILIES.get(f"{model_type}_text")
        or FAMILIES.get(next(known, ""))
    )
