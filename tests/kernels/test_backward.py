"""The gradients of `fused_experts`, on the tiles that it picks."""

import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe.inputs import DIFFERENTIABLE
from moe.kernels import passes
from moe.ops import replay
from moe.reference import relative_error
from tests.support.cases import ROUTINGS, Case, check_output, check_training, make_case


@pytest.mark.parametrize("routing", ROUTINGS)
def test_all_gradients_match_for_each_routing(device, routing):
    check_training(make_case(device, 40, routing=routing).trainable())


@pytest.mark.parametrize(
    ("activation", "format", "interleaved"),
    [("geglu", "bf16", False), ("relu2", "fp16", False), ("swiglu_clamped", "fp32", True)],
)
def test_each_activation_trains_with_biases(device, activation, format, interleaved):
    options = {"format": format, "activation": activation, "interleaved": interleaved}
    case = make_case(device, 40, bias=True, routing="absent", **options)
    case = replace(case, x=5 * case.x).trainable()  # large enough to reach the clamps
    check_output(case)
    check_training(case)


def test_absent_slots_and_idle_experts_get_zero_gradients(device):
    ids = torch.tensor([[0, -1], [-1, -1], [3, 4]], dtype=torch.int32, device=device)
    case, absent = make_case(device, 3), (ids < 0) | (ids > 3)
    case = replace(case, ids=ids, topk_weights=case.topk_weights.masked_fill(absent, math.nan))
    found = check_training(case.trainable())
    assert not found["topk_weights"][absent].any()
    assert not found["x"][1].any()
    assert not found["gate_up"][1:3].any()
    assert not found["down"][1:3].any()


def test_no_tokens_give_no_rows_and_zero_gradients(device):
    case = make_case(device, 0, bias=True).trainable()
    assert case.run().shape == (0, 64)
    for name, gradient in case.gradients(Case.run, case.x).items():
        assert torch.equal(gradient, torch.zeros_like(case.floats[name]))


def test_weights_may_multiply_the_input(device):
    def expected(case):
        ones = torch.ones_like(case.topk_weights[:, :1])
        slots = zip(case.ids.split(1, 1), case.topk_weights.split(1, 1), strict=True)
        return sum(
            replace(case, x=case.x * g, ids=ids, topk_weights=ones).expected() for ids, g in slots
        )

    def run(case):
        return case.run(weight_on_input=True)

    case = make_case(device, routing="absent").trainable()
    assert relative_error(run(case), expected(case)) < case.tolerance
    check_training(case, run, expected)


def test_a_broadcast_output_gradient_works(device):
    case = make_case(device, 40).trainable()
    grad_out = case.x.new_ones(()).expand_as(case.x)
    found, dense = (case.gradients(Case.run, grad) for grad in (grad_out, grad_out.contiguous()))
    assert all(torch.equal(found[name], dense[name]) for name in found)


def test_gradients_repeat_bit_for_bit_also_under_checkpointing(device):
    case = make_case(device, 40, routing="ragged").trainable()
    grad_out = torch.randn_like(case.x)
    first = case.gradients(Case.run, grad_out)
    again = case.gradients(lambda case: checkpoint(case.run, use_reentrant=False), grad_out)
    assert all(torch.equal(first[name], again[name]) for name in first)


@pytest.mark.parametrize(
    ("names", "weight_gemms", "input_gemms"),
    [(["x"], 0, 1), (["topk_weights"], 0, 0), (["down"], 1, 0), (["gate_up", "down"], 2, 0)],
)
def test_frozen_tensors_skip_their_gemms(device, monkeypatch, names, weight_gemms, input_gemms):
    case = make_case(device, 3).trainable(names)
    out = case.run()
    monkeypatch.setattr(replay, "_replaying", False)
    for name in ("weight_gradient", "project_down"):
        monkeypatch.setattr(passes, name, Mock(wraps=getattr(passes, name)))
    assert list(check_training(case, lambda _: out)) == names
    assert passes.weight_gradient.call_count == weight_gemms
    assert passes.project_down.call_count == input_gemms


def saved_by(case):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        case.run()
    inputs = {tensor.data_ptr() for tensor in (case.ids, *case.floats.values())}
    return [tuple(tensor.shape) for tensor in saved if tensor.data_ptr() not in inputs], len(saved)


def test_only_the_pre_activation_is_saved_beside_the_inputs(device):
    assert saved_by(make_case(device, 40).trainable())[0] == [(40 * 2, 2 * 32)]


def test_nothing_is_saved_when_no_gradient_is_needed(device, monkeypatch):
    monkeypatch.setattr("moe.ops.experts.empty_saved", None)
    case = make_case(device)
    assert saved_by(case) == ([], 0)
    with torch.no_grad():
        assert saved_by(case.trainable()) == ([], 0)


def test_autocast_trains_fp32_tensors(device):
    def run(case):
        with torch.autocast(device, torch.bfloat16):
            out = case.run()
        assert out.dtype == torch.bfloat16
        return out

    case = make_case(device, 40, format="fp32").trainable()
    grad_out = torch.randn_like(case.x)
    found, expected = (case.gradients(function, grad_out) for function in (run, Case.expected))
    for name, gradient in found.items():
        assert gradient.dtype == torch.float32
        assert relative_error(gradient, expected[name]) < 0.016


def test_the_plain_path_has_the_same_gradients(monkeypatch):
    monkeypatch.setattr("moe.ops.library.INTERPRETED", False)
    case = make_case("cpu", bias=True, routing="absent").trainable()
    assert tuple(check_training(case)) == DIFFERENTIABLE[:6]
