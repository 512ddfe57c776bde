"""Unquantised checkpoints: each family against its block in transformers, and faulty files."""

import json

import pytest
import torch
import torch.nn.functional as F

from moe import MoELayer
from moe.hf.checkpoint.tensors import Checkpoint
from moe.reference import relative_error
from tests.hf import tiny
from tests.hf.ranks import load_as_rank
from tests.hf.tiny import BLOCK, EXPERTS, HIDDEN, INNER


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_saved_model_gives_the_output_of_its_own_block(family, tmp_path, device):
    model, x = tiny.make_model(family), torch.randn(2, 9, HIDDEN)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    layer = MoELayer.from_pretrained(tmp_path, layer=1, device=device)
    with torch.no_grad():
        expected = tiny.block_output(tiny.moe_block(model), x)
        assert relative_error(layer(x.to(device)).cpu(), expected) < 1e-4
    fresh = MoELayer.from_config(model.config)
    assert repr(fresh) == repr(layer)


def test_granites_published_names_and_shared_expert(tmp_path):
    """transformers renames these tensors as it loads them."""
    shapes = {"input_linear": (2 * INNER, HIDDEN), "output_linear": (HIDDEN, INNER)}
    tensors = {"model.layers.0.block_sparse_moe.router.layer.weight": torch.randn(EXPERTS, HIDDEN)}
    for name, shape in shapes.items():
        tensors[f"model.layers.0.block_sparse_moe.{name}.weight"] = torch.randn(EXPERTS, *shape)
        tensors[f"model.layers.0.shared_mlp.{name}.weight"] = torch.randn(shape)
    layer = MoELayer.from_pretrained(
        tiny.save(tmp_path, tensors, shared_intermediate_size=INNER), 0
    )
    loaded = layer.router.weight, layer.experts.gate_up, layer.shared.gate_up
    for actual, expected in zip(
        (*loaded, layer.experts.down, layer.shared.down), tensors.values(), strict=True
    ):
        assert torch.equal(actual, expected)


def test_hunyuan_image_keeps_up_rows_first_and_its_router_in_fp32(tmp_path):
    router, tensors = torch.randn(EXPERTS, HIDDEN), {}
    for place in ("shared_mlp", *(f"experts.{e}" for e in range(EXPERTS))):
        tensors[f"{BLOCK}{place}.gate_and_up_proj.weight"] = torch.randn(2 * INNER, HIDDEN) / 4
        tensors[f"{BLOCK}{place}.down_proj.weight"] = torch.randn(HIDDEN, INNER)
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    config = {"model_type": "hunyuan_image_3_moe", "moe_topk": [2], "num_shared_expert": [1]}
    tiny.save(tmp_path, tensors | {f"{BLOCK}gate.wg.weight": router}, **config)
    layer = MoELayer.from_pretrained(tmp_path, layer=0)

    def mlp(place, row):
        up, gate = (tensors[f"{BLOCK}{place}.gate_and_up_proj.weight"].float() @ row).chunk(2)
        return tensors[f"{BLOCK}{place}.down_proj.weight"].float() @ (up * F.silu(gate))

    def block(row):
        scores, ids = (router @ row).softmax(0).topk(2)
        routed = sum(score * mlp(f"experts.{e}", row) for score, e in zip(scores, ids, strict=True))
        return routed / scores.sum() + mlp("shared_mlp", row)

    x = torch.randn(5, HIDDEN).bfloat16()
    assert torch.equal(layer.router.weight, router)
    assert relative_error(layer(x), torch.stack([block(row) for row in x.float()])) < 0.015


@pytest.mark.parametrize("prefix", ["language_model.model.layers.0.feed_forward.", BLOCK])
def test_the_block_is_found_beside_others_of_its_number(tmp_path, prefix):
    tensors = tiny.ordinary_block(prefix) | tiny.ordinary_block("mtp.layers.0.mlp.")
    tensors |= tiny.ordinary_block("model.layers.10.mlp.")
    layer = MoELayer.from_pretrained(tiny.save(tmp_path, tensors), layer=0)
    assert torch.equal(layer.router.weight, tensors[f"{prefix}gate.weight"])
    other = MoELayer.from_pretrained(tmp_path, layer=0, prefix="mtp.layers.0.mlp")
    assert torch.equal(other.router.weight, tensors["mtp.layers.0.mlp.gate.weight"])


