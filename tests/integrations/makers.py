"""Quantised checkpoints of every kind, packed and dequantised by other people's code.

compressed-tensors and ModelOpt pack their own. vLLM's reference packers stand in for AutoAWQ and
AutoGPTQ, and transformers reads gpt-oss's layout.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch


class Maker(NamedTuple):
    config: dict  # the checkpoint's quantization_config
    write: Callable  # a bf16 matrix -> its tensors by name, and the weights that they stand for
    format: str
    size: int = 128  # the least H and I that vLLM loads


def compressed(preset, format, size=128, **changes):
    from compressed_tensors import quantization as maker
    from compressed_tensors.compressors.base import compress_module, decompress_module
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = maker.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    scheme.format = "pack-quantized" if format.startswith("int") else None

    def write(weight):
        rows, depth = weight.shape
        linear = torch.nn.Linear(depth, rows, bias=False, dtype=torch.bfloat16)
        linear.requires_grad_(False).weight.copy_(weight)
        maker.initialize_module_for_quantization(linear, scheme)
        groups, overall = weight.reshape(rows, -1, scheme.weights.group_size or depth), None
        if format == "nvfp4":
            overall = generate_gparam(groups.min(), groups.max())
            linear.weight_global_scale.data.copy_(overall)
        if hasattr(linear, "input_global_scale"):
            linear.input_global_scale.data.fill_(100.0)
        scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, overall)
        linear.weight_scale.data.copy_(scales)
        linear.weight_zero_point.data.copy_(zeros)
        compress_module(linear)
        tensors = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
        decompress_module(linear)
        return tensors, linear.weight.float()

    write(torch.randn(16, 128).bfloat16())  # This names the scheme's format.
    config = maker.QuantizationConfig(config_groups={"group_0": scheme}, format=scheme.format)
    return Maker(config.model_dump(mode="json"), write, format, size)


def _integers(method, bits, group):
    from vllm.model_executor.layers.quantization.utils import quant_utils as packers
    from vllm.scalar_type import scalar_types

    awq = method == "awq"
    codes = scalar_types.uint4 if awq else getattr(scalar_types, f"uint{bits}b{2 ** (bits - 1)}")

    def write(weight):
        exact, values, scales, zeros = packers.quantize_weights(weight.T, codes, group, awq)
        if awq:
            values, zeros = (packers.awq_pack(it, bits, *it.shape) for it in (values, zeros))
        else:
            zeros = torch.full(scales.shape, 2 ** (bits - 1) - 1)
            values = packers.gptq_pack(values, bits, *values.shape)
            zeros = packers.pack_cols(zeros, bits, *zeros.shape)
        return {"qweight": values, "scales": scales, "qzeros": zeros}, exact.T.float()

    fields = {"zero_point": True, "version": "gemm"} if awq else {"sym": True, "desc_act": False}
    config = {"quant_method": method, "bits": bits, "group_size": group} | fields
    return Maker(config, write, f"int{bits}")


def _modelopt(algorithm, format, mixed=False):
    maker = pytest.importorskip("modelopt.torch.quantization.qtensor")

    def nvfp4(weight):
        packed, scales, overall = maker.NVFP4QTensor.quantize(weight, 16)
        settings = {"scale": scales, "double_scale": overall, "block_sizes": {-1: 16}}
        tensors = {"weight_scale": scales, "weight_scale_2": overall, "input_scale": overall}
        return packed, tensors, settings

    def mxfp8(weight):
        packed, scales = maker.MXFP8QTensor.quantize(weight)
        return packed, {"weight_scale": scales}, {"scale": scales}

    def int8(weight):
        packed, scales = maker.INT8QTensor.quantize(weight, block_sizes={-1: 64})
        return packed, {"weight_scale": scales}, {"scale": scales, "block_sizes": {-1: 64}}

    def write(weight):
        packed, tensors, settings = {"nvfp4": nvfp4, "mxfp8": mxfp8, "int8": int8}[format](weight)
        exact = packed.dequantize(torch.float32, **settings)
        return {"weight": packed._quantized_data} | tensors, exact

    recipe = {"quant_algo": algorithm, "group_size": {"nvfp4": 16, "mxfp8": 32, "int8": 64}[format]}
    if mixed:
        recipe = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"experts": recipe}}
    return Maker({"quant_method": "modelopt"} | recipe, write, format)


def _deepseek_v4():
    """Its tensors are compressed-tensors' under other names and dtypes."""

    def write(weight):
        tensors, exact = maker("mxfp4").write(weight)
        scales = tensors["weight_scale"].view(torch.float8_e8m0fnu)
        return {"weight": tensors["weight_packed"].view(torch.int8), "weight_scale": scales}, exact

    config = {"quant_method": "deepseek_v4_fp8", "activation_scheme": "dynamic"}
    return Maker(config | {"weight_block_size": [128, 128]}, write, "mxfp4_a8")


MAKERS = {
    "mxfp4": lambda: compressed("MXFP4A16", "mxfp4"),
    "mxfp4_w4a4": lambda: compressed("MXFP4", "mxfp4"),
    "deepseek_v4": _deepseek_v4,
    "mxfp8": lambda: compressed("MXFP8", "mxfp8"),
    "nvfp4": lambda: compressed("NVFP4", "nvfp4"),
    "int4": lambda: compressed("W4A16", "int4"),
    "int4_g32": lambda: compressed("W4A16", "int4", group_size=32),
    "int4_zeros": lambda: compressed("W4A16_ASYM", "int4", group_size=64),
    "int4_w4a8": lambda: compressed("W4AFP8", "int4_a8", 256),
    "int8": lambda: compressed("W8A16", "int8", strategy="group", group_size=64),
    "int8_rows": lambda: compressed("W8A16", "int8", strategy="channel", group_size=None),
    "awq": lambda: _integers("awq", 4, 64),
    "awq_g128": lambda: _integers("awq", 4, 128),
    "gptq": lambda: _integers("gptq", 4, 32),
    "gptq_g128": lambda: _integers("gptq", 4, 128),
    "gptq_int8": lambda: _integers("gptq", 8, 64),
    "modelopt_nvfp4": lambda: _modelopt("NVFP4", "nvfp4"),
    "modelopt_mxfp8": lambda: _modelopt("MXFP8", "mxfp8"),
    "mixed_nvfp4": lambda: _modelopt("W4A16_NVFP4", "nvfp4", mixed=True),
    "mixed_int8": lambda: _modelopt("INT8_PB_WO", "int8", mixed=True),
}


@functools.cache
def maker(kind):
    return MAKERS[kind]()


def gpt_oss_projection(experts, rows, depth, gain=1.0):
    """Random blocks and scales, and their weights [E, rows, K]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (experts, rows, depth // 32, 16), dtype=torch.uint8)
    middle = 127 + round(torch.tensor(gain / 3 / depth**0.5).log2().item())
    scales = torch.randint(middle - 2, middle + 2, blocks.shape[:3], dtype=torch.uint8)
    exact = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return blocks, scales, exact.mT.to(blocks.device)
