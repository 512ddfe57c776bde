"""Weight-only checkpoints from their makers' code, through vLLM's own methods and loaders."""

from unittest.mock import Mock, patch

import pytest
import torch

from moe.functional import gather_experts
from moe.integrations.serving.backends import served_format
from moe.integrations.serving.checkpoint import read_experts
from tests.integrations.makers import MAKERS, maker
from tests.integrations.vllm.layers import (
    Checkpoint,
    GptOss,
    batch,
    checkpoint_of,
    error,
    make_layer,
    run,
    weights_of,
)

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("vllm"), pytest.mark.usefixtures("engine")]
ROUNDING, FP8_ROUNDING = 0.01, 0.08


@pytest.fixture(autouse=True)
def on_nvidia(engine, monkeypatch):
    """Some of vLLM's constructors ask for the GPU before they ask for kernels."""
    from vllm.model_executor.layers.quantization import modelopt, moe_wna16
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    platform = Mock(wraps=current_platform)
    platform.is_cuda.return_value = True
    platform.get_device_capability.return_value = DeviceCapability(9, 0)
    for module in (modelopt, moe_wna16):
        monkeypatch.setattr(module, "current_platform", platform)


def bound(layer):
    return FP8_ROUNDING if weights_of(layer)["down"].format.endswith("_a8") else ROUNDING


def stored_bytes(layer):
    storages = (it.untyped_storage() for it in layer.parameters())
    return sum({it.data_ptr(): it.nbytes() for it in storages}.values())


@pytest.mark.parametrize("kind", [*MAKERS, "gpt_oss"])
def test_a_checkpoint_runs_in_the_fast_layout_with_no_second_copy(plain, kind):
    checkpoint = checkpoint_of(kind)
    layer, inputs = checkpoint.layer(), checkpoint.batch()
    before = stored_bytes(layer)
    found = run(checkpoint.start(layer), *inputs)
    assert error(found, checkpoint.expected(*inputs)) < bound(layer)
    arguments = weights_of(layer)
    format = "mxfp4" if kind == "gpt_oss" else maker(kind).format
    assert arguments["down"].format == format
    assert error(arguments["down"].dequantize(), checkpoint.exact["down"]) < 0.004
    assert gather_experts(**arguments).shape(2).standard_layout
    assert (arguments["down_bias"] is not None) == (kind == "gpt_oss")
    assert stored_bytes(layer) < 1.03 * before  # Zero points take a byte each.


@pytest.mark.parametrize("kind", [it for it in MAKERS if not it.startswith(("mixed", "deepseek"))])
def test_the_config_alone_tells_what_the_back_end_will_run(kind):
    fields = {"model_type": "qwen3_moe", "quantization_config": maker(kind).config}
    stored, checkpoint = read_experts(fields), Checkpoint(kind)
    down = weights_of(checkpoint.start(checkpoint.layer()))["down"]
    assert stored.declined is None and stored.zero_points == (down.zeros is not None)
    assert served_format("moe", stored.scheme.format, stored.fp8_activations) == down.format
    assert (stored.block[1] or down.shape[2]) == down.shape[2] // down.scales.shape[2]


@pytest.mark.parametrize("kind", ["gpt_oss", "awq"])
def test_the_kernels_read_converted_weights(kind):
    checkpoint = checkpoint_of(kind)
    inputs = checkpoint.batch(2)
    found = run(checkpoint.start(checkpoint.layer()), *inputs)
    assert error(found, checkpoint.expected(*inputs)) < ROUNDING


SPLIT = [
    "gpt_oss",
    "mxfp4",
    "mxfp8",
    "nvfp4",
    "int4_zeros",
    "int8_rows",
    "awq",
    "gptq",
    "gptq_int8",
]
SPLIT += ["modelopt_nvfp4", "mixed_int8"]


@pytest.mark.parametrize(
    ("kind", "split"),
    [
        *((kind, split) for kind in SPLIT for split in ("tp", "ep")),
        # TP cuts their groups, so vLLM loads them by another method.
        *((kind, "tp") for kind in ("awq_g128", "gptq_g128")),
    ],
)
def test_ranks_sum_to_the_whole(plain, kind, split):
    checkpoint = checkpoint_of(kind)
    layers = [checkpoint.start(checkpoint.layer(rank=rank, **{split: 2})) for rank in range(2)]
    inputs = checkpoint.batch()
    total = sum(run(layer, *inputs).float() for layer in layers)
    assert error(total, checkpoint.expected(*inputs)) < ROUNDING


def test_gpt_oss_is_padded_only_to_whole_groups():
    layer = GptOss(inner=160).layer(tp=2)
    assert (layer.hidden_size, layer.intermediate_size_per_partition) == (128, 96)


