import copy
import io
import re

import pytest
import torch

from moe.reference import relative_error
from tests.nn.layers import trained, with_lora
from tests.support.oracle import (
    EVERYTHING,
    FAMILIES,
    assert_close,
    expected_output,
    float_state,
    make_layer,
)


def by_merging(layer, x, options, scale=1.5):
    """What `trained` must find, by autograd through merged fp32 weights."""
    state, x = float_state(layer), x.detach().float().requires_grad_()
    merged = dict(state)
    for name, weight in zip(("gate_up", "down"), layer.experts.weights(), strict=True):
        a, b = (state[f"experts.{name}_lora_{factor}"] for factor in "ab")
        base = weight.dequantize() if layer.experts.format else weight.float()
        merged[f"experts.{name}"] = base + scale * b @ a
    (out := expected_output(merged, x, **options)).square().sum().backward()
    names = (name for name, p in layer.named_parameters() if p.requires_grad)
    return {name: state[name].grad for name in names} | {"out": out, "x": x.grad}


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron", "llama4"])
def test_adapters_train_and_the_experts_do_not(family, plain):
    layer, x = with_lora(make_layer(**FAMILIES[family])), torch.randn(9, 64)
    actual = trained(layer, x)
    assert_close(actual, by_merging(layer, x, FAMILIES[family]))
    assert "router.weight" in actual
    assert ["lora" in name for name in actual if name.startswith("experts.")] == [True] * 4


@pytest.mark.parametrize(("format", "dtype"), [(None, torch.float32), ("int4", None)])
def test_the_kernels_train_adapters(format, dtype, device):
    layer = make_layer(device=device, dtype=torch.bfloat16)
    with_lora(layer.quantize(format) if format else layer, dtype=dtype)
    x = torch.randn(3, 64, device=device).bfloat16()
    actual = trained(layer, x)
    assert actual["experts.down_lora_a"].dtype == (dtype or torch.bfloat16)
    assert_close(actual, by_merging(layer, x, {}), 0.03)


def test_new_adapters_change_nothing_yet(plain):
    layer, x = make_layer(), torch.randn(5, 64)
    before = layer(x)
    assert layer.add_lora(rank=16, alpha=32) is layer
    assert relative_error(layer(x), before) < 1e-6
    assert layer.experts.down_lora_a.std().item() == pytest.approx((3 * 32) ** -0.5, rel=0.1)


@pytest.mark.parametrize("format", [None, "int4", "bf12"])
def test_merging_keeps_the_output_and_leaves_an_ordinary_layer(format, plain):
    layer = with_lora(make_layer(**EVERYTHING, dtype=torch.bfloat16))
    x, keys = torch.randn(9, 64).bfloat16(), make_layer(**EVERYTHING).state_dict().keys()
    before = (layer.quantize(format) if format else layer)(x)
    assert relative_error(layer.merge_lora()(x), before) < 0.008
    assert layer.state_dict().keys() == keys
    assert all(parameter.requires_grad for parameter in layer.parameters())
    assert layer.experts.down.dtype == torch.bfloat16


@pytest.mark.parametrize("format", [None, "fp8"])
def test_state_dicts_carry_the_adapters(format, plain):
    base, x = make_layer(), torch.randn(5, 64)
    layer = with_lora(copy.deepcopy(base.quantize(format) if format else base))
    torch.save(layer.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    base.load_state_dict({name: t for name, t in state.items() if "lora" in name}, strict=False)
    fresh, empty = make_layer().add_lora(4, 100), make_layer(device="meta")
    fresh.load_state_dict(state)
    empty.load_state_dict(state, assign=True)
    for other in (base, fresh, empty, copy.deepcopy(layer)):
        assert_close(trained(other, x), trained(layer, x), 0)


def test_a_refusal_names_its_cause_and_loses_nothing():
    bare, adapted = make_layer(), with_lora(make_layer())
    other = make_layer().add_lora(8, 1).experts.state_dict()
    before = [copy.deepcopy(layer.state_dict()) for layer in (bare, adapted)]
    for call, message in (
        (lambda: bare.add_lora(0, 1), "rank=0"),
        (lambda: bare.add_lora(4, "8"), "alpha='8'"),
        (lambda: bare.add_lora(4, 8, torch.int8), "torch.int8"),
        (bare.merge_lora, "no adapters"),
        (lambda: adapted.add_lora(4, 8), "already has"),
        (lambda: adapted.experts.load_state_dict(other), "rank 8"),
        (lambda: bare.experts.load_state_dict({"gate_up_lora_a": torch.ones(4, 2, 64)}), "some"),
    ):
        with pytest.raises(ValueError, match=re.escape(message)):
            call()
    for layer, state in zip((bare, adapted), before, strict=True):
        assert_close(layer.state_dict(), state, 0)
    assert bare.experts.down.requires_grad


@pytest.mark.parametrize("loaded", [False, True])
def test_adapters_that_no_optimiser_holds_are_refused(loaded, plain):
    layer = make_layer().quantize("int8")
    early, before = torch.optim.SGD(layer.parameters(), 0.1), layer.router.weight.clone()
    if loaded:
        layer.load_state_dict(with_lora(make_layer().quantize("int8")).state_dict())
        before = layer.router.weight.clone()
    else:
        layer.add_lora(4, 6)
    layer(torch.randn(5, 64)).sum().backward()
    with pytest.raises(ValueError, match="no optimiser holds its adapters"):
        early.step()
    assert torch.equal(layer.router.weight, before)
    second = torch.optim.SGD(layer.experts.parameters(), 0.1)
    early.step()
    second.step()
    assert not torch.equal(layer.router.weight, before)
