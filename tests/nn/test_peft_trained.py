"""Whatever trains beside the adapters is saved, under each family's names in transformers."""

import copy
import json

import pytest
import torch
from torch import nn

import moe
from moe.nn.peft_families import join
from tests.hf import blocks, tiny
from tests.hf.test_families import NEEDED
from tests.nn.layers import LATENT, with_lora
from tests.support.oracle import EVERYTHING, assert_close, make_layer

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("plain")

# One family for each way of naming or storing a block.
KINDS = [
    *((name, {}) for name in ("qwen2_moe", "deepseek_v3", "granitemoeshared", "hunyuan_v1_moe")),
    *((name, {}) for name in ("hy_v3", "lfm2_moe", "minimax_m3_vl", "gpt_oss")),
    ("llama4_text", {"intermediate_size": 24}),
    ("nemotron_h", {"moe_latent_size": 8, "mlp_bias": True}),
]


def train(model, width=64):
    """Everything that can train moves by about a tenth."""
    model.train()(torch.randn(9, width)).square().sum().backward()
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.data -= 0.1 * parameter.data.std().nan_to_num(1) * parameter.grad.sign()
    for layer in model.modules():
        if isinstance(layer, moe.MoELayer) and layer.router.selection_bias is not None:
            layer.update_selection_bias(0.2)
    return model.eval()


def saved_whole(folder):
    return json.loads((folder / "adapter_config.json").read_text())["modules_to_save"]


def from_transformers(family, fields, folder):
    model, index, name = blocks.make_block(family, **NEEDED.get(family, {}) | fields)
    beside = getattr(model.get_submodule(name.rpartition(".")[0]), "shared_mlp", None)
    blocks.save_block(folder, model, name)
    if beside is not None:
        beside.to_empty(device="cpu").apply(lambda m: getattr(m, "reset_parameters", int)())
        tensors = tiny.safetensors.load_file(file := folder / "model.safetensors")
        tensors |= beside.state_dict(prefix=join(name, "^shared_mlp."))
        tiny.safetensors.save_file({key: t.clone() for key, t in tensors.items()}, file)
    return model, name, moe.MoELayer.from_pretrained(folder, index)


def their_output(model, name, x):
    beside = getattr(model.get_submodule(name.rpartition(".")[0]), "shared_mlp", lambda _: 0)
    return tiny.block_output(model.get_submodule(name), x) + beside(x)


@pytest.mark.parametrize(("family", "fields"), KINDS, ids=str)
def test_a_trained_layer_goes_through_peft_and_back(family, fields, tmp_path):
    model, name, layer = from_transformers(family, fields, tmp_path)
    fresh, x = copy.deepcopy(layer), torch.randn(1, 20, tiny.HIDDEN)
    moe.save_lora({name: train(with_lora(layer), tiny.HIDDEN)}, tmp_path / "ours")
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "ours")
    assert_close({"out": their_output(model, name, x)}, {"out": layer(x)}, 1e-4)
    # PEFT cannot save a buffer of the block itself, which is where these two keep their bias.
    adapted.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    source = "ours" if family in ("hy_v3", "lfm2_moe") else "theirs"
    moe.load_lora({name: fresh}, tmp_path / source)
    assert_close(fresh.state_dict(), layer.state_dict(), 0)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_peft_gets_the_experts_of_a_layer_that_trained_without_adapters(family, tmp_path):
    model, name, layer = from_transformers(family, {}, tmp_path)
    other = name.replace(".3.", ".1.")
    model.get_submodule(other).to_empty(device="cpu")
    fresh, x = copy.deepcopy(layer), torch.randn(1, 20, tiny.HIDDEN)
    layers = {other: with_lora(copy.deepcopy(layer)), name: train(layer, tiny.HIDDEN)}
    moe.save_lora(layers, tmp_path)
    peft.PeftModel.from_pretrained(model, tmp_path)
    assert_close({"out": their_output(model, name, x)}, {"out": layer(x)}, 1e-4)
    moe.load_lora({name: fresh}, tmp_path)
    assert_close(fresh.state_dict(), layer.state_dict(), 0)


