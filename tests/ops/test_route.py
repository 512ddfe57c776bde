import math
import random

import pytest
import torch

from moe.inputs import Rule
from moe.kernels.logits import FEW_TOKENS
from moe.ops.linear import wide_logits
from moe.ops.route import Gate, route, route_tokens
from moe.reference import SCORINGS, plain_route, relative_error
from tests.support.oracle import pick

DEEPSEEK = Rule(8, "sigmoid", True, 2.5, 8, 4)


def random_case(seed):
    draw = random.Random(seed)
    groups, members = draw.choice([1, 1, 3, 8]), draw.choice([1, 2, 5, 32, 160])
    top_groups = draw.randint(1, groups)
    top_k = draw.randint(1, min(top_groups * members, 10))
    scoring, renormalize = draw.choice(["softmax", "sigmoid"]), draw.random() < 0.5
    rule = Rule(top_k, scoring, renormalize, draw.choice([1.0, 2.5]), groups, top_groups)
    return rule, groups * members, draw.random() < 0.5


@pytest.mark.parametrize("seed", range(16))
def test_the_kernel_and_the_reference_follow_the_rule(seed, device):
    rule, experts, biased = random_case(seed)
    dtype = (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
    logits = torch.randn(experts, 3, device=device).to(dtype).T
    bias = torch.randn(experts, device=device) - 1 if biased else None
    options = rule._asdict() | {"routed_scaling_factor": rule.scale}
    picks = [pick(row.float(), bias, options) for row in logits]
    for ids, weights in (route(logits, bias, rule), plain_route(logits, bias, rule)):
        assert ids.tolist() == [chosen for chosen, _ in picks]
        assert relative_error(weights, torch.stack([weight for _, weight in picks])) < 1e-5


@pytest.mark.parametrize("function", [route, plain_route])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ties_go_to_the_lower_id(function, dtype, device):
    logits = torch.tensor([[-0.0, 0.0] * 128], device=device, dtype=dtype)
    ids, _ = function(logits, torch.zeros(256, device=device), DEEPSEEK)
    assert ids.tolist() == function(logits, None, Rule(8))[0].tolist() == [list(range(8))]


@pytest.mark.parametrize("function", [route, plain_route])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("rule", [Rule(6), Rule(6, "sigmoid", True, 1.0, 3, 2)], ids=str)
def test_broken_logits_still_give_distinct_experts(function, biased, rule, device):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.5], device=device).half()
    logits = torch.cat([values[:, None].expand(4, 9), values[torch.randint(4, (4, 9))]])
    ids, weights = function(logits, torch.zeros(9, device=device) if biased else None, rule)
    assert all(len(set(row) & set(range(9))) == 6 for row in ids.tolist())
    assert weights[logits.isnan().any(1)].isnan().any(1).all()
    assert weights[3].isfinite().all()


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("renormalize", [False, True])
def test_the_gradient_is_that_of_the_reference(scoring, renormalize, device):
    logits = torch.randn(2, 40, device=device, requires_grad=True)
    bias, grad = torch.randn(40, device=device), torch.randn(2, 8, device=device)
    rule = DEEPSEEK._replace(scoring=scoring, renormalize=renormalize)
    given = torch.tensor([[3, 3, -1, 39, 40, 0, 7, 2**32], [-1] * 8], device=device)
    for ids in (None, given):
        actual, expected = (f(logits, bias, rule, ids)[1] for f in (route, plain_route))
        assert relative_error(actual, expected) < 1e-5
        slopes = (torch.autograd.grad(weights, logits, grad)[0] for weights in (actual, expected))
        assert relative_error(*slopes) < 1e-5
    assert torch.equal(actual != 0, (given >= 0) & (given < 40))


@pytest.mark.parametrize("scoring", SCORINGS)
def test_the_routers_own_picks_replay_to_the_same_bits(scoring, device):
    logits, rule = torch.randn(5, 40, device=device), DEEPSEEK._replace(scoring=scoring)
    ids, weights = route(logits, None, rule)
    assert torch.equal(route(logits, None, rule, ids.flip(1).long())[1], weights.flip(1))


