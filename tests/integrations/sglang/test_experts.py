"""The back end inside SGLang's layers. The kernels' own tests cover their numbers."""

import pytest
import torch

from moe.reference import relative_error
from tests.integrations.sglang.layers import (
    KINDS,
    Checkpoint,
    format_of,
    pretend_gpu,
    routed,
    run,
    served,
    tolerance,
)

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("sglang")]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_checkpoint(kind, start, lines, plain):
    start()
    checkpoint = Checkpoint.random(kind, hidden=256)
    layer = checkpoint.build()
    assert (format_of(layer), lines()) == (KINDS[kind]().format, [])
    assert checkpoint.error(layer) < tolerance(layer)


@pytest.mark.parametrize(
    ("backend", "kind", "format"),
    [
        ("moe_bf12", "bf16", "bf12"),
        ("moe_fp7", "fp8", "fp7"),
        ("moe_a8", "mxfp4", "mxfp4_a8"),
        ("moe_a8", "int4", "int4_a8"),
    ],
)
def test_the_other_names_change_the_format(backend, kind, format, start, lines):
    start(backend)
    checkpoint = Checkpoint.random(kind)
    layer = checkpoint.build()
    assert (format_of(layer), lines()) == (format, [])
    assert checkpoint.error(layer) < tolerance(layer)


@pytest.mark.parametrize(
    ("kind", "split"),
    [
        *((kind, {"tp_size": 2}) for kind in ("bf16", "modelopt_nvfp4", "int8_rows", "mxfp4")),
        # A rank's 32 columns cut these kinds' blocks and groups.
        *(
            (kind, {"tp_size": 4})
            for kind in ("fp8", "compressed_fp8", "int4", "int4_zeros", "int8", "awq", "gptq")
        ),
        ("int4_zeros", {"tp_size": 2, "ep_size": 2}),
        ("fp8", {"tp_size": 4, "ep_size": 2}),
    ],
)
def test_the_ranks_outputs_add_up(kind, split, start, lines, plain):
    checkpoint, layers = Checkpoint.random(kind, hidden=256), []
    for rank in range(split["tp_size"]):
        start(rank=rank, **split)
        layers.append(checkpoint.build())
    call = routed(layers[0])
    total = sum(run(layer, *call).float() for layer in layers)
    assert relative_error(total, checkpoint.expected(*call)) < tolerance(layers[0])
    assert not lines()


@pytest.mark.parametrize("kind", ["fp8", "compressed_fp8"])
def test_a_cut_block_gets_finer_along_the_cut_alone(kind, start):
    start(tp_size=2)
    arguments = served(Checkpoint.random(kind, hidden=256).build())
    assert [arguments[name].scales.shape[1:] for name in ("gate_up", "down")] == [(2, 2), (2, 1)]


def _sglangs(name, *parameters):
    def activate(projected):
        from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

        with torch.compiler.set_stance("force_eager"):
            return getattr(fused_moe, name)(projected, *parameters)

    return activate


def _gated(gate, up=lambda it: it):
    return lambda projected: gate(projected.chunk(2, 1)[0]) * up(projected.chunk(2, 1)[1])


F = torch.nn.functional
CLAMPED = {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 0.75}
ACTIVATIONS = {
    "gelu": ({"activation": "gelu"}, _gated(F.gelu)),
    "gpt_oss": (CLAMPED, _sglangs("swiglu_gpt_oss_sigmoid_alpha", 1.5, 0.75)),
    "minimax": (
        CLAMPED | {"gate_up_interleaved": False},
        _sglangs("swiglu_no_interleaved_with_alpha_and_limit", 1.5, 0.75),
    ),
    "step": ({"gemm1_clamp_limit": 0.75}, _sglangs("_swiglu_silu_clamp_mul", 0.75)),
    "deepseek_v4": (
        {"swiglu_limit": 0.75},
        _gated(lambda it: F.silu(it.clamp(max=0.75)), lambda it: it.clamp(-0.75, 0.75)),
    ),
    "situ": (
        {"activation": "situ", "gemm1_clamp_limit": 2.0},
        _gated(lambda it: 4 * (it / 4).tanh() * it.sigmoid(), lambda it: 2 * (it / 2).tanh()),
    ),
    "relu2": ({"activation": "relu2"}, lambda it: it.relu().square()),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name, start, plain):
    start()
    options, activation = ACTIVATIONS[name]
    checkpoint = Checkpoint.random("bf16", gated=name != "relu2")
    layer = checkpoint.build(**options)
    call = routed(layer)
    expected = checkpoint.expected(*call, activation)
    assert relative_error(run(layer, *call), expected) < tolerance(layer)


def test_a_fused_shared_expert_and_the_scaling_factor_under_ep(start):
    """Every rank holds the shared expert, and padded rows have the id -1."""
    start(rank=1, tp_size=2, ep_size=2)
    checkpoint = Checkpoint.random("bf16", experts=3, hidden=64, inner=32)
    layer = checkpoint.build(num_fused_shared_experts=1, routed_scaling_factor=2.5)
    x, _, weights = routed(layer, tokens=3)
    ids = torch.tensor([[0, 2], [1, 2], [-1, -1]])
    given = x.clone(), weights.clone()
    expected = checkpoint.expected(x, ids.where(ids != 0, -1), 2.5 * weights)
    assert relative_error(run(layer, x, ids, weights), expected) < tolerance(layer)
    assert torch.equal(x, given[0]) and torch.equal(weights, given[1])


def test_the_routers_weight_on_the_input_leaves_the_factor_on_the_output(start, plain):
    start()
    checkpoint = Checkpoint.random("bf16")
    layer = checkpoint.build(top_k=1, apply_router_weight_on_input=True, routed_scaling_factor=3.0)
    x, ids, weights = routed(layer, top_k=1)
    expected = checkpoint.expected(x * weights, ids, torch.full_like(weights, 3.0))
    assert relative_error(run(layer, x, ids, weights), expected) < tolerance(layer)


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_mode_is_batch_invariant(deterministic, start):
    start(enable_deterministic_inference=deterministic)
    assert served(Checkpoint.random("bf16").build())["batch_invariant"] is deterministic


@pytest.mark.parametrize("top_k", [2, None])
def test_kernels_compile_once_and_before_they_run(top_k, start, monkeypatch, plain):
    start()
    compiled = []
    monkeypatch.setattr(
        "moe.integrations.sglang.backend.warm_up", lambda _, top_k, *rest: compiled.append(top_k)
    )
    layer = Checkpoint.random("bf16").build(top_k)
    assert compiled == ([2] if top_k else [])
    for tokens in (0, 3):
        assert run(layer, *routed(layer, tokens)).shape == (tokens, 128)
    assert compiled == [2]


@pytest.mark.parametrize("kind", ["modelopt_nvfp4", "nvfp4"])
def test_nvfp4_keeps_its_layout_on_blackwell(kind, start, monkeypatch, plain):
    """There SGLang's own methods load up before gate."""
    from sglang.srt.runtime_context import override_platform

    pretend_gpu(monkeypatch, (10, 0))
    start()
    checkpoint = Checkpoint.random(kind, inner=96)
    with override_platform(is_blackwell=True, is_sm100=True):
        layer = checkpoint.build()
    assert checkpoint.error(layer) < tolerance(layer)
