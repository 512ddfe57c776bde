"""The search, on recorded trials of vLLM's kernel."""

import json
import math
import statistics

import pytest

from tests.tuner.targets.common import RECORDED, TRIALS, make_target, replaying
from tuner.calibrate.server_fit import GUESS, slowdowns
from tuner.errors import TunerError
from tuner.peers.common import ServerTile
from tuner.targets.base import Cell
from tuner.tune.runner import tune

HEADING, *ROWS = TRIALS.read_text().splitlines()[:40]


def explore(target, cell, timer):
    times, chosen = {}, [target.default(cell)]
    while chosen:
        assert not times.keys() & set(chosen)
        times |= {tile: timer(cell, tile) for tile in chosen}
        chosen = target.propose(cell, times)
    return times


def test_sixteen_trials_come_close_to_the_best_recorded(tmp_path):
    ratios = []
    for overrides in RECORDED:
        target = replaying(overrides, "max_trials=16", f"out={tmp_path}")
        tune(target)
        body = json.loads(target.path().read_text())
        for tokens, trials in target.trials.items():
            chosen = ServerTile.from_json(body[str(tokens)])
            ratios.append(trials.us[chosen] / min(trials.us.values()))
    assert len(ratios) == 15
    assert statistics.geometric_mean(ratios) < 1.007
    assert max(ratios) < 1.04


def test_the_search_makes_up_for_a_model_that_was_never_fitted():
    ratios = [r for overrides in RECORDED for r in slowdowns(replaying(overrides), GUESS, 16)]
    assert statistics.geometric_mean(ratios) < 1.007
    assert max(ratios) < 1.04


@pytest.mark.parametrize("trials", [1, 2, 5, 16])
def test_no_more_than_max_trials_are_timed(trials):
    target = replaying(RECORDED[0], f"max_trials={trials}")
    assert len(explore(target, Cell(256), target.recorded())) == trials


def test_failures_cost_one_trial_each_and_the_search_repeats_itself():
    target = make_target("model=glm45 tp=8 hw=a100 target=vllm")
    first, second = (explore(target, Cell(64), lambda *_: math.inf) for _ in range(2))
    assert list(first) == list(second)
    assert len(first) == 16


def test_the_recorded_default_is_vllms_rule():
    for overrides in RECORDED:
        target = replaying(overrides)
        for tokens, trials in target.trials.items():
            assert target.rule(tokens) == trials.default


@pytest.mark.parametrize("server", ["vllm", "sglang"])
@pytest.mark.parametrize("hw", ["h100", "b200", "l40s", "mi300x"])
def test_no_candidate_spans_two_fp8_scales(server, hw):
    target = make_target(f"model=qwen3_235b tp=8 dtype=fp8 hw={hw} target={server}")
    tiles = target.ranked(Cell(512))
    assert len(tiles) > 16
    assert max(tile.block_k for tile in tiles) == target.shape.up_block[1]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join([HEADING, *ROWS]),
        "\n".join([HEADING, "", *ROWS, ",,,"]).replace(",", ";"),
        "\n".join([HEADING, *ROWS]).replace(",", ", "),
        "\n".join([HEADING, *ROWS]).replace(",", ";").replace(".", ","),
        "\n".join([HEADING, *ROWS]).replace("180.5", '"180,5"'),
        "\n".join(["sep=;", HEADING, *ROWS]).replace(",", ";"),
        "\n".join(["Trials, H100", "", HEADING.upper(), *ROWS]).replace("h100", "H100"),
    ],
)
def test_trials_saved_by_a_spreadsheet_are_read(tmp_path, text):
    (path := tmp_path / "trials.csv").write_bytes(text.encode())
    trials = make_target(RECORDED[0], "hw=h100", "target=vllm", f"replay={path}").trials
    assert len(trials[8].us) == len(ROWS)
    assert trials[8].us[trials[8].default] == 180.5


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "lacks these columns"),
        ([HEADING, ROWS[0].replace("180.5", "fast")], "line 2: us='fast'"),
        ([HEADING, ROWS[0].replace(",64,", ",63,")], "line 2: BLOCK_SIZE_N=63"),
        ([HEADING, ROWS[0].replace("180.5", '"1,805"')], "line 2.*decimals or thousands"),
        ([HEADING + ",US", ROWS[0] + ",1"], "column us twice"),
        ([HEADING, ROWS[0], "h100,1"], "line 3: 2 values"),
        ([HEADING, ROWS[0].replace("h100", "a100")], "It holds hw=a100 model=qwen3_235b tp=4"),
    ],
)
def test_broken_trials_are_refused_by_line(tmp_path, lines, message):
    (path := tmp_path / "trials.csv").write_text("\n".join(lines))
    with pytest.raises(TunerError, match=message):
        make_target(RECORDED[0], "hw=h100", "target=vllm", f"replay={path}")


def test_a_batch_size_that_was_not_recorded_is_refused():
    with pytest.raises(TunerError, match=r"no trials at \[7\]"):
        replaying(RECORDED[0], "batch_sizes=[7,8]").cells()
