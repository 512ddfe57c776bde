"""The fit of the cost model's constants."""

import json
import sys
from dataclasses import asdict

import pytest

from moe.tiles import cost
from moe.tiles.cost import Constants, time_us
from moe.tiles.work import count_work
from tests.support.tiles import GPUS
from tests.tuner.targets.common import TRIALS
from tuner.calibrate import __main__ as command
from tuner.calibrate.fit import fit, read_samples, regret
from tuner.calibrate.sweep import plausible, shape_of

H100 = GPUS["sm_90"]
SIZES = 3072, 1024, 64, 4


@pytest.fixture
def trials(tmp_path):
    """A sweep of a GPU that obeys the model, with other constants than a fit starts from."""
    shape, truth, lines = shape_of(SIZES), Constants(read=1.4, matrix=2.0, latency=1.1), []
    for name in ("up", "down"):
        for tokens in (32, 512, 8192):
            tiles = [
                t
                for t in plausible(name, shape, tokens, H100)
                if t.kind.cost_class(t, shape) == "swapped"
            ]
            times = [time_us(count_work(name, t, shape, tokens, H100), truth) for t in tiles]
            cell = {"gpu": asdict(H100), "shape": asdict(shape), "tokens": tokens, "gemm": name}
            lines.append(
                cell | {"trials": [[t.to_json(), us] for t, us in zip(tiles, times, strict=True)]}
            )
    (path := tmp_path / "trials.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


def test_a_fit_recovers_the_times(trials):
    groups = read_samples([trials])
    constants = fit(groups)
    for sample in (sample for group in groups for sample in group):
        assert time_us(sample.work, constants["swapped"]) == pytest.approx(sample.us, rel=0.05)
    assert regret(groups, constants) < 1.01


def test_the_command_refits_only_the_kinds_that_were_timed(trials, monkeypatch):
    out = trials.with_name("calibration.json")
    monkeypatch.setattr(sys, "argv", ["calibrate", "fit", str(trials), "--out", str(out)])
    command.main()
    old, new = (json.loads(path.read_text())["kinds"] for path in (cost.CALIBRATION, out))
    assert [kind for kind in old if old[kind] != new[kind]] == ["swapped"]
    assert new["swapped"]["read"] == pytest.approx(1.4, rel=0.05)


def test_the_servers_model_is_fitted_to_any_file_of_trials(tmp_path, capsys):
    heading, *rows = TRIALS.read_text().splitlines()[:40]
    (path := tmp_path / "trials.csv").write_text("\n".join([heading, *rows]))
    command.main(["servers", str(path)])
    shown = capsys.readouterr().out
    assert "memory_share" in shown and "shipped, 16 trials" in shown and "left out" not in shown
    path.write_text(heading)
    with pytest.raises(SystemExit):
        command.main(["servers", str(path)])
    assert "lacks times" in capsys.readouterr().err