@pytest.mark.parametrize("function", [route, plain_route])
def test_sqrtsoftplus_is_exact_far_out_and_has_a_finite_slope(function, device):
    values = [-200, -40, -15, -3, 0, 5, 30, 1e4]
    logits = torch.tensor([values], device=device, requires_grad=True)
    ids, weights = function(logits, None, Rule(8, "sqrtsoftplus", False))
    assert ids.tolist() == [list(range(7, -1, -1))]
    expected = [math.sqrt(max(x, 0) + math.log1p(math.exp(-abs(x)))) for x in values[:0:-1]]
    assert weights[0, :7].tolist() == pytest.approx(expected, rel=1e-5)
    assert torch.autograd.grad(weights.sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize("tokens", [0, 1, 33])
def test_wide_logits_are_not_rounded(tokens, device):
    x, weight = (torch.randn(n, 511, device=device).bfloat16() for n in (tokens, 12))
    with torch.autocast(device, torch.bfloat16):
        logits = wide_logits(x, weight)
    assert relative_error(logits, x.double() @ weight.double().T) < 1e-5


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GATES = {  # T, H, E, the dtypes of the tokens and of the weight, and the gate's other fields
    "qwen3": (1, 2048, 32, BF16, BF16, {}),
    "one_long_token": (1, 4500, 8, FP16, FP32, {"wide": True, "bias": True}),
    "one_short_token": (1, 7, 16, FP16, FP16, {"softcap": 1.5}),
    "ragged": (17, 300, 24, FP16, FP16, {"bias": True}),
    "wide": (3, 520, 40, BF16, BF16, {"wide": True, "bias": True}),
    "fp32_weight": (2, 256, 40, BF16, FP32, {"wide": True}),
    "fp32": (2, 7, 16, FP32, FP32, {"softcap": 30.0}),
    "softcap": (4, 64, 16, BF16, BF16, {"softcap": 1.5}),
}


@pytest.mark.parametrize("name", GATES)
def test_few_tokens_are_routed_as_many_are(name, device):
    tokens, width, experts, dtype, weight_dtype, fields = GATES[name]
    x = torch.randn(width, tokens, device=device).to(dtype).T
    weight = (torch.randn(experts, width, device=device) / width**0.5).to(weight_dtype)
    bias = torch.randn(experts, device=device).to(weight_dtype) if fields.get("bias") else None
    gate = Gate(weight, **fields | {"bias": bias})
    shifts = torch.randn(experts, device=device) if gate.wide else None
    grouped = gate.wide and experts > 8
    rule = DEEPSEEK if grouped else Rule(4, SCORINGS[tokens % 3], tokens < 4)
    ids, weights, logits = route_tokens(x, gate, shifts, rule)
    exact = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    exact = (exact / gate.softcap).tanh() * gate.softcap if gate.softcap else exact
    assert logits.dtype == (FP32 if gate.wide else dtype)
    assert relative_error(logits, exact) < max(torch.finfo(logits.dtype).eps, 2e-6)
    if logits.dtype != FP32:  # Nearly all round as PyTorch's do.
        assert (logits == gate.logits(x)).float().mean() > 0.9
    expected_ids, expected_weights = plain_route(logits, shifts, rule)
    assert torch.equal(ids, expected_ids)
    assert relative_error(weights, expected_weights) < 1e-5


@pytest.mark.parametrize("tokens", [0, 1, 5, FEW_TOKENS + 1])
def test_padded_tokens_reach_no_expert_and_spoil_no_other(tokens, device, request):
    if tokens > FEW_TOKENS:
        request.getfixturevalue("plain")
    x, gate = torch.randn(tokens, 40, device=device), Gate(torch.randn(6, 40, device=device))
    padding = torch.arange(tokens, device=device) % 2 == 0
    expected_ids, expected_weights, _ = route_tokens(x, gate, None, Rule(2))
    x[padding] = torch.nan
    ids, weights, _ = route_tokens(x, gate, None, Rule(2), padding)
    assert torch.equal(ids, expected_ids.masked_fill(padding[:, None], -1))
    assert torch.equal(weights, expected_weights.masked_fill(padding[:, None], 0))


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "experts"), [(2048, 128), (7168, 384), (2880, 32)])
def test_a_few_tokens_picks_repeat_and_ignore_the_batch(width, experts):
    x, weight = (torch.randn(n, width, device="cuda").bfloat16() for n in (FEW_TOKENS, experts))
    gate = Gate(weight / width**0.5)
    whole = route_tokens(x, gate, None, Rule(8))
    assert (whole[0] == route(gate.logits(x), None, Rule(8))[0]).float().mean() > 0.9
    for tokens in (2, 7, 8, 17, 100):
        for found, expected in zip(
            route_tokens(x[:tokens], gate, None, Rule(8)), whole, strict=True
        ):
            assert torch.equal(found, expected[:tokens])


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "experts"), [(2048, 128), (7168, 384), (2880, 32)])
def test_a_token_alone_repeats_and_is_routed_as_in_a_batch(width, experts):
    x, weight = (torch.randn(n, width, device="cuda").bfloat16() for n in (32, experts))
    gate = Gate(weight / width**0.5)
    ids, _, logits = route_tokens(x, gate, None, Rule(8))
    calls = [[route_tokens(row, gate, None, Rule(8)) for row in x.split(1)] for _ in range(2)]
    alone, again = ([torch.cat(part) for part in zip(*it, strict=True)] for it in calls)
    assert all(map(torch.equal, alone, again))
    assert (alone[2] == logits).float().mean() > 0.99 and relative_error(alone[2], logits) < 1e-3
    assert (alone[0] == ids).float().mean() > 0.95


def test_the_operators_pass_torchs_checks(device, plain):
    logits = torch.randn(3, 256, device=device, requires_grad=True)
    # The remaining check cannot take an operator whose first output is an integer.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    results = torch.library.opcheck(
        torch.ops.moe.route_saving, (logits, None, *DEEPSEEK), test_utils=checks
    )
    assert set(results.values()) == {"SUCCESS"}
    x, weight = logits.detach().bfloat16(), torch.randn(16, 256, device=device)
    arguments = x, *Gate(weight, wide=True), None, None, *DEEPSEEK
    results = torch.library.opcheck(torch.ops.moe.route_tokens, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}
    results = torch.library.opcheck(torch.ops.moe.wide_logits_saving, (logits, logits.detach()))
    assert set(results.values()) == {"SUCCESS"}
