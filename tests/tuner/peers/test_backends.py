"""vLLM's other back ends. Without a GPU, their kernels are stand-ins with the same signatures."""

import itertools
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
import torch.nn.functional as F

from moe.tiles.gpu import Gpu
from tuner.config.compose import compose_job
from tuner.peers import base
from tuner.peers.backends import flashinfer, marlin, triton_kernels
from tuner.peers.backends.common import vllm_module
from tuner.peers.base import NotApplicableError
from tuner.peers.registry import bind_backend, default_backend

SMALL = [
    *("model.hidden_size=256", "model.intermediate_size=128", "model.num_experts=4"),
    *("model.top_k=2", "hw=h100"),
]


def small_job(overrides=""):
    return compose_job([*SMALL, *overrides.split()])


def mix(x, ids, topk_weights, expert):
    """`expert(row, id)` summed by weight."""
    picks = zip(x.float(), ids.tolist(), topk_weights, strict=True)
    return torch.stack(
        [sum(w * expert(row, e) for e, w in zip(*pick, strict=True)) for row, *pick in picks]
    )


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ("model=qwen3_30b hw=h100", "flashinfer_cutedsl"),
        ("model=qwen3_30b hw=h100 dtype=fp8", "triton"),
        ("model=qwen3_30b hw=h200 dtype=fp8 ep=2", "flashinfer_cutlass"),
        ("model=qwen3_30b hw=h100 dtype=int4", "humming"),
        ("model=qwen3_30b hw=a100 dtype=int4", "marlin"),
        ("model=gpt_oss_20b hw=h100 dtype=mxfp4", "triton_kernels"),
        ("model=qwen3_30b hw=b200", "flashinfer_trtllm"),
        ("model=qwen3_30b hw=mi300x", None),
    ],
)
def test_vllms_own_choice(overrides, name):
    assert default_backend(compose_job(overrides.split())) == name


@pytest.mark.parametrize(
    ("name", "overrides", "reason"),
    [
        ("flashinfer_trtllm", "", "cannot call vLLM's flashinfer_trtllm"),
        ("flashinfer_cutedsl", "hw=a100", "need a Hopper GPU"),
        ("flashinfer_cutedsl", "model.expert_bias=true", "without expert biases"),
        ("humming", "", "timed in int8, int4"),
        ("humming", "dtype=int4", "Humming is not installed"),
        ("marlin", "dtype=int8 tp=4", "do not fit"),
        ("cutlass", "dtype=fp8_channel model.activation=relu2", "timed with swiglu"),
    ],
)
def test_a_back_end_says_why_it_sits_out(monkeypatch, name, overrides, reason):
    monkeypatch.setattr(base, "find_spec", lambda package: None)
    job = small_job(overrides)
    with pytest.raises(NotApplicableError, match=reason):
        bind_backend(name, job, job.workload("meta").batch(4))


def test_weights_are_converted_once_and_die_with_the_workload():
    def convert(call):
        made.append(None)
        return call.gate_up.clone()

    workload, made, before = small_job().workload("meta"), [], len(base._converted)
    for tokens in (1, 64):
        base.converted(workload.batch(tokens), convert)
    assert (len(made), len(base._converted)) == (1, before + 1)
    del workload
    assert len(base._converted) == before


def test_flashinfers_best_pairing_is_found_from_few_trials():
    ups, downs = {"a": 5, "b": 2, "c": 9}, {"x": 4, "y": 7, "z": 1}
    tactics = list(itertools.product((64, 128), ups, downs))
    trials = flashinfer.one_gemm_at_a_time(tactics)
    us = {(height, up, down): ups[up] + downs[down] - height / 100 for height, up, down in trials}
    assert len(trials) == 10
    assert flashinfer.best_pairings(us) == [(128, "b", "z"), (64, "b", "z")]


