"""A peer that would take the measuring process down does so in a worker instead."""

import os

import pytest
import torch

from tests.tuner.bench import conftest
from tests.tuner.bench.conftest import saved
from tuner import bench
from tuner.bench import runner, warm
from tuner.bench.contenders.base import Contender
from tuner.bench.contenders.ours import MOE
from tuner.bench.grids import cases
from tuner.bench.measures import MEASURES
from tuner.errors import TunerError

CRASHING = Contender(lambda problem: os._exit(3), check=lambda job: None)
SOUND = Contender(MOE.entries, check=lambda job: None)
run_trial = warm._run


def with_test_peers(trial):
    """What a worker runs here."""
    MEASURES["time"].contenders.update(humming=CRASHING, marlin=SOUND)
    if not conftest.ON_GPU:
        conftest.stand_in_for_the_gpu(pytest.MonkeyPatch())
    return run_trial(trial)


def test_a_peer_that_crashes_costs_only_itself(make_job, monkeypatch, tmp_path):
    monkeypatch.setitem(MEASURES["time"].contenders, "humming", CRASHING)
    monkeypatch.setitem(MEASURES["time"].contenders, "marlin", SOUND)
    monkeypatch.setattr(warm, "_run", with_test_peers)
    job, told = make_job("batch_sizes=[3,4]", "bench.peers=[humming,marlin,cutlass]"), []
    trials = list(warm.trials(cases(job)))
    crashes = warm.warm(
        trials, 1, tmp_path / "log", lambda t, row: told.append((t.who, row.failed))
    )
    assert (len(trials), told) == (4, [("marlin", {})] * 2)
    monkeypatch.setattr(runner, "_warm", lambda *_: crashes)
    bench.run(job)
    for row in saved(job).rows:
        assert row.readings.keys() == {"moe", "moe_untuned", "marlin"}
        assert row.failed == {"humming": "in a trial run at T=3: its process died with exit code 3"}


def test_a_peer_that_spoils_the_gpu_while_measuring_is_named(make_job, monkeypatch):
    def fail():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def spoil(problem):
        monkeypatch.setattr(torch.cuda, "synchronize", fail)
        fail()

    monkeypatch.setitem(MEASURES["time"].contenders, "marlin", Contender(spoil))
    with pytest.raises(TunerError, match=r"marlin left the GPU unusable .* out of bench\.peers"):
        bench.run(make_job("batch_sizes=3", "bench.peers=marlin"))
