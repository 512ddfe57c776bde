"""Quantised checkpoints load bit for bit, on any rank, or are refused by name."""

import json

import pytest
import torch

from moe import MoELayer
from moe.formats.registry import FORMATS
from moe.hf.checkpoint.schemes import fp8_format
from moe.integrations.serving.checkpoint import read_experts
from moe.reference import relative_error
from tests.hf import stored, tiny
from tests.hf.checkpoint.written import (
    EXPERTS,
    HIDDEN,
    INNER,
    SIZES,
    dequantized,
    load,
    unquantized,
    write_block,
    write_expert,
)
from tests.hf.ranks import load_as_rank
from tests.hf.stored import SCHEMES, compressed
from tests.hf.tiny import BLOCK
from tests.support.cases import TOLERANCES


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_loads_exactly_and_stays_packed(scheme, tmp_path):
    format, quantization, writer = SCHEMES[scheme]
    tensors, gate_up, down = write_block(writer)
    layer = load(tmp_path, tensors, quantization)
    assert layer.experts.format == format == read_experts(tmp_path).scheme.format
    assert layer.experts.down.nbytes * 8 == down.numel() * FORMATS[format].bits
    assert all(map(torch.equal, dequantized(layer), (gate_up, down)))

    rank = load_as_rank(tmp_path, 0, tp=(1, 2), ep=(1, 2))
    own = gate_up[2:].unflatten(1, (2, 2, -1))[:, :, 1].flatten(1, 2), down[2:, :, INNER // 2 :]
    assert all(map(torch.equal, dequantized(rank), own))

    for weight, name in zip(rank.experts.weights(), ("up", "down"), strict=True):
        ends = (f"{name}_proj.input_scale", "gate_proj.input_scale")[: 1 + (name == "up")]
        scales = [tensor for key, tensor in tensors.items() if key.endswith(ends)]
        assert weight.input_scale == (max(scales) if "static" in scheme else None)
        assert (weight.zeros is not None) == any(w in scheme for w in ("zeros", "awq", "v2"))


@pytest.mark.parametrize("scheme", ["fp8 blocks", "fp8 static", "awq", "modelopt nvfp4"])
def test_a_loaded_layer_runs(scheme, tmp_path, device):
    format, quantization, writer = SCHEMES[scheme]
    tensors, gate_up, down = write_block(writer)
    tiny.save(tmp_path, tensors, quantization_config=quantization, **SIZES)
    layer, plain = (MoELayer.from_pretrained(tmp_path, 0, device=device) for _ in range(2))
    plain.experts.set_weights(*(w.to(device, torch.bfloat16) for w in (gate_up, down)))
    x = torch.randn(3, HIDDEN, dtype=torch.bfloat16, device=device)
    with torch.no_grad():
        assert relative_error(layer(x), plain(x)) < TOLERANCES[format]


def test_gpt_oss_mxfp4_alternates_gate_and_up(tmp_path):
    tensors, expected = {}, {}
    for name, shape in {"gate_up": (2 * INNER, HIDDEN), "down": (HIDDEN, INNER)}.items():
        parts, matrices = zip(*(stored.mxfp4(*shape) for _ in range(EXPERTS)), strict=True)
        expected[name], expected[f"{name}_bias"] = torch.stack(matrices), torch.randn(4, shape[0])
        tensors[f"{BLOCK}experts.{name}_proj_bias"] = expected[f"{name}_bias"]
        for part in ("blocks", "scales"):
            tensors[f"{BLOCK}experts.{name}_proj_{part}"] = torch.stack([p[part] for p in parts])
    tensors[f"{BLOCK}router.weight"] = torch.randn(EXPERTS, HIDDEN)
    tensors[f"{BLOCK}router.bias"] = torch.randn(EXPERTS)
    whole = load(tmp_path, tensors, {"quant_method": "mxfp4"}, model_type="gpt_oss")
    for layer, own in ((whole, slice(INNER)), (load_as_rank(tmp_path, 0, (3, 4)), slice(144, 192))):
        order = torch.arange(2 * INNER).view(-1, 2)[own].T.flatten()
        gate_up, down = dequantized(layer)
        assert torch.equal(gate_up, expected["gate_up"][:, order])
        assert torch.equal(down, expected["down"][:, :, own])
        assert torch.equal(
            layer.experts.gate_up_bias, expected["gate_up_bias"][:, order].bfloat16()
        )
        assert torch.equal(layer.experts.down_bias, expected["down_bias"].bfloat16())


def test_modelopt_keeps_its_settings_in_a_file_of_their_own(tmp_path):
    tensors, gate_up, _ = write_block(SCHEMES["modelopt static"][2])
    with pytest.raises(ValueError, match="no quantization_config"):
        load(tmp_path, tensors, None)
    settings = tmp_path / "hf_quant_config.json"
    settings.write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert torch.equal(dequantized(load(tmp_path, tensors, None))[0], gate_up)
    settings.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_AWQ"}}))
    with pytest.raises(ValueError, match="NVFP4_AWQ"):
        load(tmp_path, tensors, None)


@pytest.mark.parametrize("writer", [SCHEMES["fp8 blocks"][2], unquantized])
def test_shared_experts_may_be_quantised_or_not(tmp_path, writer):
    _, quantization, routed = SCHEMES["fp8 blocks"]
    shared, gate_up, down = write_expert("shared_experts", writer)
    layer = load(tmp_path, write_block(routed)[0] | shared, quantization, n_shared_experts=1)
    assert torch.equal(layer.shared.gate_up, gate_up.bfloat16())
    assert torch.equal(layer.shared.down, down.bfloat16())


@pytest.mark.parametrize("scheme", ["fbgemm", "modelopt nvfp4"])
def test_llama4_stacks_and_transposes_its_quantised_experts(tmp_path, scheme):
    _, quantization, writer = SCHEMES[scheme]
    tensors, expected = {f"{BLOCK}router.weight": torch.randn(EXPERTS, HIDDEN)}, []
    for name, shape in {"gate_up": (2 * INNER, HIDDEN), "down": (HIDDEN, INNER)}.items():
        parts, matrices = zip(*(writer(*shape) for _ in range(EXPERTS)), strict=True)
        expected.append(torch.stack(matrices))
        for part in parts[0]:
            stack = torch.stack([one[part] for one in parts])
            ending = part.removeprefix("weight") if scheme == "fbgemm" else f"_{part}"
            upright = stack.dim() < 3 or (name, ending) == ("down", "_scale")
            key = f"{BLOCK}experts.{name}_proj{ending}".removesuffix("_weight")
            tensors[key] = stack if upright else stack.mT
    assert all(map(torch.equal, dequantized(load(tmp_path, tensors, quantization)), expected))


def test_quantised_latent_projections_are_dequantised(tmp_path):
    _, quantization, writer = SCHEMES["modelopt static"]
    tensors, expected = (
        write_block(writer)[0] | {f"{BLOCK}gate.weight": torch.ones(EXPERTS, 64)},
        [],
    )
    for name, shape in {"fc1": (HIDDEN, 64), "fc2": (64, HIDDEN)}.items():
        parts, matrix = writer(*shape)
        tensors |= {f"{BLOCK}{name}_latent_proj.{part}": t for part, t in parts.items()}
        expected.append(matrix.bfloat16())
    load(tmp_path, tensors, quantization, hidden_size=64, moe_latent_size=HIDDEN)
    latent = load_as_rank(tmp_path, 0, tp=(1, 2)).latent
    assert all(map(torch.equal, (latent.down, latent.up), expected))


def test_a_change_of_activation_scales_is_announced(tmp_path):
    quantization = compressed("float", 8, "channel", format="float-quantized")
    with pytest.warns(UserWarning, match="activations unquantised"):
        load(tmp_path, write_block(SCHEMES["fbgemm"][2])[0], quantization)


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [96, 96]}, r"\[96, 96\]"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (SCHEMES["gptq"][1] | {"desc_act": True}, "desc_act"),
        (SCHEMES["gptq"][1] | {"bits": 3}, "bits=3"),
        (SCHEMES["gptq"][1] | {"checkpoint_format": "marlin"}, "marlin"),
        (SCHEMES["awq"][1] | {"version": "gemv"}, "gemv"),
        (SCHEMES["awq"][1] | {"group_size": 96}, "group_size=96"),
        (compressed("int", 4, "group", group_size=32, actorder="group"), "actorder"),
        (compressed("int", 8, "channel", {"num_bits": 8}), "input_activations"),
        (compressed("int", 8, "channel", symmetric=False), "symmetric"),
        (compressed("float", 4, "group", group_size=64), "group_size=64"),
        (compressed("float", 6, "group", format="mxfp6-pack-quantized"), "mxfp6"),
        (compressed("int", 4, "group", group_size=32, symmetric="false"), "symmetric"),
        (SCHEMES["gptq"][1] | {"rotation": "hadamard"}, "rotation"),
        (SCHEMES["gptq"][1] | {"dynamic": {r"+:.*\.up_proj": {"bits": 8}}}, "bits=8"),
        (SCHEMES["int4 symmetric"][1] | {"transform_config": {"u": {}}}, "transform_config"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name(tmp_path, quantization, name):
    with pytest.raises(ValueError, match=f"{name}.* is not supported"):
        load(tmp_path, tiny.ordinary_block(), quantization)


@pytest.mark.parametrize(
    ("scheme", "part", "change", "message"),
    [
        ("gptq", "g_idx", lambda order: order.flip(0), "reordering"),
        ("fp8 blocks", "weight_scale_inv", lambda scales: scales[:1], "weight_scale is"),
        ("fp8 blocks", "weight_scale_inv", None, "has no weight_scale"),
        ("fp8 static", "input_scale", None, "has no input_scale"),
        ("int4 with zeros", "weight_zero_point", None, "has no weight_zero_point"),
    ],
)
def test_tensors_that_contradict_the_scheme_are_refused(tmp_path, scheme, part, change, message):
    _, quantization, writer = SCHEMES[scheme]
    tensors, name = write_block(writer)[0], f"{BLOCK}experts.2.up_proj.{part}"
    tensor = tensors.pop(name)
    with pytest.raises(ValueError, match=f"experts.2.up_proj.*{message}"):
        load(tmp_path, tensors | ({name: change(tensor)} if change else {}), quantization)


@pytest.mark.parametrize("unset", [torch.nan, 3e38])
def test_an_unset_input_scale_is_passed_over(tmp_path, unset):
    _, quantization, writer = SCHEMES["fp8 static"]
    tensors = write_block(writer)[0]
    scales = [tensors[f"{BLOCK}experts.{n}.down_proj.input_scale"] for n in range(EXPERTS)]
    scales[0].fill_(unset)
    assert load(tmp_path, tensors, quantization).experts.weights()[1].input_scale == max(scales[1:])


@pytest.mark.parametrize(
    ("scheme", "name", "message"),
    [
        ("compressed nvfp4", "experts.2.up_proj.weight_global_scale", "gate_up .*expert 2,"),
        ("modelopt nvfp4", "experts.3.down_proj.weight_scale_2", "down .*expert 3,"),
        (
            "compressed nvfp4",
            "shared_experts.down_proj.weight_global_scale",
            "down of .*shared_experts",
        ),
    ],
)
def test_an_unset_weight_scale_is_refused_by_its_expert(tmp_path, scheme, name, message):
    _, quantization, writer = SCHEMES[scheme]
    tensors = write_block(writer)[0] | write_expert("shared_experts", writer)[0]
    tensors[BLOCK + name] = torch.zeros_like(tensors[BLOCK + name])
    with pytest.raises(ValueError, match=f"{message}.*quantise the model again"):
        load(tmp_path, tensors, quantization, n_shared_experts=1)


def test_experts_of_two_kinds_are_refused(tmp_path):
    _, quantization, writer = SCHEMES["fbgemm"]
    tensors = {name: t for name, t in write_block(writer)[0].items() if "experts.1." not in name}
    with pytest.raises(ValueError, match=r"mix .*fp8_channel.* and .*unquantised"):
        load(tmp_path, tensors | write_expert("experts.1", unquantized)[0], quantization)


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if SCHEMES[name][0][:3] == "fp8"])
def test_the_config_alone_tells_the_fp8_format_that_loads(scheme: str) -> None:
    format, quantization, _ = SCHEMES[scheme]
    config = {"quantization_config": quantization}
    assert fp8_format(config) == fp8_format({"text_config": config}) == format
