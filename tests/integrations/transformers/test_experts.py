"""`experts_implementation="moe"` against transformers' own eager experts."""

import copy
import inspect
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import moe
from moe.reference import relative_error
from tests.hf import stored, tiny
from tests.hf.tiny import EXPERTS, HIDDEN, transformers
from tests.integrations.transformers.calls import Calls, routing


@pytest.mark.parametrize(
    ("family", "fields", "fused"),
    [
        ("qwen3_moe", {}, True),
        ("qwen3_moe", {"hidden_act": "gelu"}, True),
        ("nemotron_h", {}, True),
        ("gpt_oss", {}, True),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}, True),
        ("qwen3_moe", {"hidden_act": "relu2"}, False),
        ("nemotron_h", {"mlp_hidden_act": "mish"}, False),
    ],
)
def test_outputs_and_gradients_equal_eager(family, fields, fused, device):
    model = tiny.make_model(family, **fields).to(device)
    block, x = tiny.moe_block(model), torch.randn(1, 7, HIDDEN, device=device, requires_grad=True)

    def run():
        output = tiny.block_output(block, x)
        return output, *torch.autograd.grad(output.square().sum(), (x, *block.parameters()))

    expected = run()
    model.set_experts_implementation("moe")
    with Calls() as calls:
        actual = run()
    assert max(map(relative_error, actual, expected)) < 1e-4
    assert calls.saw(block.experts.down_proj) == fused


def post_expert_norm():
    """A norm under the name that the installed transformers calls."""
    if "self.post_expert_norm(" in inspect.getsource(transformers.integrations.moe):
        return {"post_expert_norm": torch.sign}
    return {"_apply_post_expert_norm": lambda rows, _: rows.sign()}


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gpt_oss", {"limit": 1.0}),
        ("qwen3_moe", {"_apply_gate": lambda projected: projected.chunk(2, -1)[0].tanh()}),
        ("qwen3_moe", {"has_post_expert_norm": True, **post_expert_norm()}),
    ],
)
def test_a_changed_gate_is_not_taken_for_ours(family, change):
    model = tiny.make_model(family)
    experts, inputs = tiny.moe_block(model).experts, (torch.randn(5, HIDDEN), *routing(5, "cpu"))
    vars(experts).update(change)
    model.set_experts_implementation("batched_mm")
    expected = experts(*inputs)
    model.set_experts_implementation("moe")
    assert relative_error(experts(*inputs), expected) < 1e-5


@pytest.mark.parametrize("hook", ["post_expert_norm", "_apply_post_expert_norm"])
def test_unfused_fp8_experts_apply_the_norm_under_either_name(hook):
    from moe.integrations.transformers.experts import _one_by_one

    module = SimpleNamespace(has_gate=False, act_fn=torch.tanh, has_post_expert_norm=True)
    setattr(module, hook, lambda rows, *_: -rows)
    up, down = (moe.quantize(torch.randn(EXPERTS, 128, 128), "fp8") for _ in range(2))
    inputs = torch.randn(5, 128), up, down, *routing(5, "cpu")
    actual = _one_by_one(module, *inputs)
    module.has_post_expert_norm = False
    assert relative_error(actual, -_one_by_one(module, *inputs)) < 1e-6


def test_sentinel_ids_add_nothing_and_the_inputs_dtype_comes_back(device):
    model = tiny.make_model("mixtral").to(device, torch.bfloat16)
    experts, x = tiny.moe_block(model).experts, torch.randn(2, HIDDEN, device=device)
    ids, topk_weights = torch.tensor([[1, EXPERTS], [EXPERTS] * 2], device=device), x.new_ones(2, 2)
    expected = experts(x.bfloat16(), ids.clamp(max=1), topk_weights * (ids < EXPERTS))
    model.set_experts_implementation("moe")
    output = experts(x, ids, topk_weights)
    assert output.dtype == torch.float32 and not output[1].any()
    assert relative_error(output, expected) < 0.02


def test_a_saved_model_generates_the_same_text_under_torch_compile(tmp_path, device):
    stock = tiny.make_model("qwen3_moe", mlp_only_layers=[0]).to(device)
    stock.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="moe"
    )
    counter = CompileCounterWithBackend("aot_eager")
    compiling = transformers.CompileConfig(fullgraph=True, backend=counter, mode=None)
    compiling._compile_all_devices = True
    compiling.to_dict = lambda: {"fullgraph": True, "backend": counter}  # The default copies it.
    prompts = torch.randint(64, (2, 4), device=device)
    text = model.to(device).generate(
        prompts, max_new_tokens=4, cache_implementation="static", compile_config=compiling
    )
    assert torch.equal(text, stock.generate(prompts, max_new_tokens=4))
    assert counter.frame_count == 1 and "moe.experts" in counter.graphs[0].code


def has_soft_caps():
    from transformers.integrations import finegrained_fp8

    return "gate_softcap" in inspect.getsource(finegrained_fp8)


