"""What the back ends share, without either server."""

import re

import pytest
import torch

import moe
from moe.integrations.serving import NAMES, layout, packing, schemes
from moe.integrations.serving.backends import served_format, source_of
from moe.integrations.serving.checkpoint import read_experts
from moe.reference import relative_error
from tests.support.paths import ROOT


def test_it_imports_neither_server():
    sources = [path.read_text() for path in (ROOT / "moe/integrations/serving").glob("*.py")]
    hosts = re.compile(r"^\s*(from|import) (moe\.integrations\.)?(vllm|sglang)", re.MULTILINE)
    assert sources and not any(map(hosts.search, sources))


def test_each_name_changes_only_its_own_formats():
    changed = {
        (name, stored): served
        for name in NAMES
        for stored in {scheme.format for scheme in schemes.SCHEMES}
        if (served := served_format(name, stored)) != stored
    }
    assert changed == {
        ("moe_bf12", "bf16"): "bf12",
        ("moe_fp7", "fp8"): "fp7",
        ("moe_a8", "mxfp4"): "mxfp4_a8",
        ("moe_a8", "int4"): "int4_a8",
    }
    assert all(source_of(served) == key for key, served in changed.items())
    assert served_format("moe", "mxfp4", fp8_activations=True) == "mxfp4_a8"


@pytest.mark.parametrize(
    ("scheme", "values", "scales"),
    [
        (schemes.COMPRESSED_INT8, (16, 16), (16, 2)),
        (schemes.GPTQ_INT4, (8, 16), (2, 16)),
        (schemes.GPTQ_INT8, (16, 16), (2, 16)),
        (schemes.AWQ, (64, 2), (2, 16)),
    ],
    ids=lambda it: getattr(it, "name", ""),
)
def test_a_conversion_can_be_undone(scheme, values, scales):
    def words(*shape):
        return torch.randint(-(2**31), 2**31, (3, *shape), dtype=torch.int32)

    zeros = words(2, 2) if scheme is schemes.AWQ else None
    loaded = schemes.Loaded(words(*values), torch.rand(3, *scales), zeros)
    ours = scheme.convert(loaded)
    restored = scheme.restore(schemes.Loaded(ours.values, ours.scales))
    assert ours.shape == (3, 16, 64) and torch.equal(restored.scales, loaded.scales)
    assert torch.equal(restored.values.view(torch.int32), loaded.values)


def test_gate_rows_come_first_and_go_back():
    rows = torch.arange(12).view(2, 6)
    assert layout.deinterleaved(rows)[1].tolist() == [6, 8, 10, 7, 9, 11]
    assert torch.equal(layout.interleaved(layout.deinterleaved(rows)), rows)


@pytest.mark.parametrize("rows", [128, 192])  # With 192, a block would span two merged experts.
@pytest.mark.parametrize("format", ["bf12", "fp7"])
def test_experts_pack_together_as_they_do_alone(format, rows):
    source = torch.randn(4, rows, 128).bfloat16()
    source = moe.quantize(source, "fp8") if format == "fp7" else source
    packed, alone = packing.pack(source, format), moe.quantize(source, format)
    again = packing.pack(packing.unpack(packed), format)
    for found in (packed, again):
        assert torch.equal(found.values, alone.values) and torch.equal(found.scales, alone.scales)
    if format == "fp7":
        expected = relative_error(packed.dequantize(), source.dequantize())
        assert packing.added_error(source, packed) == pytest.approx(expected, rel=1e-3)


def test_either_projection_can_keep_a_layer_in_fp8():
    usual = moe.quantize(torch.randn(2, 128, 128), "fp8")
    small = moe.QuantizedWeight(
        torch.randn(2, 128, 128).to(usual.values.dtype), usual.scales, "fp8"
    )
    assert packing.pack_layer(usual, usual, "fp7").down.format == "fp7"
    for pair in ((usual, small), (small, usual)):
        *kept, reason = packing.pack_layer(*pair, "fp7")
        assert tuple(kept) == pair and "over its bound of 0.5%" in reason


@pytest.mark.parametrize(
    ("quantization", "reason"),
    [
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, "16"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}, "symmetric"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
    ],
)
def test_a_config_tells_why_its_experts_are_declined(quantization, reason):
    stored = read_experts({"model_type": "qwen3_moe", "quantization_config": quantization})
    assert reason in stored.declined
