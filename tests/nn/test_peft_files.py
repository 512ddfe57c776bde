"""Adapters go to PEFT and come from it, around transformers' own blocks."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import moe
from tests.nn.layers import with_lora
from tests.support.oracle import assert_close, make_layer

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

BLOCK = "model.layers.0.mlp"
BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
SIZES = {"hidden_size": 24, "num_hidden_layers": 1, "vocab_size": 8, "initializer_range": 0.2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 24},
}
pytestmark = pytest.mark.usefixtures("plain")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each family: transformers' model, and the same block as a layer."""
    found = {}
    for family, sizes in FAMILIES.items():
        config = transformers.AutoConfig.for_model(family, **SIZES, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(
            config, experts_implementation="eager"
        )
        model.save_pretrained(folder := tmp_path_factory.mktemp(family))
        found[family] = model, moe.MoELayer.from_pretrained(folder, 0)
    return found


def block_output(adapted, x):
    out = adapted.get_base_model().get_submodule(BLOCK)(x)
    return out[0] if isinstance(out, tuple) else out


def by_peft(model, folder, **settings):
    settings = {"r": 4, "lora_alpha": 6, "target_modules": [], "target_parameters": BOTH} | settings
    config = peft.LoraConfig(**settings, init_lora_weights=False)
    (adapted := peft.get_peft_model(model, config)).save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"use_rslora": True, "rank_pattern": {"down_proj": 2}}),
        ("qwen3_moe", {"target_parameters": BOTH[:1]}),
        ("qwen3_moe", {"target_parameters": BOTH[1:], "alpha_pattern": {"down_proj": 3}}),
        ("qwen3_moe", {"target_modules": ["q_proj"]}),
        ("gpt_oss", {}),
    ],
    ids=str,
)
def test_pefts_adapters_load(models, family, settings, tmp_path):
    (model, layer), x = copy.deepcopy(models[family]), torch.randn(1, 9, 24)
    adapted = by_peft(model, tmp_path, **settings)
    moe.load_lora({BLOCK: layer}, tmp_path, interleaved=family == "gpt_oss")
    assert_close({"out": layer(x)}, {"out": block_output(adapted, x)})


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_ours_and_finds_the_same_gradients(models, family, tmp_path):
    (model, layer), x = copy.deepcopy(models[family]), torch.randn(1, 9, 24)
    layers, interleaved = {BLOCK: with_lora(layer)}, family == "gpt_oss"
    moe.save_lora(layers, tmp_path / "before", interleaved=interleaved)
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "before", is_trainable=True)
    ours, theirs = layer(x), block_output(adapted, x)
    assert_close({"out": ours}, {"out": theirs})
    (ours.square().sum() + theirs.square().sum()).backward()
    for name, parameter in (*layer.named_parameters(), *adapted.named_parameters()):
        if "lora" in name:
            parameter.data = parameter.grad
    moe.save_lora(layers, tmp_path / "ours", interleaved=interleaved)
    adapted.save_pretrained(tmp_path / "theirs")
    files = (tmp_path / side / "adapter_model.safetensors" for side in ("ours", "theirs"))
    assert_close(*map(load_file, files), 1e-4)


@pytest.mark.parametrize("targets", [["gate_proj", "up_proj", "down_proj"], ["up_proj"]], ids=str)
def test_adapters_on_each_experts_linear_layers_load(targets, tmp_path):
    """transformers 4 had a module for each expert."""
    layer, model = make_layer(), nn.Module()
    model.experts = nn.ModuleList(nn.Module() for _ in range(4))
    for expert, gate_up, down in zip(model.experts, *layer.experts.weights(), strict=True):
        for name, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
            expert.add_module(f"{name}_proj", linear := nn.Linear(*weight.T.shape, bias=False))
            linear.weight.data = weight.detach().clone()
    settings = {"target_parameters": None, "rank_pattern": {"2.up_proj": 7}}
    by_peft(model, tmp_path, target_modules=targets, **settings).merge_and_unload()
    moe.load_lora(layer, tmp_path)
    gate_up = [torch.cat((e.gate_proj.weight, e.up_proj.weight)) for e in model.experts]
    expected = torch.stack(gate_up), torch.stack([e.down_proj.weight for e in model.experts])
    assert_close(dict(enumerate(layer.merge_lora().experts.weights())), dict(enumerate(expected)))


def test_factors_that_traded_places_load(tmp_path):
    """PEFT takes a module that says so to hold [E, depth, rows], as older releases took all."""
    layer, model = make_layer(), nn.Module()
    model.experts = nn.Module()
    model.experts.is_transposed = True
    model.experts.gate_up_proj, model.experts.down_proj = copy.deepcopy(layer.experts.weights())
    names = ["experts.gate_up_proj", "experts.down_proj"]
    by_peft(model, tmp_path, target_parameters=names).merge_and_unload()
    moe.load_lora(layer, tmp_path)
    merged = layer.merge_lora().experts.weights()
    assert_close(dict(enumerate(merged)), dict(enumerate(model.experts.parameters())))


def test_a_models_adapters_keep_their_ranks_and_scales(tmp_path):
    model = nn.Sequential(make_layer(), make_layer(activation="relu2"), make_layer())
    fresh, x = copy.deepcopy(model), torch.randn(5, 64)
    with_lora(model[0]), with_lora(model[1], 2, 5)
    moe.save_lora(torch.compile(model), tmp_path)
    moe.load_lora(fresh, tmp_path)
    assert_close(fresh.state_dict(), model.state_dict(), 0)
    assert torch.equal(fresh(x), model(x))


@pytest.mark.parametrize(
    ("settings", "extra", "options", "message"),
    [
        ({"peft_type": "IA3"}, None, {}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, None, {}, "init_lora_weights='pissa'"),
        ({"lora_alpha": "6"}, None, {}, "lora_alpha='6'"),
        ({"rank_pattern": {"(": 1}}, None, {}, "regular expressions"),
        ({"r": 2}, None, {}, "not rank 2"),
        ({}, "base_model.model.gate.lora_A.weight", {}, "also holds gate.lora_A"),
        ({}, None, {"intermediate_size": 16}, "trained on"),
        ({}, None, {"num_experts": 3}, "trained on"),
        ({}, None, {"expert_bias": True}, "interleaved=True"),
    ],
)
def test_what_does_not_fit_is_named_and_changes_nothing(
    settings, extra, options, message, tmp_path
):
    moe.save_lora(with_lora(make_layer()), tmp_path)
    config, tensors = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    if extra:
        stored = {name: tensor.clone() for name, tensor in load_file(tensors).items()}
        save_file(stored | {extra: torch.ones(1)}, tensors)
    with pytest.raises(ValueError, match=message):
        moe.load_lora(layer := make_layer(**options), tmp_path)
    assert layer.experts.down.requires_grad


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(ValueError, match="add_lora"):
        moe.save_lora(layer := make_layer(), tmp_path)
    with pytest.raises(ValueError, match="lacks adapter_config"):
        moe.load_lora(layer, tmp_path)
    moe.save_lora({BLOCK: with_lora(make_layer())}, tmp_path)
    with pytest.raises(ValueError, match=f"but {BLOCK}"):
        moe.load_lora(layer, tmp_path)
    (tmp_path / "adapter_model.safetensors").write_bytes(b"version https")
    with pytest.raises(ValueError, match="damaged"):
        moe.load_lora(layer, tmp_path)