def test_the_layer_owns_its_weights_and_trains(tmp_path):
    tiny.save(tmp_path, tiny.ordinary_block())
    layer = MoELayer.from_pretrained(tmp_path / "model.safetensors", 0, dtype=torch.bfloat16)
    (tmp_path / "model.safetensors").write_bytes(b"")
    layer(torch.randn(4, HIDDEN).bfloat16()).sum().backward()
    assert all(p.dtype == torch.bfloat16 and p.grad.norm() > 0 for p in layer.parameters())


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "llama4_text", "nemotron_h"])
def test_a_rank_gets_its_part_of_the_whole_layer(family, tmp_path):
    tiny.make_model(family).save_pretrained(tmp_path)
    whole = MoELayer.from_pretrained(tmp_path, layer=1).state_dict()
    part = load_as_rank(tmp_path, 1, tp=(1, 2), ep=(1, 2))
    loaded = {name: tensor.clone() for name, tensor in part.state_dict(keep_vars=True).items()}
    part.load_state_dict(whole)  # This cuts whole tensors by the layer's own rules.
    assert part.experts.down.shape[0] == EXPERTS // 2
    for name, expected in part.state_dict(keep_vars=True).items():
        assert torch.equal(loaded[name], expected), name


def test_only_this_layers_and_this_ranks_tensors_are_read(tmp_path, monkeypatch):
    tiny.make_model("qwen3_moe").save_pretrained(tmp_path)
    names, read = [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda *args: names.append(args[1]) or read(*args))
    load_as_rank(tmp_path, 1, ep=(3, 4))
    owners = {name.removeprefix("model.layers.1.mlp.").rsplit(".", 2)[0] for name in names}
    assert owners == {"gate", "experts.6", "experts.7"}


def test_only_the_layers_shards_are_fetched_from_the_hub(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    model, fetched = tiny.make_model("mixtral"), set()
    model.save_pretrained(tmp_path, max_shard_size="20KB")

    def download(repository, file, revision):
        assert (repository, revision) == ("someone/tiny", "v2")
        fetched.add(file)
        return tmp_path / file

    monkeypatch.setattr(hub, "hf_hub_download", download)
    layer = MoELayer.from_pretrained("someone/tiny", layer=1, revision="v2")
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in files.items() if ".1.block_sparse_moe." in name}
    assert {file for file in fetched if file.endswith(".safetensors")} == needed
    assert needed < set(files.values())
    assert torch.equal(layer.experts.down, tiny.moe_block(model).experts.down_proj)


@pytest.mark.parametrize(
    ("added", "config", "message"),
    [
        ({"gate.e_score_correction_bias": (EXPERTS,)}, {}, "pass selection_bias="),
        ({"shared_experts.up_proj.weight": (4, HIDDEN)}, {}, "pass shared_intermediate_size="),
        ({"experts.0.up_proj.pre_quant_scale": (HIDDEN,)}, {}, "pre_quant_scale"),
        ({"experts.3.up_proj.weight": (INNER, 5)}, {}, r"experts.3.up_proj: .* \[16, 5\]"),
        ({f"experts.{e}.up_proj.bias": (INNER,) for e in range(EXPERTS)}, {}, "expert_bias="),
        ({}, {"num_experts": EXPERTS - 1}, "experts.7"),
        ({}, {"num_experts": EXPERTS + 1}, "experts.8"),
        ({}, {"hidden_act": "relu2"}, "gate_proj"),
        ({}, {"n_shared_experts": 1}, "shared_intermediate_size=0"),
        ({}, {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}, "selection_bias=False"),
    ],
)
def test_tensors_and_config_must_agree(tmp_path, added, config, message):
    tensors = tiny.ordinary_block() | {BLOCK + name: torch.ones(s) for name, s in added.items()}
    with pytest.raises(ValueError, match=message):
        MoELayer.from_pretrained(tiny.save(tmp_path, tensors, **config), layer=0)


def test_an_override_may_drop_the_shared_expert(tmp_path):
    tiny.make_model("qwen2_moe").save_pretrained(tmp_path)
    assert MoELayer.from_pretrained(tmp_path, 1, shared_intermediate_size=0).shared is None


def test_the_layer_must_be_given_and_exist(tmp_path):
    tiny.save(tmp_path, tiny.ordinary_block())
    for layer in (None, -1, 1):
        with pytest.raises(ValueError, match="layer="):
            MoELayer.from_pretrained(tmp_path, layer)


def test_pickles_and_cut_files_are_refused(tmp_path):
    file = tiny.save(tmp_path, tiny.ordinary_block()) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        MoELayer.from_pretrained(tmp_path, layer=0)
    file.unlink()
    torch.save(tiny.ordinary_block(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="convert it to safetensors"):
        MoELayer.from_pretrained(tmp_path, layer=0)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("absent.safetensors", "lacks absent"),
        ("pytorch_model.bin", "only safetensors"),
        ("../model.safetensors", "inside the model's folder"),
    ],
)
def test_an_index_must_name_the_folders_own_shards(tmp_path, file, message):
    tiny.save(tmp_path, tensors := tiny.ordinary_block())
    index = {"weight_map": dict.fromkeys(tensors, file)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=message):
        MoELayer.from_pretrained(tmp_path, layer=0)
