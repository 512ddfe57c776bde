"""Whole models: their own activations on the kernels, packed experts, and models with no hook."""

import warnings

import pytest
import torch

import moe
from moe.integrations.transformers.activation import _FORMS, fused_activation
from moe.reference import activate, relative_error
from tests.hf import blocks, tiny
from tests.hf.tiny import EXPERTS, HIDDEN, INNER, transformers
from tests.integrations.transformers.calls import Calls, routing

_SMALL = {"vocab_size": 64, "num_hidden_layers": 2, "pad_token_id": None, "q_lora_rank": 16}
_SMALL |= {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 16}
_LATENT = {"kv_lora_rank": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
MODELS = {
    "deepseek_v4": _SMALL
    | {"head_dim": 16, "qk_rope_head_dim": 8, "o_groups": 2, "o_lora_rank": 8}
    | {"num_key_value_heads": 1, "num_hash_layers": 1},
    "glm5_next_text": _SMALL | _LATENT | _SPARSE | {"linear_head_dim": 8, "linear_num_heads": 2},
    "hy_v4": _SMALL | _LATENT | _SPARSE | {"qk_rope_head_dim": 8},
    "gemma4_text": {"vocab_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    | {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "enable_moe_block": True},
}


@pytest.mark.parametrize("family", MODELS)
def test_a_model_runs_on_the_kernels_with_its_own_logits(family, device):
    config = blocks.make_config(family, **MODELS[family])
    has_head = type(config) in transformers.AutoModelForCausalLM._model_mapping
    loader = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    model = loader.from_config(config, experts_implementation="eager").eval().to(device)
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    tokens = torch.randint(64, (1, 5), device=device)
    with torch.no_grad():
        for module in experts:
            module.gate_up_proj.normal_(0, 0.2 if family == "gemma4_text" else 2.0)
        expected = model(tokens, use_cache=False)[0]
        model.set_experts_implementation("moe")
        with Calls() as calls:
            assert relative_error(model(tokens, use_cache=False)[0], expected) < 1e-4
    assert experts and all(calls.saw(module.down_proj) for module in experts)


GATES = {
    "deepseek_v4.DeepseekV4Experts": {"limit": 3.0},
    "glm5_next.Glm5NextTextExperts": {"swiglu_limit": 3.0},
    "hy_v4.HYV4Experts": {"swiglu_limit": 3.0},
    "hy_v4_vl.HYV4VLExperts": {"swiglu_limit": 3.0},
    "step3p7.Step3p7Experts": {"limit": 2.0},
    "bailing_hybrid.BailingHybridExperts": {"limit": 2.0},
    "openai_privacy_filter.OpenAIPrivacyFilterExperts": {"alpha": 1.3, "limit": 3.0},
    "minimax_m3_vl.MiniMaxM3VLExperts": {"swiglu_alpha": 1.3, "swiglu_limit": 3.0},
    "beam.BeamExperts": {},
    "inkling2.Inkling2Experts": {},
    "inkling2_loop.Inkling2LoopExperts": {},
}


@pytest.mark.parametrize("name", GATES)
def test_a_recognised_gate_is_the_activation_that_it_is_taken_for(name):
    folder, cls = name.split(".")
    source = pytest.importorskip(f"transformers.models.{folder}.modeling_{folder}")
    module = object.__new__(getattr(source, cls))
    function = torch.nn.SiLU()
    if folder.startswith("inkling2"):
        caps = transformers.PreTrainedConfig(mlp_gate_softcap=4.0, mlp_up_softcap=9.0)
        function = getattr(source, cls.replace("Experts", "SoftcappedSwiGLU"))(caps)
    vars(module).update(GATES[name], has_gate=True, act_fn=function)
    projected = 4 * torch.randn(9, 2 * INNER)
    actual = activate(projected, fused_activation(module), True)
    assert relative_error(actual, module._apply_gate(projected)) < 1e-6


def test_every_recognised_gate_is_tested():
    elsewhere = {"_default_apply_gate", "FP8Experts", "GptOssExperts"}  # in test_experts.py
    assert _FORMS.keys() == {name.split(".")[1] for name in GATES} | elsewhere


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [("qwen3_moe", "bf12", {}), ("gpt_oss", "bf12", {}), ("nemotron_h", "nvfp4", {})],
)
def test_a_models_experts_are_packed_in_place(family, format, options, tmp_path, device):
    model = tiny.make_model(family).to(device, torch.bfloat16)
    experts = tiny.moe_block(model).experts
    inputs = torch.randn(3, HIDDEN, device=device).bfloat16(), *routing(3, device)
    with torch.no_grad():
        for name, weight in experts.named_parameters():
            if name.endswith("proj"):
                upright = weight.mT if experts.is_transposed else weight
                upright.copy_(moe.quantize(upright, format, **options).dequantize())
        expected, size = experts(*inputs), experts.down_proj.nbytes
        moe.quantize_experts(model, format, **options).set_experts_implementation("batched_mm")
        assert relative_error(experts(*inputs), expected) < 0.015
    assert experts.down_proj.nbytes <= 0.75 * size
    with pytest.raises(ValueError, match="keep the original checkpoint"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="already quantised"):
        moe.quantize_experts(model, format)


def test_a_format_that_does_not_fit_leaves_the_model_whole():
    model = tiny.make_model("qwen3_moe")
    with pytest.raises(ValueError, match="cast them to bfloat16"):
        moe.quantize_experts(model, "bf12")
    assert tiny.moe_block(model).experts.gate_up_proj.shape == (EXPERTS, 2 * INNER, HIDDEN)


@pytest.mark.parametrize("family", ["jetmoe", "llama4_text"])
def test_a_model_with_no_hook_warns(family):
    with torch.device("meta"), pytest.warns(UserWarning, match="no hook.*from_pretrained"):
        model = transformers.AutoModelForCausalLM.from_config(
            blocks.make_config(family), experts_implementation="moe"
        )
    with pytest.warns(UserWarning, match="no hook"):
        model.set_experts_implementation("moe")
    with pytest.raises(ValueError, match="no experts that take"):
        moe.quantize_experts(model, "int8")


def test_a_vision_tower_beside_hooked_experts_does_not_warn():
    with torch.device("meta"), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        model = transformers.AutoModel.from_config(
            blocks.make_config("qwen3_vl_moe"), experts_implementation="moe"
        )
        model.set_experts_implementation("moe")
    assert not [warning for warning in seen if "hook" in str(warning.message)]
