"""Tensors from the quantisers' own packages load as those packages dequantise them."""

import pytest
import torch

from moe.reference import relative_error
from tests.hf.checkpoint.written import dequantized, load, write_block
from tests.hf.ranks import load_as_rank


def varied(rows, depth):
    """Rows, columns and matrices differ in size, so that a misplaced scale shows."""
    sizes = torch.rand(rows, 1) * torch.rand(depth).square() * (0.1 + torch.rand(()))
    return (torch.randn(rows, depth) * sizes).bfloat16()


def check(folder, writer, quantization, format, tolerance):
    tensors, gate_up, down = write_block(writer)
    layer = load(folder, tensors, quantization)
    assert layer.experts.format == format
    assert max(map(relative_error, dequantized(layer), (gate_up, down))) <= tolerance
    own = dequantized(load_as_rank(folder, 0, tp=(1, 2)))[1]
    assert relative_error(own, down.chunk(2, 2)[1]) <= tolerance


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_modelopt(format, tmp_path):
    maker = pytest.importorskip("modelopt.torch.quantization.qtensor")

    def nvfp4(rows, depth):
        packed, scales, overall = maker.NVFP4QTensor.quantize(varied(rows, depth), 16)
        settings = {"scale": scales, "double_scale": overall, "block_sizes": {-1: 16}}
        tensors = {"weight": packed._quantized_data, "weight_scale": scales}
        return tensors | {"weight_scale_2": overall}, packed.dequantize(torch.float32, **settings)

    def mxfp8(rows, depth):
        packed, scales = maker.MXFP8QTensor.quantize(varied(rows, depth))
        tensors = {"weight": packed._quantized_data, "weight_scale": scales}
        return tensors, packed.dequantize(torch.float32, scale=scales)

    quantization = {"quant_method": "modelopt", "quant_algo": format.upper()}
    check(tmp_path, nvfp4 if format == "nvfp4" else mxfp8, quantization, format, 1e-6)


@pytest.mark.parametrize(
    ("preset", "format"),
    [
        ("NVFP4", "nvfp4"),
        ("NVFP4A16", "nvfp4"),
        ("MXFP4", "mxfp4"),
        ("MXFP8", "mxfp8"),
        ("FP8_DYNAMIC", "fp8_channel"),
        ("W8A16", "int8"),
        ("W4A16_ASYM", "int4"),
    ],
)
def test_compressed_tensors(preset, format, tmp_path):
    maker = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors.base import compress_module, decompress_module
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = maker.preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size == 128:  # It does not divide the experts' width.
        scheme.weights.group_size = 64

    def write(rows, depth):
        linear = torch.nn.Linear(depth, rows, bias=False, dtype=torch.bfloat16)
        linear.requires_grad_(False).weight.copy_(varied(rows, depth))
        maker.initialize_module_for_quantization(linear, scheme)
        groups, overall = linear.weight.view(rows, -1, scheme.weights.group_size or depth), None
        if format == "nvfp4":
            overall = generate_gparam(groups.min(), groups.max())
            linear.weight_global_scale.data.copy_(overall)
        scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, overall)
        linear.weight_scale.data.copy_(scales)
        linear.weight_zero_point.data.copy_(zeros)
        compress_module(linear)
        tensors = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
        decompress_module(linear)
        return tensors, linear.weight.float()

    write(16, 64)  # This names the scheme's format.
    settings = maker.QuantizationConfig(config_groups={"group_0": scheme}, format=scheme.format)
    # It dequantises to bf16.
    check(tmp_path, write, settings.model_dump(mode="json"), format, 0.003)