@pytest.mark.parametrize("kind", ["int4_zeros", "nvfp4"])
def test_interleaved_rows_take_their_zero_points_and_scales_along(plain, kind):
    from vllm.model_executor.layers.activation import SwigluOAIAndMul

    checkpoint, inputs = Checkpoint(kind), batch()
    for name in [name for name in checkpoint.tensors if "up_proj" in name]:  # One global scale.
        checkpoint.tensors[name] = checkpoint.tensors[name.replace("up_proj", "gate_proj")]
    checkpoint.exact["up"] = checkpoint.exact["gate"]
    layer = checkpoint.start(checkpoint.layer(activation="swigluoai"))
    expected = checkpoint.expected(*inputs, SwigluOAIAndMul().forward_native)
    assert error(run(layer, *inputs), expected) < ROUNDING and not weights_of(layer)["interleaved"]


@pytest.mark.parametrize("kind", ["int4_g32", "gptq", "mxfp4", "awq", "modelopt_nvfp4"])
def test_biases_and_a_clamp_count(plain, kind):
    from vllm.model_executor.layers.activation import SiluAndMulWithClamp

    checkpoint, inputs = Checkpoint(kind, gain=3.0), batch()
    layer = checkpoint.layer(has_bias=kind != "gptq", swiglu_limit=1.5)
    gate, up, down = biases = torch.randn(3, 4, 128).bfloat16()
    for name, stacked in zip(("gate", "up", "down"), biases, strict=True):
        checkpoint.tensors |= {f"{e}.{name}_proj.bias": it for e, it in enumerate(stacked)}
    checkpoint.biases = torch.cat((gate, up), 1), down
    expected = checkpoint.expected(*inputs, SiluAndMulWithClamp(1.5).forward_native)
    assert error(run(checkpoint.start(layer), *inputs), expected) < ROUNDING


@pytest.mark.parametrize("kind", ["modelopt_nvfp4", "gptq"])
def test_experts_without_a_gate(plain, kind):
    checkpoint, inputs = Checkpoint(kind, gated=False), batch()
    layer = checkpoint.start(checkpoint.layer(activation="relu2_no_mul"))
    expected = checkpoint.expected(*inputs, lambda x: x.relu() ** 2)
    assert error(run(layer, *inputs), expected) < ROUNDING


@pytest.mark.parametrize("kind", ["gpt_oss", "int4", "awq_g128"])
def test_moe_a8_quantises_the_activations_of_any_4_bit_checkpoint(kind):
    checkpoint = checkpoint_of(kind)
    layer, inputs = checkpoint.start(checkpoint.layer("moe_a8")), checkpoint.batch(2)
    assert weights_of(layer)["down"].format.endswith("4_a8")
    assert error(run(layer, *inputs), checkpoint.expected(*inputs)) < FP8_ROUNDING


def test_a_token_gets_the_same_bits_in_any_batch(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    checkpoint = GptOss()
    layer, inputs = checkpoint.start(checkpoint.layer()), checkpoint.batch(3)
    assert weights_of(layer)["batch_invariant"]
    assert torch.equal(run(layer, *(it[:1] for it in inputs)), run(layer, *inputs)[:1])


def online_config(name):
    from vllm.config.quantization import QuantizationConfigArgs
    from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

    return OnlineQuantizationConfig(QuantizationConfigArgs(moe=name))


@pytest.mark.parametrize(
    ("name", "format", "rounding"),
    [
        ("mxfp4", "mxfp4", 0.13),
        ("mxfp8", "mxfp8", 0.04),
        ("int8_per_channel_static", "int8", 0.01),
        ("int4_per_group_32", "int4", 0.11),
        ("nvfp4_per_token", "nvfp4", 0.11),
        ("fp8_per_block", "fp8", 0.04),
    ],
)
@torch.compiler.set_stance("force_eager")  # vLLM would compile its fp8 quantiser.
def test_online_quantisation_at_the_start_and_in_a_reload(plain, name, format, rounding):
    from vllm.model_executor.layers.quantization.online import int4, nvfp4
    from vllm.model_executor.model_loader import reload

    # vLLM offers these two only on some GPUs.
    with patch.object(int4, "current_platform"), patch.object(nvfp4, "current_platform"):
        model = torch.nn.Sequential(make_layer(quantization=online_config(name)))
    reload.record_metadata_for_reloading(model)
    (layer,), inputs, addresses = model, batch(), set()
    for checkpoint in (Checkpoint(), Checkpoint(gain=3.0)):
        checkpoint.load(layer)
        layer.quant_method.process_weights_after_loading(layer)
        down = weights_of(layer)["down"]
        assert (
            down.format == format and error(down.dequantize(), checkpoint.exact["down"]) < rounding
        )
        assert error(run(layer, *inputs), checkpoint.expected(*inputs)) < 2.5 * rounding
        assert layer.w2_weight.untyped_storage().nbytes() == down.values.nbytes
        addresses.add(down.values.data_ptr())
        if format != "fp8":
            with pytest.raises(RuntimeError, match="use reload_weights"):
                checkpoint.load(layer)
        reload.initialize_layerwise_reload(model)
    assert len(addresses) == 1
