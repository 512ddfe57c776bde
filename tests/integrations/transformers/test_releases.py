"""A later transformers or PEFT may rename or change what the plug-in uses. That is never silent."""

import copy
import inspect

import pytest
import torch

import moe
from moe.integrations.transformers import lora as lending
from moe.integrations.transformers.activation import fused_activation
from moe.reference import relative_error
from tests.hf import tiny
from tests.hf.tiny import HIDDEN, transformers
from tests.integrations.transformers.calls import routing
from tests.integrations.transformers.test_lora import adapted_output, lora, peft

pytestmark = pytest.mark.usefixtures("plain")


@pytest.fixture
def wrapper_class(monkeypatch):
    """PEFT's class as it is before registering."""
    from peft.tuners.lora.layer import ParamWrapper

    for name, method in list(vars(ParamWrapper).items()):
        if hasattr(method, "moe_wrappers"):
            monkeypatch.setattr(ParamWrapper, name, method.__wrapped__)
    lending.install.cache_clear()
    return ParamWrapper


@pytest.mark.parametrize("name", ["post_init", "set_experts_implementation", "FP8ExpertsInterface"])
def test_a_name_that_transformers_drops_is_reported(name, monkeypatch):
    from transformers.integrations import finegrained_fp8

    monkeypatch.delattr(finegrained_fp8 if "FP8" in name else transformers.PreTrainedModel, name)
    with pytest.warns(UserWarning, match=f"{name} is gone"):
        moe.register_transformers()


def test_pefts_private_names_are_not_needed(wrapper_class, monkeypatch, recwarn):
    model = peft.get_peft_model(tiny.make_model("qwen3_moe"), lora())
    inputs = torch.randn(5, HIDDEN), *routing(5, "cpu")
    expected, random = adapted_output(model, inputs), torch.get_rng_state()
    monkeypatch.delattr(wrapper_class, "_activate_lora")
    for module in model.modules():
        vars(module).pop("_did_swap_in_out_features", None)
    moe.register_transformers()
    assert torch.equal(torch.get_rng_state(), random)
    model.set_experts_implementation("moe")
    assert relative_error(adapted_output(model, inputs), expected) < 1e-5
    assert not [warning for warning in recwarn if "moe-triton" in str(warning.message)]


def test_a_new_layout_of_peft_is_left_to_peft(wrapper_class, monkeypatch):
    change = wrapper_class.get_delta_weight
    monkeypatch.setattr(wrapper_class, "get_delta_weight", lambda *args: change(*args).flip(0))
    with pytest.warns(UserWarning, match="new layout"):
        moe.register_transformers()
    model = peft.get_peft_model(tiny.make_model("qwen3_moe").bfloat16(), lora())
    inputs = torch.randn(5, HIDDEN).bfloat16(), *routing(5, "cpu")
    expected = adapted_output(model, inputs)
    model.set_experts_implementation("moe")
    assert relative_error(adapted_output(model, inputs), expected) < 0.02
    moe.quantize_experts(model, "int8")
    with pytest.raises((RuntimeError, ValueError)):
        adapted_output(copy.deepcopy(model), inputs)
    with pytest.raises(RuntimeError):
        model.merge_and_unload(safe_merge=True)


@pytest.mark.parametrize(
    ("family", "changed", "change"),
    [
        ("gpt_oss", "_apply_gate", lambda out: out * 1.001),
        ("qwen3_moe", "_apply_gate", lambda out: out.clamp(max=1000)),
        ("qwen3_moe", "forward", lambda out: out.clamp(min=-0.25)),
        ("nemotron_h", "forward", lambda out: out + 0.01),
    ],
)
def test_a_changed_formula_in_a_known_class_is_not_fused(family, changed, change, monkeypatch):
    model = tiny.make_model(family)
    experts, inputs = tiny.moe_block(model).experts, (torch.randn(5, HIDDEN), *routing(5, "cpu"))
    assert fused_activation(experts)
    owner = type(experts if changed == "_apply_gate" else experts.act_fn)
    method = getattr(owner, changed)

    def later(*args):
        return change(method(*args))

    later.__module__, later.__qualname__ = method.__module__, method.__qualname__
    monkeypatch.setattr(owner, changed, later)
    assert fused_activation(experts) is None
    model.set_experts_implementation("batched_mm")
    expected = experts(*inputs)
    model.set_experts_implementation("moe")
    assert relative_error(experts(*inputs), expected) < 1e-5


def test_a_new_option_of_the_experts_is_not_fused(monkeypatch):
    decorator = transformers.integrations.moe.use_experts_implementation
    option = inspect.Parameter("has_input_norm", inspect.Parameter.KEYWORD_ONLY, default=False)
    signature = inspect.signature(decorator)
    later = signature.replace(parameters=[*signature.parameters.values(), option])
    monkeypatch.setattr(decorator, "__signature__", later, raising=False)
    first, second = (layer.mlp.experts for layer in tiny.make_model("qwen3_moe").model.layers)
    first.has_input_norm, second.has_input_norm = False, True
    assert (fused_activation(first), fused_activation(second)) == ("swiglu", None)


def test_a_renamed_setting_is_not_fused():
    experts = tiny.moe_block(tiny.make_model("gpt_oss")).experts
    del experts.limit
    assert fused_activation(experts) is None
