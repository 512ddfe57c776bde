"""Quantised weights through `fused_experts`, on the tiles that it picks."""

from dataclasses import replace

import pytest
import torch

import moe
from moe.reference import relative_error
from tests.support.cases import TOLERANCES
from tests.support.schemes import SCHEMES, quantized, scheme_case

ONE_EACH = ["fp8", "fp8_channel", "fp8_tensor_static", "int8", "int4_32_zeros", "mxfp4"]


def small_case(device, scheme, tokens=9):
    return scheme_case(device, scheme, tokens, 128, 64)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_default_tiles_match(device, scheme, tokens):
    case = small_case(device, scheme, tokens)
    assert relative_error(case.run(), case.expected()) < TOLERANCES[case.down.format]


@pytest.mark.parametrize("scheme", ONE_EACH)
def test_one_graph_serves_weights_passed_in_or_wrapped_inside(device, scheme):
    case, graphs = small_case(device, scheme), []

    def run(x, ids, topk_weights, gate_up, down):
        wrapped = moe.QuantizedWeight(format=gate_up.format, **down)
        return moe.fused_experts(x, gate_up, wrapped, ids, topk_weights)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 7):
        rows = (tensor[:tokens].clone() for tensor in (case.x, case.ids, case.topk_weights))
        inputs = *rows, case.gate_up, case.down.tensors()
        assert torch.equal(compiled(*inputs), run(*inputs))
    assert len(graphs) == 1


@pytest.mark.parametrize("scheme", ["fp8_tensor_static", "int4_32_zeros"])
def test_gradients_pass_through_frozen_weights(device, scheme):
    case = small_case(device, scheme).trainable(("x", "topk_weights"))
    grad_out = torch.randn_like(case.x)
    found, expected = (
        case.gradients(run, grad_out) for run in (type(case).run, type(case).expected)
    )
    for name in ("x", "topk_weights"):
        assert relative_error(found[name], expected[name]) < 2 * TOLERANCES[case.down.format]


def test_the_two_weights_may_differ_in_group_and_zero_points(device):
    case = small_case(device, "int4_32_zeros")
    case = replace(case, down=quantized(case.down.dequantize(case.x.dtype), "int4"))
    assert relative_error(case.run(), case.expected()) < TOLERANCES["int4"]


@pytest.mark.parametrize("name", ["scales", "input_scale"])
def test_a_scale_has_no_gradient(device, name):
    case = small_case(device, "fp8_tensor_static")
    getattr(case.down, name).requires_grad_()
    with pytest.raises(ValueError, match="down is quantised"):
        case.run()


def test_mixed_formats_and_fp32_tokens_are_refused(device):
    case = small_case(device, "int4")
    with pytest.raises(ValueError, match="gate_up is int4 and down is mxfp4"):
        replace(case, down=small_case(device, "mxfp4").down).run()
    with pytest.raises(ValueError, match=r"cast x to torch\.bfloat16"):
        replace(case, x=case.x.float()).run()
