"""The search, on scripted times."""

import asyncio
import math
from collections import Counter
from dataclasses import replace

import pytest

from moe.tables import lookup
from moe.tables.table import Entry, Provenance, merge_table, table_name
from moe.tiles.candidates import candidates
from moe.tiles.ranking import families, is_proven
from moe.tiles.tile import Tile
from tests.tuner.fakes import Scripted, make_job
from tuner.config.compose import compose_job
from tuner.targets.base import LAYER, Cell, Variant
from tuner.targets.moe import MoeTarget
from tuner.tune.search import Trial, search


def run_search(target, us, cell=Cell(9), noise=0.005, extras=()):  # noqa: B008
    """`us(choice, stage)` gives the times. Returns the result and the requests."""
    requests = []

    async def timer(request):
        requests.append(request)
        anchor = None if request.anchor is None else us(request.anchor, request.stage)
        return {
            choice: Trial(time, noise, anchor, noise) if time < math.inf else Trial(error="failed")
            for choice in request.choices
            for time in [us(choice, request.stage)]
        }

    return asyncio.run(search(target, cell, timer, extras)), requests


def test_a_lucky_reading_does_not_displace_the_default(tmp_path):
    def us(choice, stage):
        return 100.0 if choice == "default" else 95.0 if stage == "trial" else 104.0

    result, requests = run_search(Scripted(make_job(tmp_path), ("default", "lucky")), us)
    assert requests[-1].stage == "final" and set(requests[-1].choices) == {"default", "lucky"}
    assert (result.choice, result.us, result.default_us) == ("default", 100.0, 100.0)


@pytest.mark.parametrize(("rival", "winner"), [("995", "1000"), ("1000", "1000"), ("980", "980")])
def test_the_default_wins_within_the_noise(tmp_path, rival, winner):
    target = Scripted(make_job(tmp_path), ("1000", rival))
    assert run_search(target, lambda choice, _: float(choice))[0].choice == winner


def test_drift_between_requests_is_cancelled(tmp_path):
    target = Scripted(make_job(tmp_path), ("100", "90"))
    heat = iter([1.0, *[1.3] * 10])
    assert run_search(target, lambda choice, _: float(choice) * next(heat))[0].choice == "90"


def test_a_failing_default_leaves_the_best_that_works(tmp_path):
    target = Scripted(make_job(tmp_path), ("inf", "90", "80"))
    result, _ = run_search(target, lambda choice, _: float(choice))
    assert (result.choice, result.default_us) == ("80", None)


def test_the_layer_joins_the_final_and_cannot_win(tmp_path):
    def us(choice, _):
        return 10.0 if choice == LAYER else float(choice)

    result, _ = run_search(Scripted(make_job(tmp_path)), us, extras=[LAYER])
    assert result.choice == "80" and result.layer_us == pytest.approx(10.0)


@pytest.mark.parametrize(("hinted", "winner"), [("799", "800"), ("700", "700")])
def test_a_hint_must_beat_its_original_beyond_the_noise(tmp_path, hinted, winner):
    target = Scripted(make_job(tmp_path), ("1000", "800"))
    target.variants = lambda cell, choice: [Variant(hinted, "hint")]
    assert run_search(target, lambda choice, _: float(choice))[0].choice == winner


@pytest.mark.parametrize(("checks", "winner"), [(True, "90"), (False, "80")])
def test_a_winner_must_not_fall_far_behind_under_skew(tmp_path, checks, winner):
    def us(choice, stage):
        return {"80": 110.0, "90": 103.0}.get(choice, 100.0) if stage == "skewed" else float(choice)

    target = Scripted(make_job(tmp_path))
    target.checks_skew = lambda cell: checks
    assert run_search(target, us)[0].choice == winner


@pytest.fixture(scope="module")
def qwen():
    return MoeTarget(compose_job(["model=qwen3_235b", "hw=h100", "tp=4", "max_trials=4"]))


