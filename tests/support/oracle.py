"""Small layers, and their maths written again, one token at a time."""

from unittest.mock import patch

import torch
import torch.nn.functional as F

import moe
from moe.reference import activate, relative_error
from tests.support.paths import ROOT

EXAMPLE = ROOT / "docs" / "examples" / "train.py"
SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_experts": 4, "top_k": 2}
BIASED = {"scoring": "sigmoid", "selection_bias": True, "router_dtype": torch.float32}
FAMILIES = {
    "qwen3": {},
    "olmoe": {"renormalize": False},
    "qwen3_next": {"shared_intermediate_size": 16, "shared_gate": True},
    "gpt_oss": {"activation": "swiglu_clamped", "router_bias": True, "expert_bias": True},
    "deepseek_v3": BIASED
    | {"num_experts": 12, "num_groups": 4, "top_groups": 2, "top_k": 3}
    | {"routed_scaling_factor": 2.5, "shared_intermediate_size": 32},
    "deepseek_v2": {"num_experts": 12, "num_groups": 4, "top_groups": 2, "renormalize": False},
    "nemotron": BIASED | {"activation": "relu2", "shared_intermediate_size": 48},
    "llama4": {"scoring": "sigmoid", "renormalize": False, "top_k": 1, "weight_on_input": True},
}
EVERYTHING = FAMILIES["qwen3_next"] | FAMILIES["gpt_oss"] | BIASED


def make_layer(**options):
    layer = moe.MoELayer(**SIZES | options)
    with torch.no_grad():
        for name, tensor in layer.state_dict(keep_vars=True).items():
            if name.endswith("bias"):
                tensor.normal_(std=0.1)
    return layer


def plain_path():
    """CPU tensors skip the interpreter, which is slow."""
    return patch("moe.ops.library.INTERPRETED", False)


def pick(logits, bias, options):
    """One token's experts and their weights."""
    scores = logits.sigmoid() if options.get("scoring") == "sigmoid" else logits.softmax(0)
    merits = (scores if bias is None else scores + bias).tolist()
    size = len(merits) // options.get("num_groups", 1)
    groups = [range(first, first + size) for first in range(0, len(merits), size)]
    counted = 1 if bias is None else 2
    groups.sort(key=lambda group: -sum(sorted(merits[e] for e in group)[-counted:]))
    allowed = sorted(e for group in groups[: options.get("top_groups", 1)] for e in group)
    experts = sorted(allowed, key=lambda e: -merits[e])[: options["top_k"]]
    weights = scores[experts]
    if options.get("renormalize", True):
        weights = weights / weights.sum()
    return experts, weights * options.get("routed_scaling_factor", 1.0)


def expected_output(state, x, **options):
    """[T, H] -> [T, H], from fp32 tensors under a state dict's names."""
    options = SIZES | options
    activation = options.get("activation", "swiglu")

    def block(row, part, expert=...):
        def linear(row, name):
            bias = state.get(f"{part}.{name}_bias")
            return state[f"{part}.{name}"][expert] @ row + (0 if bias is None else bias[expert])

        return linear(activate(linear(row, "gate_up"), activation, activation != "relu2"), "down")

    def token(row):
        logits = F.linear(row, state["router.weight"], state.get("router.bias"))
        picks = zip(*pick(logits, state.get("router.selection_bias"), options), strict=True)
        if options.get("weight_on_input"):
            out = sum(block(weight * row, "experts", expert) for expert, weight in picks)
        else:
            out = sum(weight * block(row, "experts", expert) for expert, weight in picks)
        if "shared.down" in state:
            gate = (state["shared.gate"] @ row).sigmoid() if "shared.gate" in state else 1
            out = out + gate * block(row, "shared")
        return out

    return torch.stack([token(row) for row in x])


def float_state(layer):
    return {name: t.float().clone().requires_grad_() for name, t in layer.state_dict().items()}


def gradients(layer, x, run=None):
    """The output and every gradient, for a loss that is a sum over tokens."""
    layer.zero_grad()
    x = x.detach().requires_grad_()
    out = (layer if run is None else run)(x)
    out.float().square().sum().backward()
    return {"out": out, "x": x.grad} | {name: p.grad for name, p in layer.named_parameters()}


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].shape == tensor.shape, name
        error = relative_error(actual[name], tensor)
        assert error <= tolerance, f"{name} is off by {error:.2g}"
