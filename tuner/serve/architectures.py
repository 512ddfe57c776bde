"""The rest of each model in conf/model: what differs from the defaults of transformers' config."""

from collections.abc import Mapping
from typing import Any

_QWEN3 = {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True}
_GLM = {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True}

ARCHITECTURES: dict[str, Mapping[str, Any]] = {
    "qwen3_30b": _QWEN3 | {"num_hidden_layers": 48},
    "qwen3_235b": _QWEN3 | {"num_hidden_layers": 94, "num_attention_heads": 64},
    "qwen3_next": {"model_type": "qwen3_next"},
    "glm45_air": _GLM,
    "glm45": {
        **_GLM,
        "num_hidden_layers": 92,
        "first_k_dense_replace": 3,
        "intermediate_size": 12288,
        "routed_scaling_factor": 2.5,
        "use_qk_norm": True,
    },
    "deepseek_v3": {"model_type": "deepseek_v3"},
    "kimi_k2": {
        "model_type": "deepseek_v3",
        "vocab_size": 163840,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.827,
    },
    "nemotron_nano": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
    },
    "mixtral_8x7b": {"model_type": "mixtral"},
    "gpt_oss_120b": {"model_type": "gpt_oss"},
    "gpt_oss_20b": {"model_type": "gpt_oss", "num_hidden_layers": 24},
}
