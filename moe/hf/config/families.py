"""What an architecture's code decides, and its config.json therefore does not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Family:
    fixed: Mapping[str, Any] = field(default_factory=dict)  # keywords, whatever the config says
    defaults: Mapping[str, Any] = field(default_factory=dict)  # fields, where the config has none
    dense_width: bool = False  # `intermediate_size` belongs to the dense layers
    interleaved: bool = False  # the checkpoint's rows alternate gate, up
    unsupported: str = ""  # what its block does that MoELayer cannot


_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_FP32_ROUTER = {"router_dtype": torch.float32}

_FAMILIES = {
    "qwen2_moe qwen3_moe": Family(defaults={"norm_topk_prob": False}, dense_width=True),
    "qwen3_next": Family(dense_width=True),
    "olmoe flex_olmo jamba": Family(defaults={"norm_topk_prob": False}),
    "deepseek_v2": Family(
        _FP32_ROUTER, {"scoring_func": "softmax", "norm_topk_prob": False}, dense_width=True
    ),
    "deepseek_v3 deepseek_v32 kimi_k2 kimi_linear glm4_moe glm4_moe_lite glm4v_moe_text "
    "glm_moe_dsa nemotron_h dots1 exaone_moe mimo_v2_flash solar_open hy_v3": Family(
        _FP32_ROUTER, _SIGMOID, dense_width=True
    ),
    "minimax_m2": Family(defaults=_SIGMOID),
    "hunyuan_image_3_moe": Family({"scoring": "softmax", **_FP32_ROUTER}),
    "hunyuan_v1_moe": Family({"scoring": "softmax", **_FP32_ROUTER}, {"num_shared_expert": 1}),
    "gpt_oss": Family(
        {"activation": "swiglu_clamped", "router_bias": True, "expert_bias": True}, interleaved=True
    ),
    "llama4 llama4_text": Family(
        {"scoring": "sigmoid", "renormalize": False, "weight_on_input": True},
        {"n_shared_experts": 1},
    ),
    # Their fields look ordinary, and would be misread.
    "phimoe zaya afmoe ernie4_5_moe inkling_text openai_privacy_filter": Family(
        unsupported="a router of its own design"
    ),
}
FAMILIES = {name: family for names, family in _FAMILIES.items() for name in names.split()}