@pytest.mark.parametrize("cell", [Cell(1), Cell(64), Cell(4096), Cell(4096, "backward")], ids=str)
def test_gemms_are_tuned_apart_and_their_winners_combined(qwen, cell):
    default = qwen.default(cell)

    def us(choice, _):
        changed = sum(tile.compiled != default[name].compiled for name, tile in choice.items())
        changed += sum(tile != default[name] for name, tile in choice.items())
        return 100.0 - 5 * changed if choice.sorts == default.sorts else 200.0

    result, requests = run_search(qwen, us, cell)
    tried = [
        choice for request in requests if request.stage == "trial" for choice in request.choices
    ]
    assert max(Counter(tried).values()) == 1
    assert all(len({choice[name] for choice in tried}) <= 4 for name in default)
    varied = {n for c in tried for n in c if c.sorts == default.sorts and c[n] != default[n]}
    assert varied and all(result.choice[name] != default[name] for name in varied)


def test_one_broken_tile_of_the_default_does_not_sink_the_search(qwen):
    cell = Cell(4096)
    broken = qwen.default(cell)["down"]
    result, _ = run_search(qwen, lambda c, _: math.inf if c["down"] == broken else 100.0, cell)
    assert result.us == 100.0 and result.choice["down"] != broken


def tried(target, cell):
    requests = run_search(target, lambda choice, _: 100.0, cell)[1]
    return [
        choice for request in requests if request.stage == "trial" for choice in request.choices
    ]


def on_its_gpu(overrides):
    return MoeTarget(replace(compose_job(overrides.split()), device="cuda:0"))


@pytest.mark.parametrize("hw", ["h100", "b200"])
@pytest.mark.parametrize("format", ["bf16", "fp8", "int4"])
def test_every_kernel_kind_that_sorts_is_tried_whatever_is_predicted(hw, format):
    target = on_its_gpu(f"model=qwen3_30b hw={hw} dtype={format} max_trials=6")
    for cell in (Cell(256), Cell(4096)):
        found = families(target.job.shape, cell.tokens, target.job.gpu, unproven=True)
        (family,) = (family for family in found if family["up"][0].sorts)
        for name, tiles in family.items():
            assert {t.kernel for t in tiles} <= {c[name].kernel for c in tried(target, cell)}


@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
def test_tiles_that_never_ran_are_all_tried_on_the_device_and_never_predicted(format):
    overrides, cell = f"model=qwen3_235b hw=b200 dtype={format}", Cell(4096)
    job = compose_job(overrides.split())
    new = {tile for tile in candidates("up", job.shape, job.gpu) if not is_proven(tile, job.gpu)}
    assert new and new <= {choice["up"] for choice in tried(on_its_gpu(overrides), cell)}
    predicted = MoeTarget(job).ranked(cell)
    assert all(is_proven(tile, job.gpu) for choice in predicted for tile in choice.values())


def test_the_search_starts_from_what_won_on_another_gpu(tmp_path, monkeypatch):
    target, cell = on_its_gpu("model=qwen3_30b hw=h20 max_trials=3"), Cell(512)
    tile, other = Tile(32, 32, 32, group_m=7), replace(target.job.gpu, name="Another GPU")
    table = {cell: Entry({"up": tile, "down": tile}, Provenance("measured"))}
    merge_table(tmp_path / table_name(target.job.shape, other), table, Provenance("measured"))
    monkeypatch.setattr(lookup, "SHIPPED", tmp_path)
    assert tile in {choice["down"] for choice in tried(target, cell)}
    assert set(target.likely(cell)) < set(tried(target, cell))


def test_hints_can_be_left_out(tmp_path):
    target = Scripted(make_job(tmp_path, hints=False), ("1000", "800"))
    target.variants = lambda cell, choice: [Variant("700", "hint")]
    assert run_search(target, lambda choice, _: float(choice))[0].choice == "800"
