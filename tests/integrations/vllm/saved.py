"""Tiny whole checkpoints on disk, each with the same weights as a float32 transformers model."""

import json

import torch

import moe
from tests.integrations.makers import MAKERS, gpt_oss_projection, maker
from tests.integrations.vllm.engine import VOCABULARY
from tests.integrations.vllm.layers import SCHEMES, quantization_of

_SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 512, "num_hidden_layers": 2, "num_experts_per_tok": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "experts_implementation": "eager",
}  # fmt: skip
_KEPT = {"fp8": "ignored_layers", "compressed-tensors": "ignore", "awq": "modules_to_not_convert"}


def save_checkpoint(kind, folder):
    """Returns the float32 model. Only the experts are quantised."""
    from safetensors.torch import save_file

    torch.manual_seed(0)
    model, tensors, quantization = _gpt_oss() if kind == "gpt_oss" else _qwen3(kind)
    fields = {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    fields |= {"quantization_config": quantization} if quantization else {}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.config.to_diff_dict() | fields))
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")
    return model


def _randomize(model):
    """The experts give most of the residual stream, so that a fault in them shows."""
    for name, weight in model.requires_grad_(False).eval().named_parameters():
        if weight.dim() > 1:
            routes = name.endswith(("gate.weight", "router.weight"))
            gain = 4 if "down_proj" in name else 2 if routes else 1
            weight.normal_(0, 1 if "embed" in name else gain * weight.shape[-1] ** -0.5)
        weight.copy_(weight.bfloat16())
    return dict(model.named_parameters())


def _matrix(kind, weight):
    """Its tensors by name, and the weights that they stand for."""
    if kind == "bf16":
        return {"weight": weight.bfloat16()}, weight
    if kind in MAKERS:
        return maker(kind).write(weight.bfloat16())
    quantized = moe.quantize(weight[None], SCHEMES[kind][1])
    scale = "weight_scale_inv" if kind == "block" else "weight_scale"
    return {"weight": quantized.values[0], scale: quantized.scales[0]}, quantized.dequantize()[0]


def _qwen3(kind):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    config = Qwen3MoeConfig(
        moe_intermediate_size=256, num_experts=16, norm_topk_prob=True, head_dim=128, **_SIZES
    )
    model, tensors = Qwen3MoeForCausalLM(config), {}
    for name, weight in _randomize(model).items():
        if weight.dim() < 3:
            tensors[name] = weight.bfloat16()
            continue
        stem, _, fused = name.rpartition(".")
        names = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
        for expert, matrices in enumerate(weight):
            # vLLM's kernels take one global scale for gate and up, which equal extremes give.
            matrices[[0, -1], 0] = matrices.abs().max()
            for projection, part in zip(names, matrices.chunk(len(names)), strict=True):
                stored, exact = _matrix(kind, part)
                part.copy_(exact)
                tensors |= {f"{stem}.{expert}.{projection}.{k}": v for k, v in stored.items()}
    if kind == "bf16":
        return model, tensors, None
    linear = [name for name in tensors if ".experts." not in name and "norm" not in name]
    kept, fields = [name.removesuffix(".weight") for name in linear], quantization_of(kind)
    return model, tensors, fields | {_KEPT[fields["quant_method"]]: kept}


def _gpt_oss():
    from transformers import GptOssConfig, GptOssForCausalLM

    config = GptOssConfig(intermediate_size=320, num_local_experts=16, head_dim=64, **_SIZES)
    model, tensors = GptOssForCausalLM(config), {}
    for name, weight in _randomize(model).items():
        if weight.dim() < 3:
            tensors[name] = weight.bfloat16()
            continue
        blocks, scales, exact = gpt_oss_projection(*weight.mT.shape, 1 + ("down" in name))
        weight.copy_(exact.mT)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return model, tensors, {"quant_method": "mxfp4"}
