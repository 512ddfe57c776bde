"""Whole jobs, through real worker processes. Only the clock is scripted."""

import asyncio
import json
import multiprocessing
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import moe
from moe import reference
from moe.tables import lookup
from moe.tables.files import LockedError, locked
from moe.tables.table import read_table
from tests.tuner.fakes import (
    LAYER,
    Interpreted,
    Scripted,
    ScriptedClock,
    Suspicious,
    WithRivals,
    make_job,
    runs,
)
from tuner.config.compose import compose_job
from tuner.errors import TunerError
from tuner.targets.base import Cell
from tuner.targets.moe import MoeTarget
from tuner.tune import session
from tuner.tune.journal import Journal, conditions, read_journal
from tuner.tune.report import artifact
from tuner.tune.rig import Turns
from tuner.tune.runner import tune, tune_together

SAMPLES = Path(__file__).parents[1] / "samples"
FAULTS = {
    "raises": "illegal memory access",
    "hangs": "no answer",
    "dies": "exit code 7",
    "dies late": "exit code 8",
    "wrong": "wrong output",
    "kills the compiler": "died",
    "does not compile": "PassManager",
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Jobs with one root share their workers."""
    return tmp_path_factory.mktemp("out")


@pytest.fixture
def job(out, request):
    (out / "runs").unlink(missing_ok=True)
    return make_job(out, model=request.node.name, budget_s=None)


def run(job, choices=("100", "90", "80")):
    return tune(Scripted(job, choices), clock=ScriptedClock)


def test_a_locked_folder_is_named_and_the_budget_ends_the_wait(job, caplog):
    target = Scripted(job)
    run(job)  # The journal now has every trial.
    with locked(artifact(job, "journals", ".jsonl")), pytest.raises(LockedError, match="fuser"):
        tune(Scripted(replace(job, budget_s=2.0)), clock=ScriptedClock)
    assert f"Waiting for another process to release {job.out / 'journals'}" in caplog.text
    assert target.path().read_text() == "{9: '80'}"


def test_a_faulty_candidate_costs_only_itself(job, capsys):
    run(replace(job, seed=1))  # The workers' start is not the candidates' to wait for.
    outcome = run(replace(job, timeout_s=3.0), ("100", "90", *FAULTS, "80"))
    assert outcome.results[0].choice == "80"
    errors = {line["tiles"]: line.get("error") for line in read_journal(outcome.journal.path)}
    shown = capsys.readouterr().out
    for choice, reason in FAULTS.items():
        assert reason in errors[choice] and f"skipped at T=9: {choice}:" in shown


def test_a_suspect_that_crashes_is_run_only_once(job):
    target = Suspicious(replace(job, batch_sizes=(1, 2, 3)), ("100", "dies", "80"))
    assert {result.choice for result in tune(target, clock=ScriptedClock).results} == {"80"}
    assert [choice for _, choice, *_ in runs(job.out)].count("dies") == 1


def test_weights_are_allocated_once_though_a_candidate_runs_out_of_memory(job):
    choices = ("300", "out of memory", *map(str, range(100, 298)))
    assert run(job, choices).results[0].choice == "100"
    ran = runs(job.out)
    assert len({choice for _, choice, *_ in ran}) == 200
    assert len({tuple(place) for _, _, *place in ran}) == 1


def test_a_machine_on_which_everything_crashes_gets_one_error(job):
    with pytest.raises(TunerError, match="every candidate fails"):
        run(replace(job, batch_sizes=tuple(range(1, 30))), ("dies",))


def test_a_rerun_repeats_no_trial(job):
    first = run(job, ("100", "wrong", "80"))
    (job.out / "runs").unlink()
    with first.journal.path.open("a") as journal:
        journal.write('{"tokens": 9, "pa')  # as a kill leaves it
    second = run(replace(job, batch_sizes=(9, 10)), ("100", "wrong", "80"))
    assert {tokens for tokens, *_ in runs(job.out)} == {"10"}
    assert second.results[0] == first.results[0]
    assert len(read_journal(first.journal.path)) == 2 * len(first.journal.trials)


@pytest.mark.parametrize("change", ["triton", "routing", "resume"])
def test_times_under_other_conditions_are_not_resumed(job, monkeypatch, change):
    run(job)
    if change == "triton":
        monkeypatch.setattr("triton.__version__", "3.1.0")
    changes = {"routing": {"routing": "skewed"}, "resume": {"resume": False}}.get(change, {})
    assert run(replace(job, **changes)).journal.resumed == 0


def test_a_journal_of_version_1_is_resumed(job, monkeypatch):
    lines = read_journal(SAMPLES / "journal_v1.jsonl")
    monkeypatch.setattr("triton.__version__", lines[0]["versions"]["triton"])
    monkeypatch.setattr("torch.__version__", lines[0]["versions"]["torch"])
    target = Scripted(job, ("100", "90", "wrong"))
    assert conditions(target).items() <= lines[0].items()
    path = artifact(job, "journals", ".jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((SAMPLES / "journal_v1.jsonl").read_bytes())
    outcome = tune(target, clock=ScriptedClock)
    assert isinstance(outcome.journal, Journal) and outcome.journal.resumed == len(lines)
    assert outcome.results[0].choice == "90" and not (job.out / "runs").exists()


def test_a_budget_ends_the_job_with_a_complete_file(job, capsys):
    run(replace(job, batch_sizes=(1,)), ("100", "80", "compiles for ever"))
    job = replace(job, batch_sizes=(1, 2), budget_s=3.0, timeout_s=600.0)
    outcome = run(job, ("100", "80", "compiles for ever"))
    assert outcome.ended == "out of budget"
    assert outcome.target.path().read_text() == "{1: 'compiles for ever', 2: '100'}"
    shown = capsys.readouterr().out
    assert "1 of 2 batch sizes were finished" in shown and "trials ran" in shown


def _tune_until_signalled(job):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts ignoring it.
    run(job, ("100", "80", "compiles for ever"))


@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_run_that_is_ended_after_the_first_batch_size_loses_nothing(tmp_path, sign):
    job = make_job(tmp_path, batch_sizes=(1, 2), workers=2, timeout_s=600.0)
    process = multiprocessing.get_context("forkserver").Process(
        target=_tune_until_signalled, args=(job,)
    )
    process.start()
    path = Scripted(job).path()
    while not path.exists() and process.is_alive():
        time.sleep(0.05)
    os.killpg(process.pid, sign)
    process.join()
    filled = ", 2: '100'" * (sign == signal.SIGINT)
    assert path.read_text() == "{1: 'compiles for ever'" + filled + "}"
    (tmp_path / "runs").unlink()
    outcome = run(replace(job, batch_sizes=(1,)), ("100", "80", "compiles for ever"))
    assert outcome.journal.resumed and not (tmp_path / "runs").exists()


def test_the_report_says_when_tuning_gained_nothing(job):
    run(replace(job, command="python -m tuner model=tiny"), ("100", "110"))
    report = artifact(job, "reports", ".md").read_text()
    for wanted in ("gained nothing", "python -m tuner model=tiny", "triton", "Noise", "xychart"):
        assert wanted in report


def test_two_models_in_one_file_get_a_warning(job, capsys):
    run(job)
    assert "Warning" not in capsys.readouterr().out
    run(make_job(job.out, layer=LAYER | {"hidden_size": 128}, model="wider"))
    assert f"Warning: {job.model} (H=64" in capsys.readouterr().out
    (job.out / "journals" / "moe" / "tables.json").unlink()


@pytest.mark.parametrize(
    "text", ["[]", "[" * 100_000, '{"tuned/moe/E=4,scripted.json": 3}'], ids=len
)
def test_a_broken_register_costs_no_result(job, capsys, text):
    (register := job.out / "journals" / "moe" / "tables.json").parent.mkdir(
        parents=True, exist_ok=True
    )
    register.write_text(text)
    assert run(job).results[0].choice == "80"
    assert ("tables.json" in capsys.readouterr().out) == text.startswith("[")
    assert job.model in json.loads(register.read_text())["tuned/moe/E=4,scripted.json"].values()


def test_a_users_text_stays_text(job, capsys):
    name = "<img src=x> [a](b) $\\x$ \x1b[2J\n# ```"
    job = replace(job, model=name, command=f"python -m tuner '{name}'")
    run(job)
    heading, _, rest = artifact(job, "reports", ".md").read_text().partition("\n")
    assert heading.startswith(r"# &lt;img src=x&gt; \[a\](b)") and "tp=1" in heading
    assert f"````sh\n{job.command}\n````" in rest and "\x1b" not in capsys.readouterr().out


def test_jobs_side_by_side_end_as_they_would_alone(job, capsys):
    jobs = [replace(job, model=f"{job.model}{n}", batch_sizes=(n, 9)) for n in range(1, 4)]
    choices = [("100", "80"), ("wrong",), ("100", "dies", "50")]
    first, failed, last = tune_together(list(map(Scripted, jobs, choices)), 2, ScriptedClock)
    assert "1.250x" in first and "no candidate worked" in str(failed) and "2.000x" in last
    assert capsys.readouterr().out.count("Table (measured)") == 3


def test_a_job_that_times_has_the_gpu_alone():
    turns, running, seen = Turns(), [], []

    async def use(name):
        async with turns.alone() if name == "timing" else turns.shared():
            running.append(name)
            for _ in range(3):
                await asyncio.sleep(0)
                seen.append(tuple(running))
            running.remove(name)

    async def everyone():
        await asyncio.gather(*map(use, ["checking", "checking", "timing"] * 3))

    asyncio.run(everyone())
    assert ("checking", "checking") in seen
    assert {each for each in seen if "timing" in each} == {("timing",)}


def test_rivals_are_checked_and_timed_and_one_that_fails_is_dropped(job, capsys):
    target = WithRivals(replace(job, batch_sizes=(4, 70)))
    found = tune(target, clock=ScriptedClock).target.comparison
    assert found.ratios == {"40": {4: 0.5, 70: 0.5}}
    assert "wrong output" in found.untimed["wrong"] and found.untimed["absent"] == "not installed"
    assert [choice for _, choice, *_ in runs(job.out)].count("wrong") == 1
    assert "2.00x" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_the_packed_rival_runs_the_real_kernels_on_weights_of_its_own(job):
    session.start(MoeTarget(job), ScriptedClock, False)
    try:
        assert session.load(Cell(1), "moe_bf12", "backends", True) is None
        assert {shape.format for shape in session._sessions[0]._workloads} == {"bf16", "bf12"}
    finally:
        session.release()


def check_that_the_layer_uses(outcome, monkeypatch):
    job = outcome.target.job
    monkeypatch.setenv(lookup.FOLDER_VARIABLE, str(job.folder))
    table = read_table(outcome.target.path())
    for result in outcome.results:
        assert result.source == table[result.cell].provenance.source == "measured"
        assert lookup.tiles_for(job.shape, result.cell.tokens, job.gpu, result.cell.pass_name) == (
            result.choice
        )
    call = job.workload().batch(job.batch_sizes[0]).calls[0]
    assert call.experts.shape(job.shape.top_k) == job.shape
    found = moe.fused_experts(call.x, call.gate_up, call.down, *call.routing)
    assert reference.relative_error(found, reference.forward(*call[:3])) < 0.008


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_the_real_kernels_are_checked_and_their_table_is_used(job, monkeypatch):
    job = replace(job, batch_sizes=(1,), max_trials=2)
    forward = tune(Interpreted(job), clock=ScriptedClock)
    check_that_the_layer_uses(forward, monkeypatch)
    backward = tune(
        Interpreted(replace(job, passes=("backward",), max_trials=1)), None, ScriptedClock
    )
    check_that_the_layer_uses(backward, monkeypatch)
    assert not any(trial.error for o in (forward, backward) for trial in o.trials("trial"))
    assert len(json.loads(forward.target.path().read_text())["configs"]["1"]) == 6


@pytest.mark.gpu
def test_a_job_on_the_gpu(tmp_path, monkeypatch):
    sizes = ["hidden_size=512", "intermediate_size=256", "num_experts=8", "top_k=2"]
    overrides = [*(f"model.{size}" for size in sizes), f"out={tmp_path}", "workers=4"]
    outcome = tune(MoeTarget(compose_job([*overrides, "batch_sizes=[1,256]", "max_trials=2"])))
    check_that_the_layer_uses(outcome, monkeypatch)
    assert not any(trial.error for trial in outcome.trials("trial"))
    assert all(result.floor_us > 0 and result.us <= result.default_us for result in outcome.results)