def test_peft_refuses_a_layer_of_no_known_family_until_it_is_named(tmp_path):
    model, name, layer = from_transformers("qwen2_moe", {}, tmp_path)
    layer.model_type, x = None, torch.randn(1, 20, tiny.HIDDEN)
    moe.save_lora({name: train(with_lora(layer), tiny.HIDDEN)}, tmp_path)
    with pytest.raises(KeyError, match=name):
        peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path)
    with pytest.raises(ValueError, match="model_type='qwen2'"):
        moe.save_lora({name: layer}, tmp_path, model_type="qwen2")
    moe.save_lora({name: layer}, tmp_path, model_type="qwen2_moe")
    peft.PeftModel.from_pretrained(model, tmp_path)
    assert_close({"out": their_output(model, name, x)}, {"out": layer(x)}, 1e-4)


def test_adapters_beside_the_block_are_refused(tmp_path):
    model, name, layer = from_transformers("granitemoeshared", {}, tmp_path)
    targets = {"target_modules": [join(name, "^shared_mlp.input_linear")]}
    targets["target_parameters"] = [f"{name}.experts.down_proj"]
    adapted = peft.get_peft_model(model, peft.LoraConfig(**targets, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with pytest.raises(ValueError, match=r"also holds .*shared_mlp"):
        moe.load_lora({name: layer}, tmp_path / "adapter")


def test_all_that_trains_in_a_model_comes_back_even_if_it_was_frozen_since(tmp_path):
    first, second = make_layer(**EVERYTHING, **LATENT), make_layer()
    model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), first, second, nn.LayerNorm(64))
    fresh = copy.deepcopy(model)
    with_lora(first)
    train(model)[1].requires_grad_(False)
    moe.save_lora(model, tmp_path, interleaved=False)
    assert not any(".0." in key for key in peft.load_peft_weights(tmp_path, "cpu"))
    moe.load_lora(fresh, tmp_path, interleaved=False)
    assert_close(fresh.state_dict(), model.state_dict(), 0)


def test_what_has_not_changed_is_not_saved(tmp_path):
    layer = with_lora(make_layer(selection_bias=True, shared_intermediate_size=8))
    moe.save_lora({"mlp": layer.bfloat16()}, tmp_path, model_type="deepseek_v3")
    assert saved_whole(tmp_path) is None
    layer.router.requires_grad_(False), layer.shared.requires_grad_(False)
    moe.save_lora({"mlp": train(layer.float())}, tmp_path, model_type="deepseek_v3")
    assert "mlp.gate" in saved_whole(tmp_path)  # for its selection bias


def test_a_resumed_layer_still_saves_what_it_was_given(tmp_path):
    first, second = copy.deepcopy(base := make_layer()), copy.deepcopy(base)
    moe.save_lora(train(with_lora(first)), tmp_path)
    moe.load_lora(second.requires_grad_(False), tmp_path)
    second.load_state_dict(first.state_dict())
    moe.save_lora(second, tmp_path)
    moe.load_lora(base, tmp_path)
    assert_close(base.state_dict(), first.state_dict(), 0)


def test_experts_that_train_beside_their_adapters_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"state_dict\(\)"):
        moe.save_lora(with_lora(make_layer()).requires_grad_(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_adapter_replaces_all_of_the_one_before(tmp_path):
    base = nn.Sequential(make_layer(shared_intermediate_size=8), make_layer())
    base.extend([nn.Linear(64, 64), nn.Linear(64, 64)])
    base[3].weight = base[2].weight
    both, one, x = copy.deepcopy(base), copy.deepcopy(base), torch.randn(9, 64)
    with_lora(both[0]), with_lora(both[1]), with_lora(one.requires_grad_(False)[1])
    for model, folder in ((both, "both"), (one, "one")):
        moe.save_lora(train(model), tmp_path / folder)
    for model, folder in ((both, "both"), (one, "one"), (both, "both")):
        moe.load_lora(base, tmp_path / folder)
        assert_close({"out": base(x)}, {"out": model(x)}, 1e-6)


def test_weights_that_were_loaded_after_add_lora_are_the_base(tmp_path):
    saved, layer = with_lora(make_layer()), make_layer().add_lora(4, 6)
    moe.save_lora(saved, tmp_path)
    layer.load_state_dict({k: t for k, t in saved.state_dict().items() if "lora" not in k}, False)
    moe.load_lora(layer, tmp_path)
    assert_close(layer.state_dict(), saved.state_dict(), 0)
