"""Latent projections, the shared experts' own settings, and the router's."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.nn.layers import LATENT
from tests.support.oracle import assert_close, float_state, gradients, make_layer

OPTIONS = LATENT | {
    "activation": "swiglu(limit=0.5)",
    "scoring": "sqrtsoftplus",
    "router_softcap": 1.5,
    "shared_intermediate_size": 16,
    "shared_activation": "swiglu(limit=1)",
    "shared_scaling_factor": 0.25,
}


def clamped(projected, limit):
    gate, up = projected.chunk(2, -1)
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def by_definition(state, x):
    def linear(rows, name):
        return F.linear(rows, state[name], state.get(f"{name}_bias"))

    scores, ids = F.softplus(1.5 * (linear(x, "router.weight") / 1.5).tanh()).sqrt().topk(2)
    gate_up, down = state["experts.gate_up"][ids], state["experts.down"][ids]
    hidden = clamped(torch.einsum("tl,tkil->tki", linear(x, "latent.down"), gate_up), 0.5)
    routed = torch.einsum("tki,tkli,tk->tl", hidden, down, F.normalize(scores, 1))
    routed = routed / (routed.square().mean(1, keepdim=True) + 1e-5).sqrt() * state["latent.norm"]
    shared = linear(clamped(linear(x, "shared.gate_up"), 1), "shared.down")
    return linear(routed, "latent.up") + 0.25 * shared


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_output_and_gradients_follow_the_definitions(batch_invariant, plain):
    layer = make_layer(**OPTIONS, batch_invariant=batch_invariant)
    assert layer.latent.norm.tolist() == [1] * 32
    torch.nn.init.normal_(layer.latent.norm)
    state, x = float_state(layer), (3 * torch.randn(9, 64)).requires_grad_()
    (out := by_definition(state, x)).square().sum().backward()
    expected = {name: t.grad for name, t in state.items()} | {"out": out, "x": x.grad}
    assert_close(gradients(layer, x), expected, 1e-4)


def test_the_shared_experts_take_the_routed_ones_activation():
    layer = make_layer(activation="swiglu(limit=0.5)", shared_intermediate_size=16)
    x = 3 * torch.randn(9, 64)
    expected = clamped(x @ layer.shared.gate_up.T, 0.5) @ layer.shared.down.T
    assert_close({"out": layer.shared(x)}, {"out": expected})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latent_size": -1}, "latent_size=-1"),
        ({"latent_bias": True}, "pass latent_size"),
        ({"latent_size": 8, "latent_norm_eps": -1.0}, "latent_norm_eps=-1.0"),
        ({"router_softcap": None}, "router_softcap=None"),
        ({"shared_scaling_factor": float("nan")}, "shared_scaling_factor=nan"),
        ({"shared_intermediate_size": 8, "shared_activation": "tanh"}, "'tanh'"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make_layer(**options)
