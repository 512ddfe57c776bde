"""The `quantization_config` under which a server allocates random weights in each format."""

from typing import Any

from moe.formats.base import Extent

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_ALL_BUT_ROUTED_EXPERTS = r"re:^(?!.*\.experts(\.|$))"
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}


def quantization_config(format: str, block: Extent, model_type: str, layers: int) -> dict[str, Any]:
    """`block` is the (rows, K) under one scale.

    fp8 covers attention too, as in published fp8 checkpoints. The other formats leave attention in
    16 bits, as those of gpt-oss and Kimi do. No router is quantised.
    """
    routers = ["lm_head", *(f"model.layers.{i}.mlp.gate" for i in range(layers))]
    if format in ("fp8", "fp8_tensor"):
        blocks = {"weight_block_size": list(block)} if format == "fp8" else {}
        return _FP8 | blocks | {"ignored_layers": routers}
    if format == "fp8_channel":
        inputs = _numbers("float", 8, strategy="token", dynamic=True)
        weights = _numbers("float", 8, strategy="channel")
        return _compressed("float-quantized", weights, inputs) | {"ignore": routers}
    if format in ("int4", "int8"):
        scales = {"strategy": "group", "group_size": block[1]} if block[1] else {}
        weights = _numbers("int", int(format[-1]), strategy="channel") | scales
        return _compressed("pack-quantized", weights)
    if format == "mxfp8":
        inputs = _numbers("float", 8, dynamic=True, **_MX)
        return _compressed("mxfp8-quantized", _numbers("float", 8, **_MX), inputs)
    if format == "mxfp4" and model_type == "gpt_oss":
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
        return {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    if format == "mxfp4":
        return _compressed("mxfp4-pack-quantized", _numbers("float", 4, **_MX))
    if format == "nvfp4":
        kept = [*routers, "*attn*", "*shared_expert*"]
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": kept}
    raise ValueError("no checkpoint is published in it")


def _numbers(kind: str, bits: int, **fields: Any) -> dict[str, Any]:
    return {"type": kind, "num_bits": bits, "symmetric": True, "dynamic": False, **fields}


def _compressed(
    layout: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None
) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": [_ALL_BUT_ROUTED_EXPERTS],
    }
