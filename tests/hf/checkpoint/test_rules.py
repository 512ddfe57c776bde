"""A scheme's rules for single modules apply to the names that the checkpoint has."""

import json
from functools import partial

import pytest
import torch

from moe.integrations.serving.checkpoint import read_experts
from tests.hf import stored
from tests.hf.checkpoint.written import (
    EXPERTS,
    dequantized,
    load,
    unquantized,
    write_block,
    write_expert,
)
from tests.hf.stored import SCHEMES, compressed
from tests.hf.tiny import BLOCK


def test_the_config_group_that_names_the_experts_wins(tmp_path):
    _, experts, writer = SCHEMES["int4 symmetric"]
    quantization = compressed("float", 4, "tensor_group")
    own = experts["config_groups"]["g"] | {"targets": [r"re:.*\.experts\..*"]}
    quantization["config_groups"]["experts"] = own
    assert load(tmp_path, write_block(writer)[0], quantization).experts.format == "int4"


def renamed(tensors, *pairs):
    for old, new in pairs:
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


NUMBERED = ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")


def test_groups_target_the_checkpoints_own_names(tmp_path):
    _, experts, writer = SCHEMES["int4 symmetric"]
    quantization = compressed("float", 4, "tensor_group")
    quantization["config_groups"]["g"]["targets"] = [r"re:.*(self_attn|down_proj).*"]
    quantization["config_groups"]["e"] = experts["config_groups"]["g"] | {
        "targets": ["re:.*w[123]$"]
    }
    tensors, *expected = write_block(writer)
    layer = load(tmp_path, renamed(tensors, *NUMBERED), quantization)
    assert all(map(torch.equal, dequantized(layer), expected))


def only_attention(quantization):
    group = quantization["config_groups"]["g"] | {"targets": ["re:.*self_attn.*"]}
    return quantization | {"config_groups": {"g": group}}


@pytest.mark.parametrize(
    "quantization",
    [
        compressed("int", 3, "group") | {"ignore": ["re:.*experts.*"]},
        only_attention(compressed("int", 3, "group")),
        {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ", "exclude_modules": ["*.mlp*"]},
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": {}},
        {"quant_method": "awq", "bits": 3, "modules_to_not_convert": ["experts"]},
        {"quant_method": "gptq", "bits": 3, "dynamic": {"-:.*experts.*": {}}},
        {"quant_method": "bitsandbytes", "llm_int8_skip_modules": ["mlp.experts"]},
    ],
)
def test_experts_that_a_scheme_leaves_out_load_whatever_it_is(tmp_path, quantization):
    tensors, _, down = write_block(unquantized)
    assert torch.equal(load(tmp_path, tensors, quantization).experts.down, down)
    assert read_experts(tmp_path).scheme.format == "bf16"


def test_gptq_takes_a_modules_own_group_size(tmp_path):
    _, quantization, writer = SCHEMES["gptq with zeros"]
    rules = {
        "group_size": 128,
        "bits": 8,
        "dynamic": {"+:.*experts.*": {"bits": 4, "group_size": 32}},
    }
    tensors, *expected = write_block(writer)
    assert all(
        map(torch.equal, dequantized(load(tmp_path, tensors, quantization | rules)), expected)
    )


@pytest.mark.parametrize("by_matrix", [False, True])
def test_mixed_precision_gives_each_module_its_algorithm(tmp_path, by_matrix):
    tensors, *expected = write_block(stored.nvfp4)
    modules = {name.rpartition(".")[0] for name in tensors} if by_matrix else [f"{BLOCK}experts"]
    layers = {name: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for name in modules}
    layers[f"{BLOCK}shared_experts"] = {"quant_algo": "MXFP8"}
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings), encoding="utf-16")
    shared, _, down = write_expert("shared_experts", SCHEMES["modelopt mxfp8"][2])
    layer = load(tmp_path, tensors | shared, None, n_shared_experts=1)
    assert all(map(torch.equal, dequantized(layer), expected))
    assert torch.equal(layer.shared.down, down.bfloat16())
    assert read_experts(tmp_path).scheme.format == "nvfp4"


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_deepseek_v4_has_fp4_experts_beside_an_fp8_shared_one(tmp_path, format):
    tensors, *expected = write_block(stored.fp4 if format == "mxfp4" else stored.nvfp4)
    writer = partial(stored.fp8_exponents, block=(128, 128), name="scale")
    shared, gate_up, _ = write_expert("shared_experts", writer)
    tensors |= shared | {f"{BLOCK}gate.bias": (bias := torch.randn(EXPERTS))}
    quantization = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    if format == "nvfp4":
        quantization["quantized_layers"] = {"layers.0.ffn.experts": {"quant_algo": "NVFP4"}}
    config = {"model_type": "deepseek_v4", "expert_dtype": "fp4", "num_hash_layers": 0}
    tensors = renamed(tensors, (BLOCK, "layers.0.ffn."), *NUMBERED)
    layer = load(tmp_path, tensors, quantization, **config)
    assert layer.experts.format == format and all(map(torch.equal, dequantized(layer), expected))
    assert torch.equal(layer.shared.gate_up, gate_up.bfloat16())
    assert torch.equal(layer.router.selection_bias, bias)
