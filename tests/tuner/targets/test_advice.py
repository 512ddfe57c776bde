"""The `vllm serve` line that a job ends with."""

import re
import shlex

import pytest

from moe.integrations.serving import BF12
from tests.tuner.targets.common import make_target
from tuner.peers.registry import default_backend
from tuner.targets.base import LAYER, Cell, UnavailableError
from tuner.targets.moe import resolve
from tuner.targets.server.advice import DEFAULT, Comparison
from tuner.tune import report
from tuner.tune.runner import tune
from tuner.workers.compile_pool import Built

JOB = "model=glm45 tp=8 hw=h100 target=vllm"


def advice(ratios, untimed=()):
    """The last line, and the notes, given each rival's time over the tuned Triton kernel's."""
    target = make_target(JOB)
    by_size = {name: {8: ratio, 64: ratio} for name, ratio in ratios.items()}
    target.comparison = Comparison({8: 50.0, 64: 200.0}, by_size, 0.005, dict(untimed))
    return target.closing_lines()[-1], " ".join(target.notes())


@pytest.mark.parametrize(
    ("ratios", "flag"),
    [
        ({DEFAULT: 0.8, LAYER: 0.9, BF12: 0.85}, ""),
        ({DEFAULT: 1.005, LAYER: 1.0}, ""),  # Within the noise, nothing is worth changing.
        ({DEFAULT: 1.1, LAYER: 1.05}, " --moe-backend triton"),
        ({DEFAULT: 0.95, LAYER: 0.9}, " --moe-backend moe"),
        ({DEFAULT: 0.95, LAYER: 0.9, BF12: 0.7}, " --moe-backend moe_bf12"),
    ],
)
def test_the_last_line_serves_with_the_fastest(ratios, flag):
    line, notes = advice(ratios)
    assert line == f"vllm serve MODEL -tp 8{flag}" and "may be slower" not in notes
    assert ("every bit, the fastest is moe." in notes) == ("bf12" in flag)


def test_a_default_that_was_not_timed_gets_a_caution_and_its_reason():
    line, notes = advice({DEFAULT: 0.1, LAYER: 0.9}, {DEFAULT: "FlashInfer is not installed"})
    assert line.endswith("--moe-backend moe")
    assert "forcing Triton may be slower" in notes and "FlashInfer is not installed" in notes


@pytest.mark.parametrize(
    ("overrides", "rivals"),
    [
        ("", [LAYER, BF12, DEFAULT]),
        ("dtype=fp8_channel", [LAYER, DEFAULT]),
        ("dtype=int8", [LAYER, DEFAULT]),
        ("server.compare=false", []),
    ],
)
def test_the_rivals_are_those_that_could_serve_the_format(overrides, rivals):
    assert list(make_target(f"{JOB} {overrides}").rivals()) == rivals


def test_ours_is_timed_and_tuned_on_the_blocks_that_vllm_gives_it():
    job = "model=qwen3_235b tp=8 dtype=fp8 hw=h100"
    shape = resolve(make_target(job, "target=vllm"), Cell(8), LAYER)[0].job.shape
    assert shape.up_block == shape.down_block == (64, 64)
    (note,) = make_target(job).notes()
    words = shlex.split(note.partition("python -m tuner")[2])
    assert make_target("hw=h100", *words).job.shape == shape


def test_a_back_end_that_cannot_be_called_gives_its_reason():
    target = make_target(JOB, "hw=b200")
    with pytest.raises(UnavailableError, match=default_backend(target.job)):
        target.bind(target.job.workload("meta").batch(8), Cell(8), DEFAULT)


def test_a_prediction_claims_no_speed_up(tmp_path, monkeypatch, capsys):
    async def builds(pool, target, cell, choices, priority):
        return dict.fromkeys(choices, Built())

    monkeypatch.setattr("tuner.tune.runner.build", builds)
    target = make_target(JOB, "hw=h20_3e", "batch_sizes=1,4096", f"out={tmp_path}")
    assert tune(target).speed_up is None
    for text in (
        capsys.readouterr().out,
        report.artifact(target.job, "reports", ".md").read_text(),
    ):
        assert "Speed-up" not in text and not re.search(r"\d\.\d+x\b", text)
        assert "forcing Triton may be slower" in text and "Next, measure" in text
