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
    unsupported: str = ""  # what its block does that MoELayer cannot


_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_FP32_ROUTER = {"router_dtype": torch.float32}

_FAMILIES = {
    "qwen2_moe qwen3_moe": Family(defaults={"norm_topk_prob": False}, dense_width=True),
    "qwen3_next": Family(dense_width=True),
    "olmoe flex_olmo": Family(defaults={"norm_topk_prob": False}),
    "deepseek_v3 deepseek_v32 kimi_k2 glm4_moe glm4_moe_lite glm4v_moe_text nemotron_h": Family(
        _FP32_ROUTER, _SIGMOID, dense_width=True
    ),
    "hunyuan_image_3_moe": Family({"scoring": "softmax", **_FP32_ROUTER}),
    "gpt_oss": Family({"activation": "swiglu_clamped", "router_bias": True, "expert_bias": True}),
    "llama4 llama4_text": Family(
        {"scoring": "sigmoid", "renormalize": False, "weight_on_input": True},
        {"n_shared_experts": 1},
    ),
}
FAMILIES = {name: family for names, family in _FAMILIES.items() for name in names.split()}
