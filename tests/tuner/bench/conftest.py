"""The benchmarks on the CPU: real contenders and checks, with stand-ins for the GPU's meters."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from moe.ops import library
from moe.tiles.gpu import Gpu
from tuner import timing
from tuner.bench import meters
from tuner.bench.results import Results
from tuner.config.compose import compose_job

ON_GPU = torch.cuda.is_available()
TINY = [
    "model.hidden_size=16",
    "model.intermediate_size=8",
    "model.num_experts=4",
    "model.top_k=2",
]


def saved(job, measure="time"):
    (path,) = (job.out / "bench").glob(f"*_{measure}_*.json")
    return Results.read(path)


@pytest.fixture
def make_job(tmp_path, device, monkeypatch):
    if not ON_GPU:
        stand_in_for_the_gpu(monkeypatch)

    def make(*overrides):
        job = compose_job(
            [*TINY, "mode=bench", "hw=h100", "bench.rounds=1", "bench.warm=false", *overrides]
        )
        return replace(job, gpu=Gpu.of(torch.device(device)), device=device, out=tmp_path)

    return make


def stand_in_for_the_gpu(monkeypatch):
    def nothing(*args, **options):
        return None

    def event(**options):
        return SimpleNamespace(record=nothing, synchronize=nothing, elapsed_time=lambda end: 1.0)

    def memory_stats():
        return dict.fromkeys(
            ["requested_bytes.all.current", "requested_bytes.all.peak"], next(used)
        )

    used = itertools.count(step=2**20)
    clock = SimpleNamespace(record=lambda run, calls: lambda: 10.0)
    for name in ("synchronize", "_sleep", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, nothing)
    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "memory_stats", memory_stats)
    monkeypatch.setattr(library, "INTERPRETED", False)  # The plain path is faster.
    monkeypatch.setattr(meters, "_clock", lambda: clock)
    monkeypatch.setattr(meters, "HOST_CALLS", 1)
    monkeypatch.setattr(meters, "STEPS_IN_A_RUN", 2)
    monkeypatch.setattr(timing, "ceilings", lambda: timing.Ceilings(0.01, 1.0, 2.0))
