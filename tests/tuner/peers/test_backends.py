"""vLLM's other back ends. Without a GPU, their kernels are stand-ins with the same signatures."""

import itertools
import json
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch
import torch.nn.functional as F

from moe.tiles.gpu import Gpu
from tests.support.processes import run_python
from tuner.config.bench import PEER_NAMES
from tuner.config.compose import compose_job
from tuner.peers import base
from tuner.peers.backends import flashinfer, marlin, triton_kernels
from tuner.peers.backends.common import vllm_module
from tuner.peers.base import NotApplicableError
from tuner.peers.registry import PEERS, bind_backend, default_backend

SMALL = [
    *("model.hidden_size=256", "model.intermediate_size=128", "model.num_experts=4"),
    *("model.top_k=2", "hw=h100"),
]
E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def small_job(overrides=""):
    return compose_job([*SMALL, *overrides.split()])


def mix(x, ids, topk_weights, expert):
    """`expert(row, id)` summed by weight."""
    picks = zip(x.float(), ids.tolist(), topk_weights, strict=True)
    return torch.stack(
        [sum(w * expert(row, e) for e, w in zip(*pick, strict=True)) for row, *pick in picks]
    )


@pytest.mark.vllm
def test_vllms_own_choice():
    """The tuner's advice rests on its table of defaults, which vLLM's own oracles must confirm."""
    output = run_python("-m", "tests.tuner.peers.oracles", CUDA_VISIBLE_DEVICES="")
    picks = json.loads(output.splitlines()[-1])
    assert len(picks) > 30
    assert not {job: pair for job, pair in picks.items() if pair[0] != pair[1]}


def test_where_vllms_choice_is_not_known_none_is_claimed():
    assert default_backend(compose_job(["model=qwen3_30b", "hw=mi300x"])) is None


def test_the_benchmarks_offer_every_peer():
    assert set(PEERS) <= set(PEER_NAMES)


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
def test_marlin_is_given_our_weights_in_its_own_layout(monkeypatch, overrides):
    """Its GEMM is replaced by one that undoes vLLM's permutations, and the rest is vLLM's code."""
    utils = vllm_module("quantization.utils.marlin_utils")
    module = vllm_module("fused_moe.experts.marlin_moe")
    ops, fp4 = marlin._vllm("_custom_ops"), "mxfp4" in overrides

    def repack(b_q_weight, size_k, size_n, num_bits, **_):
        assert b_q_weight.shape[-2:] == (size_k * num_bits // 32, size_n)
        return b_q_weight.reshape(*b_q_weight.shape[:-2], size_k // 16, -1)

    def dequantized(words, permuted, kind, n, k):
        shifts = torch.arange(0, 32, kind.size_bits)[:, None]
        codes = (words.view(-1, 1, n) >> shifts & 2**kind.size_bits - 1).view(k, n)
        places = torch.arange(permuted.numel()).view(permuted.shape)
        group = k // len(permuted)
        places = utils.marlin_permute_scales(places, k, n, group)
        if fp4:
            places = places.view(-1, 4)[:, [0, 2, 1, 3]]
        scales = torch.empty(permuted.numel())
        scales[places.flatten()] = permuted.float().flatten()
        values = E2M1[codes] if fp4 else codes - kind.bias
        return values * scales.view(-1, n).repeat_interleave(group, 0)

    def gemm(*args, top_k, mul_topk_weights, b_q_type, size_n, size_k, **_):
        rows, out, words, _, scales, *_, ids, _, _, topk_weights = args
        for slot, expert in enumerate(ids.flatten().tolist()):
            weight = dequantized(words[expert], scales[expert], b_q_type, size_n, size_k)
            factor = topk_weights.flatten()[slot] if mul_topk_weights else 1
            out[slot] = rows[slot // top_k].float() @ weight * factor
        return out

    def activate(activation, out, rows, **_):
        gate, up = rows.chunk(2, -1)
        out.copy_(F.silu(gate) * up)

    for owner, name, function in (
        (ops, "gptq_marlin_repack", repack),
        (ops, "gptq_marlin_moe_repack", repack),
        (ops, "moe_wna16_marlin_gemm", gemm),
        (ops, "moe_sum", lambda rows, out: torch.sum(rows, 1, out=out)),
        (module, "apply_moe_activation", activate),
        (module, "moe_align_block_size", lambda ids, *_, **__: (ids, None, None)),
        (utils, "get_marlin_workspace", None),
    ):
        monkeypatch.setattr(
            owner, name, create_autospec(getattr(owner, name), side_effect=function)
        )
    job = small_job(overrides)
    batch = job.workload("cpu").batch(3)
    assert batch.error(bind_backend("marlin", job, batch)) < 0.008


@pytest.mark.gpu
@pytest.mark.vllm
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("cutlass", "fp8_channel"),
        *[("humming", format) for format in ("int4", "nvfp4", "int4_a8", "mxfp4_a8")],
        ("triton_kernels", "mxfp4"),
    ],
)
def test_a_back_end_is_right_under_expert_parallelism(name, format):
    job = replace(small_job(f"dtype={format} ep=2"), gpu=Gpu.of(torch.device("cuda")))
    batch = job.workload("cuda").batch(256)
    try:
        run = bind_backend(name, job, batch)
    except NotApplicableError as reason:
        pytest.skip(str(reason))
    assert batch.error(run) < batch.tolerance
