"""`mode=check`. Without a GPU, the numbers come from the plain path and the times are scripted."""

import multiprocessing
import os
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from moe import reference
from moe.ops import library
from moe.tables.server_names import SGLANG, VLLM
from moe.tiles.gpu import Gpu
from tests.tuner.checkpoints import AWQ, FP8, MXFP4, UNKNOWN, checkpoint, packed_int4
from tests.tuner.cli.conftest import command  # noqa: F401
from tests.tuner.fakes import ScriptedClock
from tuner.check import baselines, numbers, report, runner
from tuner.check.baselines import Baseline, find_baselines
from tuner.check.deployment import plan_deployment
from tuner.check.speed import Speeds, preparing
from tuner.config.compose import compose_job
from tuner.errors import TunerError
from tuner.peers import base

ABSENT = "hw=l40s"  # With this GPU named, nothing runs even on a machine that has another.


def check_job(*words):
    return compose_job(["mode=check", *words])


@pytest.fixture
def gpu_job(tmp_path, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(library, "INTERPRETED", False)  # The plain path is faster.
    source = checkpoint(tmp_path, AWQ, hidden_size=64, moe_intermediate_size=64, num_experts=2)
    job = check_job(source, ABSENT, "batch_sizes=[2,3]", f"out={tmp_path}")
    return replace(job, gpu=Gpu.of(torch.device(device)), device=device)


@pytest.mark.parametrize(
    ("quantization", "words", "expected", "ending"),
    [
        (packed_int4(32), "tp=4", "int4, in groups of 32", "-tp 4 --moe-backend moe"),
        (AWQ, "ep=2", "with zero points", "-tp 2 --enable-expert-parallel --moe-backend moe"),
        (FP8, "tp=2 target=sglang", "blocks of 128 x 128", "--tp-size 2 --moe-runner-backend moe"),
        (packed_int4(128), "tp=4 target=sglang", "in int4", "--tp-size 4 --moe-runner-backend moe"),
        (UNKNOWN, "", "leaves these experts to vLLM: ", "-tp 1"),
        (FP8 | {"weight_block_size": [16, 16]}, "", "fp8 blocks of [16, 16]", "-tp 1"),
        (MXFP4, "tp=16", "cuts the scale groups of 32", "-tp 16"),
        (MXFP4, "", "moe_a8 runs them in mxfp4_a8", "-tp 1 --moe-backend moe"),
        (FP8, "", "moe_fp7 runs them in fp7", "-tp 1 --moe-backend moe"),
        (None, "hw.arch=sm_75", "need sm_80 or later", "-tp 1"),
    ],
)
def test_a_config_alone_gives_the_format_and_the_line(
    command,  # noqa: F811
    tmp_path,
    quantization,
    words,
    expected,
    ending,
):
    status, out, _ = command(f"mode=check {ABSENT} {words}", checkpoint(tmp_path, quantization))
    assert status == 0 and expected in out and "Experts: 8 in 2 layers" in out
    assert out.splitlines()[-1].endswith(f"{tmp_path} {ending}")


def test_the_freed_memory_and_the_table_of_each_back_end(tmp_path):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128}
    source = checkpoint(tmp_path, **sizes, num_experts_per_tok=8, num_hidden_layers=49)
    text = "\n".join(report.describe(plan_deployment(check_job(source, "hw=h200"))))
    # 48 layers of 128 x 3 x 2048 x 768 weights in 2 bytes. Of the quarter, scales take a little.
    assert "54.00 GiB of experts" in text and "frees 13.4" in text
    assert "the shipped E=128,N=768,device_name=NVIDIA_H200,dtype=bf12" in text
    text = "\n".join(report.describe(plan_deployment(check_job(source, ABSENT))))
    assert "the cost model picks. To tune: python -m tuner" in text


@pytest.mark.parametrize(
    ("words", "fields"),
    [("", {"model_type": "ergo"}), ("target=sglang", {"architectures": ["BeamForCausalLM"]})],
)
def test_a_family_with_its_own_code_is_declined(tmp_path, words, fields):
    job = check_job(checkpoint(tmp_path, **fields), ABSENT, *words.split())
    assert plan_deployment(job).declined


def test_sglangs_table_counts_the_shared_expert_that_it_fuses():
    plan = plan_deployment(check_job("model=deepseek_v3", "tp=8", "target=sglang", ABSENT))
    assert "model.num_experts=257 model.top_k=9 dtype=fp8" in " ".join(report.describe(plan))


@pytest.mark.parametrize(("group", "tp", "backends"), [(128, 1, 2), (128, 4, 1), (32, 1, 1)])
def test_fp8_activations_are_offered_only_for_groups_of_128(tmp_path, group, tp, backends):
    job = check_job(checkpoint(tmp_path, AWQ | {"group_size": group}), ABSENT, f"tp={tp}")
    found = plan_deployment(job).backends
    assert len(found) == backends and found["moe"].shape.up_block == (1, min(group, 256 // tp))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_with_no_gpu_named_a_preset_is_checked_as_it_ships(capsys):
    runner.run_check(check_job("model=gpt_oss_120b"), None)
    out = capsys.readouterr().out
    assert "runs them in mxfp4" in out and "from a table on h100" in out and "not checked" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tp=4", "cuts the scale groups of 128.*ep=4"),
        ("tp=16 target=sglang", "SGLang cannot load that"),
        ("tp=2 ep=2", "tp=4 or ep=4"),
        ("dtype=fp8", "experts are in int4"),
        ("target=trt", "vllm or sglang"),
    ],
)
def test_a_deployment_that_cannot_start_is_refused(tmp_path, words, message):
    with pytest.raises(TunerError, match=message):
        plan_deployment(check_job(checkpoint(tmp_path, packed_int4(128)), ABSENT, *words.split()))


