"""Adapters go to PEFT and come from it, around transformers' own blocks.

These tests hold for every supported release of PEFT.
"""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import moe
from moe.nn import peft_config
from tests.nn.layers import with_lora
from tests.support.oracle import assert_close, make_layer

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

BLOCK = "model.layers.0.mlp"
BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
SIZES = {"hidden_size": 24, "num_hidden_layers": 1, "vocab_size": 8, "initializer_range": 0.2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
FAMILIES = {
    # H = 2I, and H = I for gpt-oss: one weight of each is square.
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 12},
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


def edit(folder, settings, change=dict):
    config, tensors = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    stored = change({name: tensor.clone() for name, tensor in load_file(tensors).items()})
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, tensors)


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
        ("gpt_oss", {"target_parameters": BOTH[1:]}),
    ],
    ids=str,
)
def test_pefts_adapters_load(models, family, settings, tmp_path):
    (model, layer), x = copy.deepcopy(models[family]), torch.randn(1, 9, 24)
    adapted = by_peft(model, tmp_path, **settings)
    moe.load_lora({BLOCK: layer}, tmp_path)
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


@pytest.mark.parametrize(
    "targets",
    [
        ["gate_proj", "up_proj", "down_proj"],
        ["up_proj"],
        ["1.gate_proj", "2.up_proj", "2.down_proj"],
    ],
    ids=str,
)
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
        ({"use_rslora": "false"}, None, {}, "true or false"),
        ({"use_dora": True}, None, {}, "use_dora=True"),
        ({"expert_order": "reversed"}, None, {}, "expert_order='reversed'"),
        ({"lora_B_layout": "tiled"}, None, {}, "lora_B_layout='tiled'"),
        ({"target_parameters": "down_proj"}, None, {}, "must list names"),
        ({}, "base_model.model.gate.weight", {}, "Router's weight"),
        ({}, "base_model.model.experts.4.up_proj.lora_A.weight", {}, "also holds experts.4"),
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
    edit(tmp_path, settings, lambda stored: stored | ({extra: torch.ones(1)} if extra else {}))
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


@pytest.mark.parametrize("version", ["0.18.1", "0.19.0", "0.19.1", "0.18.2.dev0@abc"])
def test_the_version_tells_the_sides_of_square_weights(version, tmp_path):
    """`test_pefts_adapters_load` shows that the installed release's version is read rightly."""
    options, x = {"activation": "relu2", "intermediate_size": 64}, torch.randn(5, 64)
    fresh = copy.deepcopy(layer := make_layer(**options))
    moe.save_lora(with_lora(layer), tmp_path, peft_version=version)
    moe.load_lora(fresh, tmp_path)
    assert torch.equal(fresh(x), layer(x))
    for unclear in (None, "0.19.1.dev0"):
        edit(tmp_path, {"peft_version": unclear, "inference_mode": True})
        with pytest.raises(ValueError, match='set "peft_version"'):
            moe.load_lora(fresh, tmp_path)


def test_square_weights_of_an_unknown_family_need_its_name(models, tmp_path):
    (model, layer), x = copy.deepcopy(models["qwen3_moe"]), torch.randn(1, 9, 24)
    expected = block_output(by_peft(model, tmp_path / "new", target_parameters=BOTH[:1]), x)
    moe.load_lora({BLOCK: (loaded := copy.deepcopy(layer))}, tmp_path / "new")
    moe.save_lora({BLOCK: loaded}, tmp_path, peft_version="0.18.1")
    edit(
        tmp_path,
        {"target_parameters": BOTH[:1]},
        lambda stored: {
            k.replace(".base_layer", ""): t for k, t in stored.items() if "_layer" in k
        },
    )
    layer.model_type = "unheard_of"
    with pytest.raises(ValueError, match="model_type="):
        moe.load_lora({BLOCK: layer}, tmp_path)
    moe.load_lora({BLOCK: layer}, tmp_path, model_type="qwen3_moe")
    assert_close({"out": layer(x)}, {"out": expected})


