"""The measures of fine-tuning and post-training, and that their checks can fail."""

from dataclasses import replace

import pytest
import torch

import moe
from tests.tuner.bench.conftest import saved
from tuner import bench
from tuner.bench.contenders import ours
from tuner.bench.grids import cases
from tuner.bench.measures import MEASURES
from tuner.errors import TunerError


def test_the_grid_has_its_own_measures_and_token_counts(make_job):
    job = make_job("bench.grid=finetuning")
    assert job.bench.measures == ["step", "frozen", "lora", "host"]
    assert [(case.name, case.tokens, case.baseline) for case in cases(job)] == [
        ("h2048_i768_bf16", (512, 2048, 4096), None),
        ("h2048_i768_fp8", (4096,), "h2048_i768_bf16"),
        ("h2048_i768_int4", (4096,), "h2048_i768_bf16"),
    ]


@pytest.mark.parametrize("measure", ["step", "host"])
def test_a_new_count_is_new_in_every_timed_call(make_job, monkeypatch, measure):
    counts, fused_experts = [], moe.fused_experts
    monkeypatch.setattr(ours, "_FEWEST_FOR_NEW_COUNTS", 8)
    monkeypatch.setattr(
        moe, "fused_experts", lambda x, *a, **k: counts.append(len(x)) or fused_experts(x, *a, **k)
    )
    peers = "bench.peers=grouped_mm_eager"
    job = make_job("batch_sizes=16", f"bench.measure={measure}", peers, "bench.rounds=3")
    assert "a token count never seen before takes" in bench.run(job)
    (row,) = saved(job, measure).rows
    assert not row.failed and ("grouped_mm_eager" in row.readings) == (measure == "step")
    new = [count for count in counts if count != 16]
    assert len(new) == len(set(new)) >= 3


@pytest.mark.parametrize(
    ("measure", "format"),
    [("frozen", "bf16"), ("frozen", "int8"), ("lora", "bf16"), ("lora", "int8")],
)
def test_a_step_is_checked_timed_and_weighed(make_job, measure, format):
    job = make_job(
        "batch_sizes=16", f"bench.measure={measure}", f"dtype={format}", "bench.peers=[]"
    )
    bench.run(job)
    reading = saved(job, measure).rows[0].readings["moe"]
    assert 0 < reading.error < 0.02 and reading.us > 0 and reading.bytes > 0


def test_pefts_gradients_pass_the_same_check(make_job):
    pytest.importorskip("peft")
    job = make_job("batch_sizes=16", "bench.measure=lora", "bench.lora_rank=3")
    bench.run(job)
    (row,) = saved(job, "lora").rows
    assert row.readings.keys() == {"moe", "peft"}, row


@pytest.mark.parametrize(
    ("measure", "wrong"), [("frozen", 0), ("frozen", 1), ("lora", 0), ("lora", 2), ("lora", 5)]
)
def test_one_wrong_gradient_fails_the_run(make_job, monkeypatch, measure, wrong):
    contender = MEASURES[measure].contenders["moe"]

    def spoil(*gradients):
        return [found * (1.1 if index == wrong else 1) for index, found in enumerate(gradients)]

    def entries(problem):
        (step,) = contender.entries(problem).values()
        return {"": replace(step, restore=spoil)}

    monkeypatch.setitem(MEASURES[measure].contenders, "moe", contender._replace(entries=entries))
    job = make_job("batch_sizes=16", f"bench.measure={measure}", "bench.peers=[]")
    with pytest.raises(TunerError, match="our own kernels failed"):
        bench.run(job)
    assert "relative error" in saved(job, measure).rows[0].failed["moe"]


def test_bits_that_depend_on_the_batch_fail_the_run(make_job, monkeypatch):
    def by_token(x, gate_up, down, ids, weights, *rest, batch_invariant=False, **options):
        parts = zip(x.split(1), ids.split(1), weights.split(1), strict=True)
        out = torch.cat([fused_experts(x, gate_up, down, *routing, *rest) for x, *routing in parts])
        return out * (1 + 2**-7 * (len(x) == changes_at))

    fused_experts, changes_at = moe.fused_experts, 0
    monkeypatch.setattr(moe, "fused_experts", by_token)
    job = make_job("batch_sizes=[2,5]", "bench.measure=invariant")
    assert "batch invariance takes" in bench.run(job)
    changes_at = 5
    with pytest.raises(TunerError, match="failed in 2 of 2 cells"):
        bench.run(job)
    assert "other bits in a batch of 5" in saved(job, "invariant").rows[0].failed["moe_invariant"]