def fp8_experts(device, fields, **quantization):
    """The module that loading an fp8 checkpoint puts in, and an eager one with its weights."""
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    model = tiny.make_model(
        "qwen3_moe", **{"hidden_size": 256, "moe_intermediate_size": 128} | fields
    )
    unpacked = copy.deepcopy(tiny.moe_block(model).experts)
    settings = transformers.FineGrainedFP8Config(**quantization)
    settings.expert_dtype = fields.get("expert_dtype", "fp8")  # Later releases look for it here.
    replace_with_fp8_linear(model, quantization_config=settings)
    model.set_experts_implementation("moe")
    experts = tiny.moe_block(model).experts.to_empty(device="cpu")
    unpacked._apply_gate, unpacked.config._experts_implementation = (
        experts._apply_gate,
        "batched_mm",
    )
    for name in ("gate_up_proj", "down_proj"):
        values, scales = getattr(experts, name).data, getattr(experts, f"{name}_scale_inv").data
        plain = getattr(unpacked, name).data
        for expert, (rows, depth) in enumerate([plain.shape[1:]] * EXPERTS):
            if values.dtype == torch.int8:
                parts, plain[expert] = stored.mxfp4(rows, depth)
                values.view(torch.uint8)[expert] = parts["blocks"].flatten(1)
                scales.view(torch.uint8)[expert] = parts["scales"]
            else:
                block = rows // scales.shape[1], depth // scales.shape[2]
                parts, plain[expert] = stored.fp8(rows, depth, block, dtype=scales.dtype)
                values[expert], scales[expert] = parts["weight"], parts["weight_scale"]
        if settings.activation_scheme == "static":
            getattr(experts, f"{name}_activation_scale").data.uniform_(0.02, 0.04)
    return experts.to(device), unpacked.to(device)


def exact_in_fp8(tokens, width):
    """Rounding would move some values across a clamp, where the gradient jumps."""
    codes = (torch.randn(tokens, width) * 128).clamp(-448, 448).to(torch.float8_e4m3fn).bfloat16()
    codes[:, ::32] = 448
    return codes / 128


@pytest.mark.parametrize(
    ("fields", "quantization", "fused"),
    [
        ({}, {}, True),
        ({"moe_intermediate_size": 96}, {}, True),
        ({"swiglu_alpha": 1.702, "swiglu_limit": 7.0}, {"scale_fmt": "ue8m0"}, True),
        ({}, {"weight_block_size": None, "activation_scheme": "static"}, True),
        ({"expert_dtype": "fp4"}, {"scale_fmt": "ue8m0"}, True),
        ({"swiglu_limit": 1.0}, {}, True),
        ({"hidden_act": "mish"}, {}, False),
        pytest.param(
            {"mlp_gate_softcap": 1.0, "mlp_up_softcap": 1.0},
            {},
            True,
            marks=pytest.mark.skipif(not has_soft_caps(), reason="needs a later transformers"),
        ),
    ],
)
def test_fp8_experts_run_in_place_and_pass_gradients_on(fields, quantization, fused, device):
    experts, unpacked = fp8_experts(device, fields, **quantization)
    x, (ids, topk_weights) = exact_in_fp8(2, 256).to(device), routing(2, device)
    inputs = x.requires_grad_(), topk_weights.requires_grad_()
    with Calls() as calls:
        output = experts(x, ids, topk_weights)
    expected, direction = unpacked(x.float(), ids, topk_weights), torch.randn_like(x)
    assert output.dtype == x.dtype and relative_error(output, expected) < 0.06
    assert calls.saw(experts.down_proj) == fused
    gradients = (torch.autograd.grad(y, inputs, direction.to(y)) for y in (output, expected))
    assert max(map(relative_error, *gradients)) < 0.08


@pytest.mark.parametrize("block", [(1, 32), (128, 128)])
def test_scales_that_are_bytes_are_exponents(block, device):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    experts, unpacked = fp8_experts(device, {}, weight_block_size=block, scale_fmt="ue8m0")
    for name in ("gate_up_proj", "down_proj"):
        values, scales = getattr(experts, name).data, getattr(experts, f"{name}_scale_inv").data
        scales = scales.view(torch.uint8)
        setattr(experts, f"{name}_scale_inv", torch.nn.Parameter(scales, requires_grad=False))
        getattr(unpacked, name).data = Fp8Dequantize(None)._dequantize_one(values, scales).float()
    x, picks = torch.randn(2, 256, device=device).bfloat16(), routing(2, device)
    with torch.no_grad():
        error = relative_error(experts(x, *picks), unpacked(x.float(), *picks))
    assert error < (0.008 if block == (1, 32) else 0.06)


def test_an_uncalibrated_expert_spoils_no_token_and_a_bad_scale_is_refused():
    from moe.integrations.transformers.plugin import _postprocess
    from moe.integrations.transformers.weights import fp8_weight

    experts, _ = fp8_experts("cpu", {}, weight_block_size=None, activation_scheme="static")
    experts.down_proj_activation_scale.data[3] = torch.nan
    assert 0.02 <= fp8_weight(experts, "down_proj").input_scale.item() <= 0.04
    model = torch.nn.ModuleDict({"experts": experts})
    model.config = experts.config
    _postprocess(lambda *_: None, None, model)
    experts.down_proj_scale_inv.data[5] = torch.nan
    with pytest.raises(ValueError, match=r"experts\.down_proj"):
        _postprocess(lambda *_: None, None, model)


def test_fp8_experts_compile_to_one_graph(device):
    experts, _ = fp8_experts(device, {"swiglu_limit": 1.0})
    inputs = torch.randn(1, 256, device=device).bfloat16(), *routing(1, device)
    with torch.no_grad():
        compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(*inputs), experts(*inputs))


def test_fine_tuning_under_autocast_follows_the_stock_model(device):
    model = tiny.make_model("mixtral", router_jitter_noise=0.0).to(device).train()
    tokens, gradients = torch.randint(64, (1, 6), device=device), []
    for implementation in ("eager", "moe"):
        model.set_experts_implementation(implementation)
        with torch.autocast(device, torch.bfloat16):
            loss = F.cross_entropy(model(tokens).logits[0], tokens[0])
        gradients.append(torch.autograd.grad(loss, tiny.moe_block(model).experts.gate_up_proj)[0])
    assert gradients[1].dtype == torch.float32 and relative_error(*gradients) < 0.05
