"""Tensors from the quantisers' own packages load as those packages dequantise them."""

import pytest
import torch

from moe.reference import relative_error
from tests.hf.checkpoint.written import dequantized, load, write_block
from tests.hf.ranks import load_as_rank
from tests.integrations.makers import compressed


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
    presets = pytest.importorskip("compressed_tensors.quantization")
    group = presets.preset_name_to_scheme(preset, ["Linear"]).weights.group_size
    changes = {"group_size": 64} if group == 128 else {}  # 128 does not divide the experts' width.
    config, write, *_ = compressed(preset, format, **changes)
    # The package dequantises to bf16.
    check(tmp_path, lambda *shape: write(varied(*shape)), config, format, 0.003)
