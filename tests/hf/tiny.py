"""Tiny transformers models, and checkpoints written tensor by tensor."""

import json

import pytest
import torch

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

HIDDEN, INNER, EXPERTS = 32, 16, 8
BLOCK = "model.layers.0.mlp."

_COMMON = {
    "vocab_size": 64,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": None,
}
_ONE_WIDTH = {"intermediate_size": INNER, "num_local_experts": EXPERTS}
_QWEN = {"intermediate_size": 48, "moe_intermediate_size": INNER, "num_experts": EXPERTS}
_DEEPSEEK = {
    "intermediate_size": 48,
    "moe_intermediate_size": INNER,
    "n_routed_experts": EXPERTS,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
_GROUPS = {"n_group": 4, "topk_group": 2}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_LINEAR = {f"linear_{n}": 2 for n in ("num_key_heads", "num_value_heads")}

# By model_type: the config's fields, and the name of layer 1's MoE block.
FAMILIES = {
    "qwen3_moe": (_QWEN | {"norm_topk_prob": True}, "mlp"),
    "qwen2_moe": (_QWEN | {"shared_expert_intermediate_size": 24}, "mlp"),
    "qwen3_next": (
        _QWEN | _LINEAR | {"shared_expert_intermediate_size": 24, "full_attention_interval": 2},
        "mlp",
    ),
    "olmoe": ({"intermediate_size": INNER, "num_experts": EXPERTS}, "mlp"),
    "glm4_moe": (_DEEPSEEK, "mlp"),
    "deepseek_v3": (_DEEPSEEK | _GROUPS | _LATENT | {"n_shared_experts": 2}, "mlp"),
    "deepseek_v2": (_DEEPSEEK | _GROUPS | _LATENT | {"topk_method": "group_limited_greedy"}, "mlp"),
    "nemotron_h": (
        {
            "hybrid_override_pattern": "*E",
            "moe_intermediate_size": INNER,
            "moe_shared_expert_intermediate_size": 24,
            "n_routed_experts": EXPERTS,
            "routed_scaling_factor": 2.5,
        },
        "mixer",
    ),
    "mixtral": (_ONE_WIDTH | {"router_jitter_noise": 0.1}, "mlp"),
    # H = I, as published: a missed transpose changes no shape.
    "gpt_oss": (_ONE_WIDTH | {"intermediate_size": HIDDEN, "head_dim": 16}, "mlp"),
    "llama4_text": (_ONE_WIDTH | {"intermediate_size_mlp": 48, "head_dim": 16}, "feed_forward"),
    "granitemoe": (_ONE_WIDTH, "block_sparse_moe"),
    "hunyuan_v1_moe": (
        {"intermediate_size": INNER, "num_experts": EXPERTS, "moe_topk": 2, "head_dim": 16},
        "mlp",
    ),
}


def make_config(family, **fields):
    return transformers.AutoConfig.for_model(family, **(_COMMON | FAMILIES[family][0] | fields))


def make_model(family, **fields):
    """Its MoE block's weights are large enough to reach gpt-oss's clamp."""
    config = make_config(family, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for tensor in moe_block(model).state_dict().values():
        tensor.normal_(0, 0.8 if family == "gpt_oss" else 0.2)
    return model.eval()


def moe_block(model):
    return getattr(model.model.layers[1], FAMILIES[model.config.model_type][1])


def block_output(block, x):
    output = block(x)
    return (output[0] if isinstance(output, tuple) else output).view(x.shape)


def save(folder, tensors, **config):
    """A checkpoint with these tensors, and an ordinary config with these changes."""
    fields = {
        "hidden_size": HIDDEN,
        "moe_intermediate_size": INNER,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
    }
    (folder / "config.json").write_text(json.dumps(fields | config))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    safetensors.save_file(tensors, folder / "model.safetensors")
    return folder


def ordinary_block(prefix=BLOCK):
    tensors = {f"{prefix}gate.weight": torch.randn(EXPERTS, HIDDEN)}
    for expert in range(EXPERTS):
        for name in ("gate", "up", "down"):
            shape = (HIDDEN, INNER) if name == "down" else (INNER, HIDDEN)
            tensors[f"{prefix}experts.{expert}.{name}_proj.weight"] = torch.randn(shape)
    return tensors
