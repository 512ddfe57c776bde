"""PEFT's adapters in low rank, against PEFT's own merging on the eager experts."""

import copy

import pytest
import torch

import moe
from moe.reference import relative_error
from tests.hf import tiny
from tests.hf.tiny import HIDDEN, transformers
from tests.integrations.transformers.calls import Calls, routing
from tests.integrations.transformers.test_experts import fp8_experts

peft = pytest.importorskip("peft")

BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def lora(targets=BOTH, r=4, **settings):
    settings = {"init_lora_weights": False} | settings
    return peft.LoraConfig(
        r=r, lora_alpha=6, target_modules=[], target_parameters=targets, **settings
    )


def results(model, inputs):
    """The experts' output, and the gradients of their inputs and adapters."""
    experts, (x, ids, weights) = tiny.moe_block(model.get_base_model()).experts, inputs
    out = experts(x.requires_grad_(), ids, weights.requires_grad_())
    trained = [parameter for parameter in experts.parameters() if parameter.requires_grad]
    return out, *torch.autograd.grad(out.float().square().sum(), (x, weights, *trained))


@pytest.mark.parametrize(
    ("family", "targets", "second"),
    [
        ("qwen3_moe", BOTH, False),
        pytest.param("qwen3_moe", BOTH[1:], True, marks=pytest.mark.may_skip),
        ("gpt_oss", BOTH, False),
        ("nemotron_h", ["experts.up_proj"], False),
    ],
)
def test_gradients_match_peft_and_no_weight_is_merged(family, targets, second, device):
    model = peft.get_peft_model(tiny.make_model(family), lora(targets)).to(device)
    if second:
        if peft.__version__.startswith("0.18."):
            pytest.skip("this PEFT allows one adapter on parameters")
        model.add_adapter("second", lora(targets, r=2, use_rslora=True))
        model.base_model.set_adapter(["default", "second"])
    inputs = torch.randn(5, HIDDEN, device=device), *routing(5, device)
    expected = results(model, inputs)
    model.set_experts_implementation("moe")
    with Calls() as calls:
        actual = results(model, inputs)
    assert len(actual) == 3 + 2 * len(targets) * (1 + second)
    assert max(map(relative_error, actual, expected)) < 1e-4
    experts = tiny.moe_block(model.get_base_model()).experts
    assert all(calls.saw(getattr(experts.get_base_layer(), t.split(".")[1])) for t in targets)
    with model.disable_adapter(), torch.no_grad():
        assert relative_error(experts(*inputs), expected[0]) > 0.01


def test_adapters_train_over_packed_experts(plain):
    model = peft.get_peft_model(tiny.make_model("qwen3_moe").bfloat16(), lora())
    inputs = torch.randn(5, HIDDEN).bfloat16(), *routing(5, "cpu")
    expected = results(copy.deepcopy(model).float(), (inputs[0].float(), *inputs[1:]))
    moe.quantize_experts(model, "bf12")
    assert max(map(relative_error, results(model, inputs), expected)) < 0.02


def test_adapters_on_fp8_experts_add_to_the_scaled_weights(plain):
    pair = fp8_experts("cpu", {}, weight_block_size=(1, 32), scale_fmt="ue8m0")
    packed, unpacked = (
        peft.get_peft_model(torch.nn.ModuleDict({"experts": e}), lora()) for e in pair
    )
    packed.load_state_dict({n: t for n, t in unpacked.state_dict().items() if "lora" in n}, False)
    x, picks = torch.randn(5, 256).bfloat16(), routing(5, "cpu")
    expected = unpacked.experts(x.float(), *picks)
    assert relative_error(packed.experts(x, *picks), expected) < 0.01
    assert relative_error(pair[0](x, *picks), expected) > 0.03


def test_adapters_are_not_merged_into_fp8_values(plain):
    experts, _ = fp8_experts("cpu", {})
    model = peft.get_peft_model(torch.nn.ModuleDict({"experts": experts}), lora())
    with pytest.raises(ValueError, match="dequantize=True"):
        model.merge_and_unload(safe_merge=True)


def adapted_output(model, inputs):
    with torch.no_grad():
        return tiny.moe_block(getattr(model, "get_base_model", lambda: model)()).experts(*inputs)


