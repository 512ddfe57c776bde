"""`out=`, and the warm-up for bare weights."""

from dataclasses import replace

import pytest
import torch

import moe
from moe.functional import warmup_experts
from tests.support.cases import ON_GPU, make_case
from tests.support.fences import fenced


@pytest.mark.parametrize("tokens", [0, 1, 5])
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_any_buffer_receives_the_same_bits(device, tokens, weight_on_input):
    case = make_case(device, tokens)
    expected = case.run(weight_on_input=weight_on_input)
    with fenced(), torch.inference_mode():
        for out in (torch.empty_like(case.x), case.x.new_empty(64, tokens).T, case.x):
            assert case.run(weight_on_input=weight_on_input, out=out) is out
            assert torch.equal(out, expected)


def test_the_last_kernel_writes_it(device, monkeypatch):
    case = make_case(device)
    expected, out = case.run(), torch.empty_like(case.x)
    monkeypatch.setattr(torch.Tensor, "copy_", None)
    assert torch.equal(case.run(out=out), expected) and out._version == 1


def test_it_compiles(plain):
    case = make_case("cpu", 7)
    expected = case.run()
    compiled = torch.compile(moe.fused_experts, backend="aot_eager", fullgraph=True)
    case.run(compiled, out=case.x)
    assert torch.equal(case.x, expected)


@pytest.mark.parametrize("weight_on_input", [False, True])
def test_it_is_refused_where_a_gradient_is_needed(weight_on_input):
    case = make_case("cpu").trainable(["down"])
    with pytest.raises(ValueError, match="out= is for inference"):
        case.run(out=torch.empty_like(case.x), weight_on_input=weight_on_input)


def test_a_wrong_buffer_is_named():
    case = make_case("cpu")
    with pytest.raises(ValueError, match=r"out is torch.float32 \[5, 64\] on cpu: expected"):
        case.run(out=case.x.float())


def test_the_warm_up_takes_a_calls_arguments_and_checks_them(device):
    case = make_case(device)
    examples = replace(case, x=case.x.to("meta"))
    assert (examples.run(warmup_experts, max_tokens=2, out=case.x) > 0) == ON_GPU
    with pytest.raises(ValueError, match="max_tokens=0"):
        case.run(warmup_experts, max_tokens=0)
    with pytest.raises(ValueError, match="x has dtype"):
        replace(case, x=case.x.half()).run(warmup_experts)