@pytest.mark.vllm
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_clamped"])
def test_triton_kernels_one_activation_gives_both_of_ours(monkeypatch, activation):
    def experts(out, x, w1, w2, ids, gates, _, *, quant_config, topk, **constants):
        alpha, limit = constants.get("swiglu_alpha", 1.702), constants.get("swiglu_limit", 7)

        def expert(row, e):
            wide = row @ w1[e].float() + quant_config.w1_bias[e]
            gate, up = wide[::2].clamp(max=limit), wide[1::2].clamp(-limit, limit)
            return (
                gate * (alpha * gate).sigmoid() * (up + 1) @ w2[e].float() + quant_config.w2_bias[e]
            )

        return mix(x, ids, gates, expert)

    module = vllm_module(triton_kernels._MODULE)
    stand_ins = {
        "triton_kernel_fused_experts": experts,
        "make_routing_data": lambda ids, gates, count: (ids, gates, None),
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(
            module, name, create_autospec(getattr(module, name), side_effect=function)
        )
    flags = SimpleNamespace(reset_opt_flags_constraints=lambda: None)
    monkeypatch.setattr(triton_kernels, "_bundled", lambda name: flags)
    job = small_job(f"model.activation={activation} model.expert_bias=true")
    batch = job.workload("cpu").batch(9)
    assert batch.error(bind_backend("triton_kernels", job, batch)) < 1e-4


@pytest.mark.vllm
@pytest.mark.parametrize("format", ["fp8_channel", "fp8_tensor"])
def test_cutlass_is_given_each_weight_with_its_scales(monkeypatch, format):
    def experts(*, output, hidden_states, w1, w2, w1_scale, w2_scale, topk_ids, topk_weights, **_):
        def expert(row, e):
            gate, up = (w1[e].float() * w1_scale[e] @ row).chunk(2)
            return w2[e].float() * w2_scale[e] @ (F.silu(gate) * up)

        output.copy_(mix(hidden_states, topk_ids, topk_weights, expert))

    for source, name, function in (
        ("experts.cutlass_moe", "run_cutlass_moe_fp8", experts),
        ("utils", "moe_kernel_quantize_input", lambda x, *_: (x, None)),
        ("moe_permute_unpermute", "MoEPermuteScratch", None),
    ):
        module = vllm_module(f"fused_moe.{source}")
        monkeypatch.setattr(
            module, name, create_autospec(getattr(module, name), side_effect=function)
        )
    job = small_job(f"dtype={format}")
    batch = job.workload("cpu").batch(9)
    assert batch.error(bind_backend("cutlass", job, batch)) < 0.004


@pytest.mark.vllm
@pytest.mark.parametrize(
    "overrides", ["dtype=int8", "dtype=int4", "dtype=mxfp4 model.hidden_size=320"]
)
def test_marlins_own_checks_accept_the_weights(monkeypatch, overrides):
    def repack(b_q_weight, size_k, size_n, num_bits, **_):
        assert b_q_weight.shape[-2:] == (size_k * num_bits // 32, size_n)
        return b_q_weight.reshape(*b_q_weight.shape[:-2], size_k // 16, -1)

    def rows(hidden_states, num_topk, **_):
        return hidden_states.repeat_interleave(num_topk, 0)

    ops, module = marlin._vllm("_custom_ops"), vllm_module("fused_moe.experts.marlin_moe")
    for owner, name, function in (
        (ops, "gptq_marlin_repack", repack),
        (ops, "gptq_marlin_moe_repack", repack),
        (ops, "moe_sum", lambda rows, out: torch.sum(rows, 1, out=out)),
        (module, "_fused_marlin_moe", rows),
        (module, "moe_align_block_size", lambda *_, **__: (None,) * 3),
        (vllm_module("quantization.utils.marlin_utils"), "get_marlin_workspace", None),
    ):
        monkeypatch.setattr(
            owner, name, create_autospec(getattr(owner, name), side_effect=function)
        )
    job = small_job(overrides)
    batch = job.workload("cpu").batch(9)
    assert torch.equal(bind_backend("marlin", job, batch)(0), 2 * batch.calls[0].x)


@pytest.mark.gpu
@pytest.mark.vllm
@pytest.mark.parametrize(
    ("name", "format"),
    [("cutlass", "fp8_channel"), ("humming", "int4"), ("triton_kernels", "mxfp4")],
)
def test_a_back_end_is_right_under_expert_parallelism(name, format):
    job = replace(small_job(f"dtype={format} ep=2"), gpu=Gpu.of(torch.device("cuda")))
    batch = job.workload("cuda").batch(256)
    try:
        run = bind_backend(name, job, batch)
    except NotApplicableError as reason:
        pytest.skip(str(reason))
    assert batch.error(run) < batch.tolerance
