"""Every kind of derivative gives what it gives on plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import moe
from moe.inputs import LoRA, Rule
from moe.ops.linear import invariant_linear, wide_logits
from moe.ops.route import route
from moe.reference import relative_error
from tests.support.cases import make_case


def ours(x, router, gate_up, down, linear=wide_logits):
    return moe.fused_experts(x, gate_up, down, *route(linear(x, router), None, Rule(2)))


def expected(x, router, gate_up, down):
    weights, ids = (x @ router.T).softmax(1).topk(2)
    gate, up = torch.einsum("th,tkih->tki", x, gate_up[ids]).chunk(2, 2)
    weighted = F.silu(gate) * up * (weights / weights.sum(1, keepdim=True))[..., None]
    return torch.einsum("tki,tkhi->th", weighted, down[ids])


def gradient_penalty(function, x, *weights):
    (slope,) = torch.autograd.grad(function(x, *weights).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), (x, *weights))


def checkpointed_penalty(function, *inputs):
    return gradient_penalty(lambda *t: checkpoint(function, *t, use_reentrant=False), *inputs)


def dual_numbers(function, *inputs):
    with torch.no_grad(), forward_ad.dual_level():
        duals = [forward_ad.make_dual(t.detach(), t.detach().cos()) for t in inputs]
        return forward_ad.unpack_dual(function(*duals))


def jvp(function, *inputs):
    return torch.func.jvp(function, inputs, tuple(t.cos() for t in inputs))


def hessian(function, x, *weights):
    return [torch.func.hessian(lambda x: function(x, *weights).square().sum())(x)]


def per_sample_gradients(function, x, *weights):
    def loss(weights, row):
        return function(row[None], *weights).square().sum()

    return torch.vmap(torch.func.grad(loss), (None, 0))(weights, x)


def batched_gradients(function, x, *weights):
    grads = torch.stack([x.cos(), x.sin()]).detach()
    return torch.autograd.grad(function(x, *weights), (x, *weights), grads, is_grads_batched=True)


def mapped_backward(function, x, *weights):
    out = function(x, *weights)
    grads = torch.stack([x.cos(), x.sin()]).detach()
    return torch.vmap(lambda grad: torch.autograd.grad(out, (x, *weights), grad))(grads)


def mapped_forward(function, x, *weights):
    out = torch.vmap(lambda rows: function(rows, *weights))(torch.stack([x, -x]))
    return out, *torch.autograd.grad(out.square().sum(), (x, *weights))


@pytest.fixture
def inputs(device):
    case = make_case(device, 3, 16, 16, format="fp32")
    tensors = case.x, 0.3 * torch.randn(4, 16, device=device), case.gate_up, case.down
    return [tensor.requires_grad_() for tensor in tensors]


@pytest.mark.parametrize(
    "mode",
    [
        *(gradient_penalty, checkpointed_penalty, dual_numbers, jvp, hessian),
        *(per_sample_gradients, batched_gradients, mapped_backward, mapped_forward),
    ],
)
def test_each_mode_gives_the_values(inputs, mode):
    for found, right in zip(mode(ours, *inputs), mode(expected, *inputs), strict=True):
        assert relative_error(found, right) < 1e-4


@pytest.mark.parametrize("mode", [gradient_penalty, jvp])
def test_the_invariant_product_has_them_too(inputs, mode):
    found = mode(lambda *tensors: ours(*tensors, linear=invariant_linear), *inputs)
    assert relative_error(found[1], mode(expected, *inputs)[1]) < 1e-4


@pytest.mark.parametrize(("activation", "factor"), [("swiglu", 6), ("relu2", 4)])
def test_flops_are_counted(plain, activation, factor):
    case = make_case("cpu", 5, activation=activation).trainable()
    forward = factor * 5 * 2 * 64 * 32
    with FlopCounterMode(display=False) as counter:
        out = case.run()
        assert counter.get_total_flops() == forward
        out.sum().backward()
    assert counter.get_total_flops() == 3 * forward
    lora = LoRA(torch.ones(4, 3, 32), torch.ones(4, 64, 3))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        case.run(down_lora=lora, out=torch.empty_like(case.x))
    assert counter.get_total_flops() == forward + 2 * 5 * 2 * 3 * (32 + 64)
