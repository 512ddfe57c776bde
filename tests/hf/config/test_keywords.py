"""Configs are read by field. The fields here are those of the published config.json files."""

import json
from types import SimpleNamespace

import pytest
import torch

from moe import MoELayer
from moe.hf.config.keywords import read_config, read_sizes

ORDINARY = {
    "model_type": "brand_new",
    "scoring_func": "softmax",
    "hidden_size": 32,
    "intermediate_size": 128,
    "moe_intermediate_size": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 8,
    "norm_topk_prob": True,
}
KIMI = {
    "model_type": "kimi_k2",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 384,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "num_hidden_layers": 61,
    "routed_scaling_factor": 2.827,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
HUNYUAN = {
    "model_type": "hunyuan_image_3_moe",
    "hidden_size": 4096,
    "intermediate_size": 3072,
    "moe_intermediate_size": [3072] * 32,
    "num_experts": 64,
    "moe_topk": [8] * 32,
    "num_shared_expert": [1] * 32,
    "use_mixed_mlp_moe": True,
    "moe_layer_num_skipped": 0,
    "n_group": False,
    "topk_group": False,
    "norm_topk_prob": True,
}
NEMOTRON = {
    "model_type": "nemotron_h",
    "hidden_size": 2688,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "mlp_hidden_act": "relu2",
    "n_group": 1,
    "n_groups": 8,
    "hybrid_override_pattern": "MEMEM*E",
}
STEP = {
    "model_type": "step3p7",
    "hidden_size": 4096,
    "moe_intermediate_size": 1280,
    "moe_num_experts": 288,
    "moe_top_k": 8,
    "share_expert_dim": 1280,
    "moe_router_activation": "sigmoid",
    "moe_router_scaling_factor": 3.0,
    "use_moe_router_bias": True,
    "norm_expert_weight": True,
    "need_fp32_gate": True,
    "moe_every_n_layer": 1,
    "moe_layers_enum": "3,4,6",
}
SCOUT = {
    "model_type": "llama4",
    "vision_config": {"hidden_size": 1408},
    "text_config": {
        "model_type": "llama4_text",
        "hidden_size": 5120,
        "intermediate_size": 8192,
        "intermediate_size_mlp": 16384,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
    },
}


@pytest.mark.parametrize(
    ("config", "sizes", "rules"),
    [
        (ORDINARY, (32, 16, 4, 2, 0), {"scoring": "softmax", "renormalize": True}),
        (KIMI, (7168, 2048, 384, 8, 2048), {"routed_scaling_factor": 2.827, "num_groups": 1}),
        ({"text_config": KIMI}, (7168, 2048, 384, 8, 2048), {"selection_bias": True}),
        (HUNYUAN, (4096, 3072, 64, 8, 3072), {"scoring": "softmax", "router_dtype": torch.float32}),
        (HUNYUAN | {"use_mixed_mlp_moe": False}, (4096, 3072, 64, 8, 0), {"num_groups": 1}),
        (STEP, (4096, 1280, 288, 8, 1280), {"routed_scaling_factor": 3.0, "selection_bias": True}),
        (NEMOTRON, (2688, 1856, 128, 6, 3712), {"activation": "relu2", "num_groups": 1}),
        (SCOUT, (5120, 8192, 16, 1, 8192), {"weight_on_input": True, "renormalize": False}),
    ],
)
def test_published_fields_give_the_published_layer(config, sizes, rules):
    found = read_config(config)
    names = "hidden_size", "intermediate_size", "num_experts", "top_k", "shared_intermediate_size"
    assert tuple(found[name] for name in names) == sizes
    assert found.items() >= rules.items()
    assert MoELayer.from_config(config, device="meta").experts.down.shape[1:] == sizes[:2]


def test_every_kind_of_source_gives_the_same_layer(tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes(json.dumps(ORDINARY, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    (weights := tmp_path / "model.safetensors").write_bytes(b"")
    for source in (path, str(path), tmp_path, weights, SimpleNamespace(**ORDINARY)):
        assert read_config(source) == read_config(ORDINARY)


@pytest.mark.parametrize(
    ("changes", "override"),
    [
        ({"num_experts": None}, {"num_experts": 4}),
        ({"num_experts": "four"}, {"num_experts": 4}),
        ({"num_local_experts": 8}, {"num_experts": 4}),
        ({"num_experts_per_tok": None}, {"top_k": 2}),
        ({"num_experts_per_tok": [2, 3]}, {"top_k": 2}),
        ({"model_type": "qwen3_moe", "moe_intermediate_size": None}, {"intermediate_size": 16}),
        ({"scoring_func": None, "routed_scaling_factor": 2.5}, {"scoring": "sigmoid"}),
        ({"scoring_func": "sparsemax"}, {"scoring": "sigmoid"}),
        ({"hidden_act": "xielu"}, {"activation": "geglu"}),
        ({"swiglu_limit": 10.0, "hidden_act": "gelu"}, {"activation": "geglu"}),
        ({"swiglu_limit": [7, 0]}, {"activation": "swiglu"}),
        ({"activation_situ_beta": 4}, {"activation": "swiglu"}),
        ({"model_type": "qwen3_moe", "hidden_act": "relu2"}, {"activation": "swiglu"}),
        (
            {"model_type": None, "swiglu_limit": 7, "n_shared_experts": 1},
            {"shared_activation": "swiglu"},
        ),
        ({"swiglu_limit": 7}, {"activation": "swiglu_step"}),
        ({"expert_swiglu_limit_list": [4] * 8}, {"activation": "swiglu(limit=4)"}),
        ({"swiglu_alpha": 1.5}, {"activation": "swiglu_clamped(alpha=1.5)"}),
        ({"norm_topk_prob": None}, {"renormalize": False}),
        ({"scoring_func": None}, {"scoring": "sigmoid"}),
        (
            {"model_type": None, "scoring_func": None, "use_expert_bias": True},
            {"scoring": "sigmoid"},
        ),
        ({"scoring_func": "softmax", "n_group": 2, "topk_group": 1}, {"selection_bias": True}),
        (
            {"model_type": "llama4", "norm_topk_prob": None, "scoring_func": "softmax"},
            {"scoring": "softmax"},
        ),
        ({"topk_method": "sinkhorn", "scoring_func": "softmax"}, {"selection_bias": False}),
        ({"share_expert_dim": 8, "n_shared_experts": 3}, {"shared_intermediate_size": 8}),
        ({"norm_topk_prob": "no"}, {"renormalize": False}),
    ],
)
def test_a_missing_or_ambiguous_field_names_the_override_that_fixes_it(changes, override):
    with pytest.raises(ValueError, match=f"{next(iter(override))}="):
        read_config(ORDINARY | changes)
    assert read_config(ORDINARY | changes, **override).items() >= override.items()


@pytest.mark.parametrize("limits", [{}, {"share_expert_swiglu_limit_list": [7] * 8}])
def test_an_unlisted_familys_clamp_is_stated_for_the_shared_experts_too(limits):
    config = ORDINARY | {"swiglu_limit": 4, "n_shared_experts": 1} | limits
    with pytest.raises(ValueError, match="shared_activation="):
        read_config(config, activation="swiglu_step(limit=4)")
    stated = {"activation": "swiglu_step(limit=4)", "shared_activation": "swiglu_step"}
    assert read_config(config, **stated).items() >= stated.items()


def test_a_config_of_no_model_takes_the_usual_values():
    found = read_config(ORDINARY | {"model_type": None, "norm_topk_prob": None, "swiglu_limit": 4})
    assert found["renormalize"] and found["activation"] == "swiglu(limit=4.0)"


def test_lists_are_read_at_the_layer():
    assert MoELayer.from_config(ORDINARY | {"num_experts_per_tok": [2, 3]}, layer=1).top_k == 3
    varied = ORDINARY | {"per_layer_config": {"01": {"num_experts_per_tok": 3}}}
    assert [read_config(varied, layer)["top_k"] for layer in range(3)] == [2, 3, 2]
    with pytest.raises(ValueError, match="num_experts_per_tok differs by layer"):
        read_config(varied)


@pytest.mark.parametrize(
    ("config", "layer", "sparse"),
    [
        (KIMI, 0, "1, 2, 3, ..., 60"),
        (KIMI, 61, "1, 2, 3, ..., 60"),
        (NEMOTRON, 2, "1, 3, 6"),
        (STEP, 5, "3, 4, 6"),
        (ORDINARY | {"expert_layer_period": 4, "expert_layer_offset": 1}, 4, "1, 5"),
        (ORDINARY | {"decoder_sparse_step": 2, "mlp_only_layers": [3]}, 3, "1, 5, 7"),
        (ORDINARY | {"moe_layers": [2, 4]}, 3, "2, 4"),
    ],
)
def test_a_layer_without_experts_lists_those_with(config, layer, sparse):
    with pytest.raises(ValueError, match=f"layer={layer} .* MoE layers are {sparse}$"):
        read_config(config, layer)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "phimoe"},
        {"model_type": "gemma4_text", "hidden_activation": "xielu"},
        {"model_type": "deepseek_v4", "moe_latent_size": 8},
    ],
)
def test_a_block_that_the_layer_cannot_be_is_refused_but_has_sizes(changes):
    with pytest.raises(ValueError, match="register_transformers"):
        read_config(ORDINARY | changes, layer=2)
    assert read_sizes(ORDINARY | changes, layer=2)["hidden_size"] == changes.get(
        "moe_latent_size", 32
    )


@pytest.mark.parametrize("text", ["", '{"hidden_size": 3', "[]", "[" * 100_000], ids=len)
def test_a_broken_file_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=r"config\.json"):
        read_config(tmp_path)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(2**33)
    with pytest.raises(ValueError, match=r"config\.json.*MiB"):
        read_config(tmp_path)


def test_a_missing_path_is_not_taken_for_a_hub_id(tmp_path):
    for path in (tmp_path / "absent", "~nobody-here/model"):
        with pytest.raises(ValueError, match="was not found"):
            read_config(path)
    with pytest.raises(ValueError, match="is no path"):
        read_config("x" * 5000)
    with pytest.raises(ValueError, match=r"no config\.json"):
        read_config(tmp_path)