def spoilt(batch, index):
    return reference.forward(*batch.calls[index][:3]) * (1.05 if batch.tokens == 3 else 1)


def raising(batch, index):
    raise RuntimeError("CUDA error: misaligned address")


@pytest.mark.parametrize(("run", "fault"), [(spoilt, "at T=3 is 0.05"), (raising, "misaligned")])
def test_a_wrong_number_fails_the_check(gpu_job, monkeypatch, capsys, run, fault):
    monkeypatch.setattr(numbers, "run_ours", run)
    with pytest.raises(TunerError, match=f"moe is WRONG: .*{fault}"):
        runner.run_check(gpu_job, None)
    assert "vllm serve" not in capsys.readouterr().out


def scripted(us, batch):
    """A baseline that takes `us`, where the scripted clock gives ours 100."""
    if us is None:
        os._exit(3)

    def run(index):
        return reference.forward(*batch.calls[index][:3])

    run.lap = lambda: us
    return run


def test_after_a_default_that_crashes_another_kernel_is_timed(gpu_job, monkeypatch, capsys):
    found = [
        Baseline("humming", True, gpu_job, partial(scripted, None)),
        Baseline("triton", False, gpu_job, partial(scripted, 150.0)),
    ]
    monkeypatch.setattr(runner, "find_baselines", lambda *_: (found, None))
    verdict = runner.run_check(gpu_job, None, ScriptedClock)
    assert verdict.startswith("The numbers are right. moe is faster than vLLM's triton: 1.50x")
    assert "default was not timed" in verdict and "exit code 3" in capsys.readouterr().out


def noting(folder, batch):
    (folder / f"compiled-{batch.tokens}").touch()
    time.sleep(60)


def test_the_baseline_compiles_during_the_block_and_stops_with_it(gpu_job, tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.check.speed.worker_count", lambda: 8)
    found, began = [Baseline("humming", True, gpu_job, partial(noting, tmp_path))], time.monotonic()
    with preparing(plan_deployment(gpu_job), found, [2, 3, 4], began + 50):
        workers = multiprocessing.active_children()
        while len(list(tmp_path.glob("compiled-*"))) < 2 and time.monotonic() < began + 40:
            time.sleep(0.05)
    assert sorted(it.name for it in tmp_path.glob("compiled-*")) == ["compiled-2", "compiled-3"]
    assert sum(not it.is_alive() for it in workers) == 2


def test_the_timing_ends_at_the_deadline(gpu_job):
    with preparing(plan_deployment(gpu_job), [], [2], time.monotonic()) as measure_speeds:
        speeds = measure_speeds(ScriptedClock)
    assert not speeds.us and "no answer" in speeds.failures[0]


@pytest.mark.parametrize(
    ("ours", "words", "backend"),
    [
        ((80, 90), "faster than vLLM's default, humming: 1.18x", "moe"),
        ((50, 110), "It is slower at T=64 (0.91x)", "moe"),
        ((101, 100), "level with", None),
        ((125, 125), "SLOWER than vLLM's default, humming: 0.80x", None),
    ],
)
def test_the_verdict_follows_the_times(gpu_job, ours, words, backend):
    times = ({"humming": 100, "moe": own, "moe_a8": 50} for own in ours)
    us = dict(zip((8, 64), times, strict=True))
    speeds = Speeds(Baseline("humming", True, gpu_job, None), us)
    verdict = report.verdict_on_gpu(plan_deployment(gpu_job), speeds, None)
    assert words in verdict.text and verdict.backend == backend
    assert "moe_a8, which rounds more, gives 2.00x" in verdict.text


@pytest.mark.parametrize(
    ("server", "words", "names", "size", "missing"),
    [
        (VLLM, "model=qwen3_30b hw=h100", ["flashinfer_cutedsl", "triton"], 768, ""),
        (VLLM, "model=gpt_oss_20b tp=4 hw=h100", ["triton_kernels", "humming"], 768, ""),
        (VLLM, "model=deepseek_v4_flash tp=4 hw=h100", ["humming", "marlin"], 512, ""),
        (VLLM, "model=deepseek_v3 tp=8 hw=b200", ["triton"], 256, "cannot call"),
        (SGLANG, "model=qwen3_30b hw=h100", ["triton"], 768, ""),
        (SGLANG, "model=qwen3_30b dtype=int4 hw=h100", ["triton"], 768, "marlin"),
    ],
)
def test_the_default_comes_first_in_the_form_that_it_takes(
    monkeypatch, server, words, names, size, missing
):
    monkeypatch.setattr(baselines, "is_installed", lambda _: True)
    monkeypatch.setattr(base, "find_spec", lambda _: True)
    found, why = find_baselines(server, check_job(*words.split()))
    assert [baseline.name for baseline in found] == names
    assert (found[0].job.shape.intermediate_size, found[0].is_default) == (size, not missing)
    assert missing in why if missing else why is None
