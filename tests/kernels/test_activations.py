"""Each activation follows its formula, on the device and in plain PyTorch."""

import math
import re

import pytest
import torch
import triton
import triton.language as tl

import moe
from moe.activations import ACTIVATIONS, get_activation, spell
from moe.kernels.overlap import await_inputs
from moe.reference import activate, relative_error
from moe.runtime.launch import launch
from tests.support.cases import HERE, make_case


def sigmoid(x):
    return (1 + math.tanh(x / 2)) / 2


def gelu(x):
    return x * (1 + math.erf(x / math.sqrt(2))) / 2


def gelu_tanh(x):
    return x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def within(x, limit):
    return min(max(x, -limit), limit)


def clamped(gate, up, alpha, limit, beta):
    return min(gate, limit) * sigmoid(alpha * min(gate, limit)) * (within(up, limit) + beta)


FORMULAS = {
    "swiglu": lambda g, u: g * sigmoid(g) * u,
    "swiglu(limit=2.5)": lambda g, u: clamped(g, u, 1, 2.5, 0),
    "swiglu_clamped": lambda g, u: clamped(g, u, 1.702, 7, 1),
    "swiglu_clamped(alpha=0.5, limit=3, beta=-2)": lambda g, u: clamped(g, u, 0.5, 3, -2),
    "swiglu_step": lambda g, u: min(g * sigmoid(g), 7) * within(u, 7),
    "swiglu_step(limit=1)": lambda g, u: min(g * sigmoid(g), 1) * within(u, 1),
    "situ": lambda g, u: math.tanh(g) * sigmoid(g) * u,
    "situ(beta=4, linear_beta=25)": lambda g, u: (
        4 * math.tanh(g / 4) * sigmoid(g) * 25 * math.tanh(u / 25)
    ),
    "geglu": lambda g, u: gelu(g) * u,
    "geglu_tanh": lambda g, u: gelu_tanh(g) * u,
    "relu2": lambda g, u: max(u, 0) ** 2,
    "silu_ungated": lambda g, u: u * sigmoid(u),
    "gelu_ungated": lambda g, u: gelu(u),
    "gelu_tanh_ungated": lambda g, u: gelu_tanh(u),
}


@triton.jit
def evaluate(inputs, out, VALUE: tl.constexpr, SLOPES: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    lanes = tl.arange(0, 128)
    gate, up = tl.load(inputs + lanes), tl.load(inputs + 128 + lanes)
    by_gate, by_up = SLOPES(gate, up)
    tl.store(out + lanes, VALUE(gate, up))
    tl.store(out + 128 + lanes, by_gate)
    tl.store(out + 256 + lanes, by_up)


def on_device(activation, gate, up):
    out = gate.new_empty(3, 128)
    launch(evaluate, (1,), HERE, torch.stack([gate, up]), out, activation.value, activation.slopes)
    return out


def test_every_activation_has_a_formula():
    assert set(ACTIVATIONS) <= set(FORMULAS)


@pytest.mark.parametrize("text", FORMULAS)
def test_values_and_slopes_follow_the_formula(device, text):
    activation = get_activation(text)
    for spread in (0.3, 5, 300):
        gate, up = spread * torch.randn(2, 128, device=device)
        gate[0] = up[0] = 0.5  # Far out, some slopes would all be 0.
        gate = gate if activation.gated else up
        inputs = torch.cat([gate, up] if activation.gated else [up]).double().requires_grad_()
        plain = activate(inputs, text, activation.gated)
        (slopes,) = torch.autograd.grad(plain.sum(), inputs)
        expected = plain.new_tensor([*map(FORMULAS[text], gate.tolist(), up.tolist())])
        found = on_device(activation, gate, up)
        assert relative_error(plain, expected) < 1e-12
        assert relative_error(found[0], expected) < 1e-5
        assert relative_error(found[1:].flatten()[: len(slopes)], slopes) < 1e-4


@pytest.mark.parametrize("text", FORMULAS)
def test_no_clamp_swallows_nan(device, text):
    activation = get_activation(text)
    gate, up = torch.ones(2, 128, device=device)
    gate[:64] = up[64:] = torch.nan
    value = on_device(activation, gate, up)[0]
    assert (value if activation.gated else value[:64]).isnan().all()


def test_a_clamps_gradient_follows_the_saved_pre_activation(device):
    """0.1999 is saved in bf16 as 0.2002, which is past the limit."""
    x = torch.zeros(2, 32, dtype=torch.bfloat16, device=device)
    x[:, 0], x[0, 1] = 1.0, 1.0
    gate_up, down = x.new_zeros(1, 32, 32), x.new_ones(1, 32, 16)
    gate_up[0, :16, 0], gate_up[0, 16:, 0], gate_up[0, 16:, 1] = 1.0, 0.19921875, 0.0007
    ids, weights = x.new_zeros(2, 1, dtype=torch.int32), x.new_ones(2, 1)
    name = "swiglu_step(limit=0.2)"
    moe.fused_experts(x.requires_grad_(), gate_up, down, ids, weights, name).sum().backward()

    def gradient(dtype):
        exact = x.double() @ gate_up[0].double().T
        rounded = exact + (exact.to(dtype).double() - exact).detach()
        return torch.autograd.grad((activate(rounded, name, True) @ down[0].double().T).sum(), x)[0]

    assert relative_error(x.grad, gradient(torch.bfloat16)) < 0.008
    assert relative_error(x.grad, gradient(torch.float64)) > 0.5


def test_parameters_reach_the_kernels_through_one_graph(device):
    case = make_case(device, 7)
    compiled = torch.compile(moe.fused_experts, backend="eager", fullgraph=True, dynamic=True)
    out = case.run(compiled, activation="swiglu(limit=0.25)")
    assert torch.equal(out, case.run(activation=spell("swiglu", limit=0.25)))
    assert relative_error(out, case.expected()) > 0.3


def test_equal_settings_are_spelt_alike():
    assert get_activation(" situ( linear_beta=25, beta=4, ) ").name == spell(
        "situ", beta=4, linear_beta=25.0
    )
    assert spell("swiglu", limit=None) == spell("swiglu", limit=math.inf) == "swiglu"
    assert get_activation("swiglu_clamped(limit=7)") == ACTIVATIONS["swiglu_clamped"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("swiglu(alpha=2)", "no parameter 'alpha': use limit"),
        ("geglu(limit=2)", "it takes none"),
        ("swiglu(limit=0)", "limit=0.0"),
        ("swiglu(limit=nan)", "limit=nan"),
        ("situ(beta=inf)", "beta=inf"),
        ("swiglu(7)", "give each parameter once"),
        ("swiglu(limit=10", "give each parameter once"),
        ("swiglu(limit=1, limit=2)", "give each parameter once"),
        (None, "use a string"),
    ],
)
def test_a_bad_spelling_is_named(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        get_activation(text)
