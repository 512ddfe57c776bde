"""Tiny checkpoints of three families, with the tensor names of the published ones."""

import json

import torch

import moe

VOCABULARY = 512
LAYERS, EXPERTS, HEADS, KV_HEADS, HEAD = 2, 8, 4, 2, 128
_COMMON = {
    "vocab_size": VOCABULARY, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS, "head_dim": HEAD, "num_experts_per_tok": 2,
    "max_position_embeddings": 2**17, "tie_word_embeddings": False, "eos_token_id": 1,
    "pad_token_id": 0, "bos_token_id": 2, "dtype": "bfloat16",
}  # fmt: skip
_FAMILIES = {
    "qwen": {
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe",
        "num_experts": EXPERTS, "norm_topk_prob": True,
    },
    # It has a routed scaling factor, and a shared expert that SGLang fuses.
    "glm": {
        "architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe",
        "n_routed_experts": EXPERTS, "n_shared_experts": 1, "first_k_dense_replace": 0,
        "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1, "norm_topk_prob": True,
    },
    # It has biases, and gate and up rows that alternate.
    "gpt_oss": {
        "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss",
        "num_local_experts": EXPERTS, "swiglu_limit": 7.0, "sliding_window": 128,
    },
}  # fmt: skip
_QUANTIZATIONS = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "mxfp4": {"quant_method": "mxfp4"},
}


def _matrix(*shape, gain=1.0):
    return (torch.randn(shape) * gain * shape[-1] ** -0.5).bfloat16()


def _attention(family, hidden):
    tensors = {"o_proj.weight": _matrix(hidden, HEADS * HEAD)}
    for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
        tensors[f"{name}_proj.weight"] = _matrix(heads * HEAD, hidden)
    if family == "gpt_oss":
        biases = {name.replace("weight", "bias"): _matrix(len(t)) for name, t in tensors.items()}
        return tensors | biases | {"sinks": _matrix(HEADS)}
    norms = ("q_norm", "k_norm") if family == "qwen" else ()
    return tensors | {f"{name}.weight": torch.ones(HEAD).bfloat16() for name in norms}


def _separate_experts(family, format, hidden, inner):
    tensors = {"gate.weight": _matrix(EXPERTS, hidden, gain=2)}
    experts = [f"experts.{expert}" for expert in range(EXPERTS)]
    if family == "glm":
        tensors["gate.e_score_correction_bias"] = 0.1 * torch.randn(EXPERTS)
        experts.append("shared_experts")
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    for expert in experts:
        for projection, shape in shapes.items():
            # The experts give most of the residual stream, so that a fault in them shows.
            weight = _matrix(*shape, gain=4 if projection == "down" else 1)
            name = f"{expert}.{projection}_proj.weight"
            tensors[name] = weight
            if format == "fp8":
                fp8 = moe.quantize(weight[None], "fp8")
                tensors |= {name: fp8.values[0], f"{name}_scale_inv": fp8.scales[0]}
    return tensors


def _stacked_experts(format, hidden, inner):
    """The weights are mxfp4's in both formats, so the two checkpoints are one model."""
    tensors = {"router.weight": _matrix(EXPERTS, hidden, gain=2), "router.bias": _matrix(EXPERTS)}
    for projection, rows, depth in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
        name, weight = f"experts.{projection}_proj", _matrix(EXPERTS, rows, depth, gain=2)
        packed = moe.quantize(weight, "mxfp4")
        tensors[f"{name}_bias"] = _matrix(EXPERTS, rows, gain=8)
        if format == "mxfp4":
            tensors[f"{name}_blocks"] = packed.values.unflatten(2, (-1, 16))
            tensors[f"{name}_scales"] = packed.scales
        else:
            tensors[name] = packed.dequantize(torch.bfloat16).mT.contiguous()
    return tensors


def save(folder, family, format, seed=0, hidden=512, inner=256):
    """Only the experts are quantised. Returns the tensors."""
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    ones = torch.ones(hidden).bfloat16()
    tensors = {
        "model.embed_tokens.weight": torch.randn(VOCABULARY, hidden).bfloat16(),
        "model.norm.weight": ones.clone(),
        "lm_head.weight": _matrix(VOCABULARY, hidden, gain=2),
    }
    for layer in range(LAYERS):
        parts = {
            "input_layernorm": {"weight": ones.clone()},
            "post_attention_layernorm": {"weight": ones.clone()},
            "self_attn": _attention(family, hidden),
            "mlp": _stacked_experts(format, hidden, inner)
            if family == "gpt_oss"
            else _separate_experts(family, format, hidden, inner),
        }
        for part, named in parts.items():
            tensors |= {f"model.layers.{layer}.{part}.{name}": t for name, t in named.items()}
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "moe_intermediate_size": inner}
    config = _COMMON | _FAMILIES[family] | sizes
    if format != "bf16":
        kept = [f"model.layers.{layer}.self_attn" for layer in range(LAYERS)]
        config["quantization_config"] = _QUANTIZATIONS[format] | {"modules_to_not_convert": kept}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return tensors


def load_in_float32(folder):
    """transformers' model of a checkpoint in bf16 or fp8, with the same weights."""
    from safetensors.torch import load_file
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    tensors, config = load_file(folder / "model.safetensors"), AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        weight = name.removesuffix("_scale_inv")
        tensors[weight] = tensors[weight].float() * tensors.pop(name).kron(torch.ones(128, 128))
    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.requires_grad_(False)
