"""Adapters act as the merged weights would, and have their gradients."""

import re
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moe
from moe.inputs import LoRA
from moe.reference import relative_error
from tests.support.cases import make_case
from tests.support.fences import fenced
from tests.support.schemes import scheme_case

BOTH = ("gate_up", "down")


def adapters(case, rank, names=BOTH, dtype=torch.float32):
    """As PEFT holds them: `b` is a view of [rows, rank, E]."""
    found = {}
    for name in names:
        experts, rows, depth = getattr(case, name).shape
        a = torch.randn(experts, rank, depth, device=case.x.device) * depth**-0.5
        b = torch.randn(rows, rank, experts, device=case.x.device).permute(2, 0, 1) * rank**-0.5
        found[f"{name}_lora"] = LoRA(*(t.to(dtype).requires_grad_() for t in (a, b)), 0.75)
    return found


def merged(case, loras):
    weights = {name: getattr(case, name) for name in BOTH}
    weights = {n: w.float() if torch.is_tensor(w) else w.dequantize() for n, w in weights.items()}
    for name, (a, b, scale) in loras.items():
        name = name.removesuffix("_lora")
        weights[name] = weights[name] + scale * b.float() @ a.float()
    return replace(case, **weights)


def check(case, loras, run=moe.fused_experts):
    leaves = [t for t in case.floats.values() if t.requires_grad]
    leaves += [t for lora in loras.values() for t in lora[:2]]
    grad_out = torch.randn_like(case.x)
    with fenced() if run is moe.fused_experts else nullcontext():
        out = case.run(run, **loras)
        found = torch.autograd.grad(out, leaves, grad_out)
    expected = merged(case, loras).expected()
    assert relative_error(out, expected) < case.tolerance
    wanted = torch.autograd.grad(expected, leaves, grad_out.float())
    for index, (gradient, right) in enumerate(zip(found, wanted, strict=True)):
        assert relative_error(gradient, right) < 2 * case.tolerance, index
    return out


@pytest.mark.parametrize(
    ("rank", "names", "options"),
    [
        (16, BOTH, {"routing": "one_expert", "tokens": 20}),
        (3, BOTH, {"bias": True, "interleaved": True, "routing": "absent", "format": "fp16"}),
        (70, BOTH, {"format": "fp32", "hidden": 72, "inner": 40}),
        (1, ["gate_up"], {"tokens": 1}),
        # Squaring doubles the rounding error, which over one token's few numbers is left to chance.
        (1, ["gate_up"], {"activation": "relu2", "tokens": 20}),
        (8, ["down"], {"interleaved": True}),
    ],
    ids=str,
)
def test_over_plain_weights(device, rank, names, options):
    case = make_case(device, **options).trainable()
    loras = adapters(case, rank, names)
    out = check(case, loras)
    with torch.no_grad():
        assert torch.equal(case.run(**loras), out)


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_over_quantised_weights(device, scheme):
    case = scheme_case(device, scheme, 4, 128, 128).trainable(["topk_weights"])
    check(case, adapters(case, 16, dtype=torch.bfloat16))


def test_on_the_plain_path_in_one_graph(plain):
    case = make_case("cpu", 7, bias=True, interleaved=True).trainable(["x"])
    compiled = torch.compile(moe.fused_experts, backend="aot_eager", fullgraph=True, dynamic=True)
    check(case, adapters(case, 5), compiled)


def test_no_gradient_of_a_frozen_weight_is_asked_for(plain):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            tensors = result if isinstance(result, list | tuple) else [result]
            sizes.extend(tensor.numel() for tensor in tensors)
            return result

    case, sizes = make_case("cpu").trainable(["x"]), []
    loras = adapters(case, 2)
    with Sizes():
        case.run(**loras).sum().backward()
    assert loras["down_lora"].b.grad.any() and max(sizes) < case.down.numel()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda lora: lora[:2], "not moe.LoRA(a, b, scale)"),
        (lambda lora: lora._replace(a=lora.a.double()), "in bf16, fp16 or fp32"),
        (lambda lora: lora._replace(b=lora.b.mT), "expected [4, rank, 32] and [4, 64, rank]"),
        (lambda lora: lora._replace(scale=float("nan")), "scale=nan"),
        (lambda lora: lora._replace(a=lora.a.to("meta")), "down_lora is on meta"),
    ],
)
def test_a_mistake_is_named(spoil, message):
    case = make_case("cpu")
    with pytest.raises(ValueError, match=re.escape(message)):
        case.run(down_lora=spoil(adapters(case, 2)["down_lora"]))