@pytest.mark.parametrize(
    ("settings", "regrouped"),
    [
        ({"lora_B_layout": "grouped_by_expert"}, "lora_B"),
        ({"lora_B_layout": "rank_major", "a_later_variant": None}, "nothing"),
        (
            {
                "unsloth_fused_expert_lora": {
                    "parameters": {"down_proj": {"lora_B_layout": "grouped_by_expert"}}
                }
            },
            "experts.lora_B",
        ),
    ],
)
def test_unsloths_order_of_columns_is_honoured(settings, regrouped, tmp_path):
    fresh, x = copy.deepcopy(layer := make_layer()), torch.randn(5, 64)
    moe.save_lora(with_lora(layer, rank=3), tmp_path)
    columns = [rank * 4 + expert for expert in range(4) for rank in range(3)]
    edit(
        tmp_path, settings, lambda s: s | {k: t[:, columns] for k, t in s.items() if regrouped in k}
    )
    moe.load_lora(fresh, tmp_path)
    assert torch.equal(fresh(x), layer(x))


def test_one_of_two_adapters_is_not_taken_for_the_other(tmp_path):
    moe.save_lora(with_lora(make_layer()), tmp_path)
    edit(tmp_path, {}, lambda stored: {k: t for k, t in stored.items() if "_layer" not in k})
    with pytest.raises(ValueError, match="has one adapter"):
        moe.load_lora(make_layer(), tmp_path)


def test_a_refusal_of_one_layer_changes_no_other(tmp_path):
    moe.save_lora(nn.Sequential(with_lora(make_layer()), with_lora(make_layer())), tmp_path)
    for second, message in (
        (make_layer().add_lora(2, 2), "rank 4"),
        (make_layer(device="meta"), "meta"),
    ):
        with pytest.raises(ValueError, match=message):
            moe.load_lora(model := nn.Sequential(make_layer(), second), tmp_path)
        assert not model[0].experts.lora_rank


def test_a_failed_save_leaves_the_earlier_one(tmp_path, monkeypatch):
    moe.save_lora(with_lora(make_layer()), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(json, "dumps", None)
    with pytest.raises(TypeError):
        moe.save_lora(with_lora(make_layer(), 2), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_patterns_match_as_in_peft():
    from peft.utils.other import get_pattern_key

    keys = [
        r"^a\.1\.up",
        "1.up",
        "a.1.3",
        r"\d.w2",
        r".*\.down$",
        "x|up",
        r"\x77\x33",
        "w[12]",
        ".*3",
    ]
    paths = [
        "a.1.up",
        "b.a.1.up",
        "a.123",
        "a.7.w2",
        "a.down",
        "down",
        "up",
        "a.w3",
        "w1",
        "a.z3",
        "x",
    ]
    for start in range(len(keys)):
        ranks = {key: 2 + keys.index(key) for key in keys[start:]}
        config = peft_config.AdapterConfig({"peft_type": "LORA", "r": 1, "rank_pattern": ranks})
        expected = [ranks.get(get_pattern_key(ranks, path), 1) for path in paths]
        assert [config.rank(path) for path in paths] == expected


@pytest.mark.parametrize("spell", [str, re.escape, lambda name: rf".*\.{name[6:]}$"])
def test_a_name_is_tried_against_one_pattern_of_many(spell):
    paths = [f"model.layers.{i}.mlp.experts.{e}.up_proj" for i in range(9) for e in range(60)]
    fields = {"rank_pattern": {spell(path): 1 + i for i, path in enumerate(paths)}}
    patterns = peft_config._Patterns(fields, "rank_pattern", "r")
    assert [patterns.find(path) for path in paths] == list(range(1, 541))
    assert sum(len(list(patterns._candidates(path))) for path in paths) == 540