@pytest.mark.parametrize(
    ("family", "format"), [("qwen3_moe", "int4"), ("qwen3_moe", "fp8"), ("gpt_oss", "int8")]
)
@pytest.mark.parametrize("safe_merge", [False, True])
def test_adapters_load_onto_packed_experts_and_merge_into_them(
    family, format, safe_merge, tmp_path, plain
):
    model = tiny.make_model(family).bfloat16()
    inputs = torch.randn(9, HIDDEN).bfloat16(), *routing(9, "cpu")
    first = peft.get_peft_model(copy.deepcopy(model), lora())
    for name, factor in first.named_parameters():
        factor.data *= (
            5 if family == "gpt_oss" and "lora_B" in name else 1
        )  # Its weights are large.
    first.save_pretrained(tmp_path)
    expected = adapted_output(moe.quantize_experts(first, format), inputs)
    model = moe.quantize_experts(model, format)
    assert relative_error(adapted_output(model, inputs), expected) > 0.2
    model = peft.PeftModel.from_pretrained(model, tmp_path)
    assert relative_error(adapted_output(model, inputs), expected) < 0.01
    model.merge_and_unload(safe_merge=safe_merge).save_pretrained(tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert relative_error(adapted_output(merged, inputs), expected) < 0.08


def test_an_adapter_is_taken_out_of_experts_that_were_packed_with_it(plain):
    model = peft.get_peft_model(tiny.make_model("qwen3_moe").bfloat16(), lora())
    inputs = torch.randn(9, HIDDEN).bfloat16(), *routing(9, "cpu")
    expected = adapted_output(model, inputs)
    model.merge_adapter()
    moe.quantize_experts(model, "int8").unmerge_adapter()
    assert relative_error(adapted_output(model, inputs), expected) < 0.03


def test_trainer_resumes_adapters_over_packed_experts(tmp_path, plain):
    base = moe.quantize_experts(tiny.make_model("qwen3_moe").bfloat16(), "int4")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (4, 6))]
    settings = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "report_to": []}
    models = [peft.get_peft_model(copy.deepcopy(base), lora()) for _ in range(2)]
    for model, checkpoint in zip(models, (None, tmp_path / "checkpoint-1"), strict=True):
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        transformers.Trainer(model, arguments, train_dataset=data).train(
            checkpoint and str(checkpoint)
        )
    trained = ([p for p in model.parameters() if p.requires_grad] for model in models)
    assert max(map(relative_error, *trained)) < 1e-4


def test_trainer_gives_the_adapters_that_it_gives_the_stock_model(tmp_path, plain):
    pytest.importorskip("accelerate")
    stock = peft.get_peft_model(tiny.make_model("qwen3_moe"), lora(init_lora_weights=True))
    model = copy.deepcopy(stock)
    model.set_experts_implementation("moe")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (4, 6))]
    settings = {"max_steps": 2, "optim": "sgd", "learning_rate": 1.0, "use_cpu": True}
    settings |= {"gradient_checkpointing": True, "save_strategy": "no", "report_to": []}
    saved = []
    for one in (stock, model):
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        transformers.Trainer(one, arguments, train_dataset=data).train()
        one.save_pretrained(tmp_path)
        saved.append(peft.load_peft_weights(tmp_path, "cpu"))
        saved[-1] = {name: tensor.clone() for name, tensor in saved[-1].items()}
    assert saved[0].keys() == saved[1].keys() and all(t.any() for t in saved[0].values())
    assert max(relative_error(saved[1][name], saved[0][name]) for name in saved[0]) < 1e-4


@pytest.mark.may_skip
def test_transformers_own_adapter_methods_work_over_packed_experts(tmp_path, plain):
    if peft.__version__.startswith("0.18."):
        pytest.skip("transformers' add_adapter needs a later PEFT")
    model = moe.quantize_experts(tiny.make_model("qwen3_moe").bfloat16(), "fp8")
    fresh, inputs = copy.deepcopy(model), (torch.randn(9, HIDDEN).bfloat16(), *routing(9, "cpu"))
    model.add_adapter(lora())
    model.save_pretrained(tmp_path)
    expected = adapted_output(model, inputs)
    assert relative_error(adapted_output(fresh, inputs), expected) > 0.2
    fresh.load_adapter(str(tmp_path))
    assert relative_error(adapted_output(fresh, inputs), expected) < 0.01
