"""Bad input gets a ValueError that names the value."""

import re
from dataclasses import replace

import pytest
import torch

import moe
from tests.support.cases import make_case

MISTAKES = [
    ("x", lambda x: x[:, :63], "x has shape [5, 63]: expected [tokens, 64]"),
    ("x", lambda x: x[None], "x has shape [1, 5, 64]"),
    ("x", lambda x: x.half(), "x has dtype torch.float16 and the weights are bf16"),
    ("x", lambda x: x.to("meta"), "x is on meta"),
    ("ids", lambda ids: ids[:4], "topk_ids is torch.int32 [4, 2]"),
    ("ids", lambda ids: ids.float(), "ids come before weights"),
    ("ids", lambda ids: ids.short(), "topk_ids is torch.int16"),
    ("ids", lambda ids: ids.to("meta"), "topk_ids is on meta"),
    (
        "topk_weights",
        lambda topk_weights: topk_weights[:, :1],
        "topk_weights is torch.float32 [5, 1]",
    ),
    ("topk_weights", lambda topk_weights: topk_weights.long(), "topk_weights is torch.int64"),
    ("gate_up", lambda w: w[:, :32], "gate_up has shape [4, 32, 64]"),
    ("gate_up", lambda w: w[:3], "must be [4, 64, 64]"),
    ("gate_up", lambda w: w.half(), "gate_up is fp16 and down is bf16"),
    ("gate_up", lambda w: w.double(), "gate_up has dtype torch.float64"),
    ("gate_up", lambda w: w.to(torch.float8_e4m3fn), "moe.QuantizedWeight"),
    ("gate_up", lambda w: w.to("meta"), "gate_up has a tensor on meta"),
    ("gate_up", lambda w: list(w), "gate_up is a list"),
    ("down", lambda w: w[0], "down has shape [64, 32]"),
    ("down", lambda w: w[:0], "down has shape [0, 64, 32]"),
    ("down", lambda w: moe.quantize(w, "fp8"), "gate_up is bf16 and down is fp8"),
    ("down_bias", lambda _: torch.zeros(64), "down_bias is torch.float32 [64]"),
    ("gate_up_bias", lambda _: torch.zeros(4, 64).int(), "gate_up_bias is torch.int32"),
    ("activation", lambda _: "silu", "activation='silu' is unknown: use one of swiglu"),
    ("activation", lambda _: "relu2", "activation='relu2' it must be [4, 32, 64]"),
    ("total_experts", lambda _: 3, "total_experts=3"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_named(name, spoil, message):
    case = make_case("cpu")
    with pytest.raises(ValueError, match=re.escape(message)):
        replace(case, **{name: spoil(getattr(case, name))}).run()


def test_only_gated_rows_can_be_interleaved():
    with pytest.raises(ValueError, match="interleaved=True needs a gated activation"):
        make_case("cpu", activation="relu2", interleaved=True).run()


def test_a_quantised_weight_has_no_gradient():
    case = make_case("cpu", format="fp8")
    case.down.scales.requires_grad_()
    with pytest.raises(ValueError, match=r"down is quantised \(fp8\) and has no gradient"):
        case.run()
