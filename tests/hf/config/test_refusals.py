"""A field is honoured or named in an error, whatever it holds."""

import random
import re

import pytest

from moe import MoELayer
from moe.hf.config import names, schedule
from moe.hf.config.keywords import read_config, read_sizes
from moe.integrations.serving.checkpoint import read_experts
from tests.hf.config.test_keywords import HUNYUAN, KIMI, NEMOTRON, ORDINARY, STEP
from tests.hf.stored import SCHEMES


@pytest.mark.parametrize(
    ("field", "value", "keyword"),
    [
        ("router_temperature", 2.0, {"scoring": "softmax"}),
        ("moe_output_scale", 2.0, {"routed_scaling_factor": 2.0}),
        ("normalize_expert_weights", False, {"renormalize": False}),
        ("shared_expert_sink", True, {"shared_intermediate_size": 0}),
        ("hidden_act_limit", 3, {"activation": "swiglu(limit=3)"}),
        ("expert_capacity", 64, {}),
        ("moe_drop_tokens", True, {}),
        ("zero_expert_num", 4, {}),
    ],
)
def test_a_field_that_nothing_reads_is_refused_until_it_is_waived(field, value, keyword):
    config = ORDINARY | {field: value}
    with pytest.raises(ValueError, match=f"has {field}=.* pass {next(iter(keyword), field)}="):
        read_config(config, top_k=1)
    for waiver in filter(None, (keyword, {field: None})):
        assert MoELayer.from_config(config, device="meta", **waiver).num_experts == 4
    assert read_sizes(config) == read_sizes(ORDINARY)


def test_fields_of_other_parts_are_left_alone():
    others = (
        "index_topk attn_output_gate mamba_hidden_act router_aux_loss_coef top_k zero_expert_num"
    )
    assert read_config(ORDINARY | dict.fromkeys(others.split(), 0)) == read_config(ORDINARY)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("use_expert_bias", "false"),
        ("norm_topk_prob", 0.5),
        ("use_mixed_mlp_moe", "no"),
        ("routed_scaling_factor", True),
        ("routed_scaling_factor", float("nan")),
        ("swiglu_limit", "7"),
        ("hidden_act", 1),
        ("n_group", 1.5),
        ("first_k_dense_replace", "1"),
        ("mlp_only_layers", "0"),
        ("mlp_layer_types", "sparse"),
        ("text_config", "{}"),
        ("model_type", ["kimi_k2"]),
        ("hidden_size", 2**20 + 1),
        ("num_hidden_layers", 10**18),
    ],
)
def test_a_field_of_the_wrong_type_or_size_is_named(field, value):
    with pytest.raises(ValueError, match=f"the config has {field}="):
        read_config(KIMI | {field: value})


def test_nesting_has_a_limit():
    config = dict(ORDINARY)
    config["text_config"] = config
    with pytest.raises(ValueError, match="nests over 8"):
        read_config(config)


def test_a_hash_routed_layer_is_named_with_the_layers_that_load():
    config = KIMI | {"model_type": "deepseek_v4", "first_k_dense_replace": 0, "num_hash_layers": 2}
    with pytest.raises(ValueError, match=re.escape("layer=1, unlike layers 2, 3, 4, ..., 60")):
        read_config(config, layer=1)
    assert read_config(config, layer=2) == read_config(config)


JUNK = [None, True, False, -1, 0, 3, 10**400, 0.5, float("inf"), "", "re:(", "a\nb", {}, []]
JUNK += [[None], [[1]], [{}], ["re:("], [1, 2], {"a": 1}, {"1": {"top_k_experts": []}}, {"a": {}}]


def spoil(value, rng):
    """One value anywhere inside becomes junk."""
    if not isinstance(value, dict) or not value or rng.random() < 0.05:
        return rng.choice(JUNK)
    key = rng.choice(list(value))
    return value | {key: spoil(value[key], rng)}


def test_any_config_gives_a_result_or_one_line():
    rng = random.Random(0)
    fields = [name for group in names.BEHIND.values() for name in group]
    fields += [*schedule.FIELDS, "per_layer_config", "architectures", "mlp_bias", "model_type"]
    rules = ["ignore", "dynamic", "quantized_layers", "quantization", "extra_config", "quant_algo"]
    for _ in range(1500):
        config = rng.choice([ORDINARY, KIMI, HUNYUAN, NEMOTRON, STEP])
        config = config | {rng.choice(fields): rng.choice(JUNK)}
        quantization = rng.choice(list(SCHEMES.values()))[1]
        extended = quantization | {rng.choice(rules): rng.choice(JUNK)}
        config["quantization_config"] = rng.choice([spoil(quantization, rng), extended])
        layer = rng.choice([None, 1, 3])
        for read, arguments in ((read_config, [layer]), (read_sizes, [layer]), (read_experts, [])):
            try:
                read(config, *arguments)
            except ValueError as error:
                assert "\n" not in str(error) and ": " in str(error), config
