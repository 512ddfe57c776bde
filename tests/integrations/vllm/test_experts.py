"""Our kernels under vLLM's own layer, quantisation methods, loaders and modular kernel."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from tests.integrations.vllm.layers import (
    SCHEMES,
    STATIC,
    Checkpoint,
    batch,
    error,
    make_layer,
    run,
    weights_of,
)

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("vllm"), pytest.mark.usefixtures("engine")]
ROUNDING, FP8_ROUNDING = 0.01, 0.08


def experts_of(layer):
    return layer.quant_method.moe_kernel.fused_experts


@pytest.mark.parametrize(
    ("backend", "dtype", "scheme"),
    [
        ("moe", torch.bfloat16, None),
        ("moe", torch.float16, None),
        ("moe_bf12", torch.bfloat16, None),
        ("moe_fp7", torch.bfloat16, "block"),
        *(("moe", torch.bfloat16, scheme) for scheme in SCHEMES),
    ],
)
def test_every_format_gives_the_checkpoints_output(backend, dtype, scheme):
    checkpoint, inputs = Checkpoint(scheme, dtype=dtype), batch(dtype=dtype)
    layer = checkpoint.start(make_layer(backend, scheme and SCHEMES[scheme][0], in_dtype=dtype))
    assert type(experts_of(layer)).__name__ == "MoeExperts"
    found = run(layer, *inputs)
    assert error(found, checkpoint.expected(*inputs)) < (FP8_ROUNDING if scheme else ROUNDING)
    if scheme:
        down = weights_of(layer)["down"]
        assert down.format == ("fp7" if backend == "moe_fp7" else SCHEMES[scheme][1])
        assert (down.input_scale is not None) == (scheme in STATIC)


def native(name, *arguments, **keywords):
    from vllm.model_executor.layers import activation

    return getattr(activation, name)(*arguments, **keywords).forward_native


ACTIVATIONS = [  # vLLM's name, its config's fields, and its own PyTorch code
    ("silu", {"swiglu_limit": 1.5}, lambda: native("SiluAndMulWithClamp", 1.5)),
    ("gelu", {}, lambda: native("GeluAndMul")),
    ("gelu_tanh", {}, lambda: native("GeluAndMul", "tanh")),
    ("swigluoai", {}, lambda: native("SwigluOAIAndMul")),
    (
        "swigluoai_uninterleave",
        {"swiglu_limit": 2.0, "swiglu_alpha": 1.3, "swiglu_beta": 0.5},
        lambda: native("SiluAndMulWithClamp", 2.0, 1.3, 0.5),
    ),
    ("swiglustep", {"swiglu_limit": 1.5}, lambda: native("SwigluStepAndMul", 1.5)),
    ("situ", {"activation_situ_beta": 2.0}, lambda: native("SituAndMul", 2.0)),
    (
        "situ",
        {"activation_situ_beta": 2.0, "activation_situ_linear_beta": 3.0},
        lambda: native("SituAndMul", 2.0, 3.0),
    ),
    ("silu_no_mul", {}, lambda: F.silu),
    ("gelu_no_mul", {}, lambda: F.gelu),
    ("gelu_tanh_no_mul", {}, lambda: lambda x: F.gelu(x, approximate="tanh")),
    ("relu2_no_mul", {}, lambda: lambda x: F.relu(x) ** 2),
]


@pytest.mark.parametrize(("name", "fields", "theirs"), ACTIVATIONS)
def test_an_activation_is_vllms_own(plain, name, fields, theirs):
    checkpoint, inputs = Checkpoint(gated="no_mul" not in name, gain=3.0), batch()
    layer = checkpoint.start(make_layer(activation=name, **fields))
    assert error(run(layer, *inputs), checkpoint.expected(*inputs, theirs())) < ROUNDING


def test_those_are_all_that_vllm_runs():
    from vllm.model_executor.layers.fused_moe import activation

    theirs = filter(activation.apply_moe_activation_supported, activation.MoEActivation)
    assert {it.value for it in theirs} == {name for name, *_ in ACTIVATIONS}


@pytest.mark.parametrize(("backend", "scheme"), [("moe_bf12", None), ("moe", "block")])
def test_biases_count(plain, backend, scheme):
    checkpoint, inputs = Checkpoint(scheme), batch()
    layer = make_layer(backend, scheme and SCHEMES[scheme][0], has_bias=True)
    checkpoint.biases = [bias.data.normal_().float() for bias in (layer.w13_bias, layer.w2_bias)]
    found = run(checkpoint.start(layer), *inputs)
    assert error(found, checkpoint.expected(*inputs)) < (FP8_ROUNDING if scheme else ROUNDING)


def test_the_weight_on_the_input_counts_once(plain):
    checkpoint, inputs = Checkpoint(), batch(top_k=1)
    layer = checkpoint.start(make_layer(on_input=True, experts_per_token=1))
    assert error(run(layer, *inputs), checkpoint.expected(*inputs, on_input=True)) < ROUNDING


@pytest.mark.parametrize("backend", ["moe", "moe_fp7"])
@pytest.mark.parametrize(("tp", "side"), [(2, 64), (8, 128)])
def test_tp_ranks_that_cut_an_fp8_block_sum_to_the_whole(plain, backend, tp, side):
    """vLLM repeats the scales onto a finer block, or where that would be under 32, pads."""
    checkpoint, inputs = Checkpoint("block"), batch(2)
    layers = [make_layer(backend, SCHEMES["block"][0], tp=tp, rank=rank) for rank in range(tp)]
    total = sum(run(checkpoint.start(layer), *inputs).float() for layer in layers)
    assert experts_of(layers[0]).block_shape == [side, side]
    assert all(weights_of(it)["down"].format == {"moe": "fp8"}.get(backend, "fp7") for it in layers)
    assert error(total, checkpoint.expected(*inputs)) < FP8_ROUNDING


@pytest.mark.parametrize(("backend", "scheme"), [("moe_bf12", None), ("moe", "block")])
def test_ep_ranks_sum_to_the_whole_and_skip_padded_rows(backend, scheme):
    checkpoint, (x, ids, weights) = Checkpoint(scheme), batch(7)
    expected = checkpoint.expected(x, ids, weights)[:5]
    x[5:], ids[5:], weights[5:] = torch.nan, -1, torch.nan
    layers = [make_layer(backend, scheme and SCHEMES[scheme][0], ep=2, rank=r) for r in range(2)]
    total = sum(run(checkpoint.start(layer), x, ids.long(), weights).float() for layer in layers)
    assert error(total[:5], expected) < (FP8_ROUNDING if scheme else ROUNDING)
    assert not total[5:].any()


@pytest.fixture
def calls(monkeypatch, engine):
    """Spies on the library's two functions."""
    from moe.integrations.serving import warmup
    from moe.integrations.vllm import experts

    seen = {}
    for module, name in ((experts, "fused_experts"), (warmup, "warmup_experts")):
        seen[name] = Mock(wraps=getattr(module, name))
        monkeypatch.setattr(module, name, seen[name])
    monkeypatch.setattr(warmup, "_warmed", set())
    return seen


def test_the_kernels_write_the_tensor_that_vllm_returns(plain, calls):
    found = run(Checkpoint().start(make_layer()), *batch())
    assert calls["fused_experts"].call_args.kwargs["out"] is found


def test_like_layers_warm_up_once_as_they_load_for_the_calls_to_come(plain, calls, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layers = [Checkpoint().start(make_layer(max_num_tokens=9)) for _ in range(2)]
    warmed = calls["warmup_experts"].call_args.kwargs
    x, ids, weights = batch()
    run(layers[1], x, ids.long(), weights.bfloat16())
    called = calls["fused_experts"].call_args.kwargs
    assert calls["warmup_experts"].call_count == 1 and warmed["max_tokens"] == 9
    assert called["batch_invariant"] and warmed["batch_invariant"]
    assert all(called[name].dtype == warmed[name].dtype for name in ("topk_ids", "topk_weights"))


def test_a_hook_between_the_experts_and_their_sum_is_refused():
    layer = Checkpoint().start(make_layer())
    experts_of(layer).post_gemm2_hook = print
    with pytest.raises(NotImplementedError, match="drop the flag"):
        run(layer, *batch())
