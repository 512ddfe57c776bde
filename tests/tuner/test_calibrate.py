"""The cost model's choices, and the fit of its constants."""

import json
import sys
from dataclasses import asdict

import pytest
import torch

from moe.formats.registry import FORMATS
from moe.tiles import cost
from moe.tiles.cost import Constants, floor_us, predict_us, time_us
from moe.tiles.counts import expected_blocks
from moe.tiles.limits import pass_refusal
from moe.tiles.ranking import default_tiles
from moe.tiles.work import count_work
from tests.support.tiles import GPUS
from tuner.calibrate import __main__ as command
from tuner.calibrate.fit import fit, read_races, regret
from tuner.calibrate.sweep import plausible, shape_of

H100 = GPUS["sm_90"]
SIZES = 3072, 1024, 64, 4


@pytest.mark.parametrize(("tokens", "height"), [(1, 16), (20, 16), (250, 16), (4096, 128)])
def test_the_expected_row_blocks_match_drawn_routings(tokens, height):
    draws = (torch.rand(tokens, 64).topk(4).indices.flatten().bincount() for _ in range(50))
    drawn = sum(float((counts / height).ceil().sum()) for counts in draws) / 50
    assert expected_blocks(shape_of(SIZES), tokens, height) == pytest.approx(drawn, rel=0.03)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("arch", GPUS)
def test_every_default_can_run_and_is_predicted_above_the_floor(arch, format):
    shape, gpu = shape_of(SIZES, format), GPUS[arch]
    for tokens in (1, 100, 5000):
        tiles = default_tiles(shape, tokens, gpu)
        assert pass_refusal(tiles, shape, tokens, gpu) is None
        work = expected_blocks(shape, tokens, tokens), shape.local_rows(tokens)
        floor = floor_us(shape, tokens, *work, gpu.tb_per_s, 2 * gpu.tflops)
        assert predict_us(tiles, shape, tokens, gpu) > floor


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_one_token_is_not_sorted_and_a_long_prompt_takes_the_hopper_kernels(format):
    one, many = (default_tiles(shape_of(SIZES, format), n, H100) for n in (1, 16384))
    assert not one["up"].sorts
    assert many["up"].kernel == "hopper"


@pytest.fixture
def trials(tmp_path):
    """A sweep of a GPU that obeys the model, with other constants than a fit starts from."""
    shape, truth, lines = shape_of(SIZES), Constants(read=1.4, matrix=2.0, latency=1.1), []
    for name in ("up", "down"):
        for tokens in (32, 512, 8192):
            tiles = [t for t in plausible(name, shape, tokens, H100) if t.cost_class == "swapped"]
            times = [time_us(count_work(name, t, shape, tokens, H100), truth) for t in tiles]
            cell = {"gpu": asdict(H100), "shape": asdict(shape), "tokens": tokens, "gemm": name}
            lines.append(
                cell | {"trials": [[t.to_json(), us] for t, us in zip(tiles, times, strict=True)]}
            )
    (path := tmp_path / "trials.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


def test_a_fit_recovers_the_times(trials):
    races = read_races([trials])
    constants = fit(races)
    for trial in (trial for race in races for trial in race):
        assert time_us(trial.work, constants["swapped"]) == pytest.approx(trial.us, rel=0.05)
    assert regret(races, constants) < 1.01


def test_the_command_refits_only_the_kinds_that_were_timed(trials, monkeypatch):
    out = trials.with_name("calibration.json")
    monkeypatch.setattr(sys, "argv", ["calibrate", "fit", str(trials), "--out", str(out)])
    command.main()
    old, new = (json.loads(path.read_text())["kinds"] for path in (cost.CALIBRATION, out))
    assert [kind for kind in old if old[kind] != new[kind]] == ["swapped"]
    assert new["swapped"]["read"] == pytest.approx(1.4, rel=0.05)
