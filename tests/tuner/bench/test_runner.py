"""`mode=bench` from a job to its files. The times are stand-ins unless a GPU is present."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch

from moe.runtime.launch import diverted
from moe.tables.lookup import table_paths
from moe.tables.server_names import VLLM
from moe.tiles.ranking import families
from tests.tuner.bench.conftest import saved
from tuner import bench, timing
from tuner.bench import runner
from tuner.bench.contenders import vllm
from tuner.bench.contenders.base import BenchProblem, Contender
from tuner.bench.contenders.ours import MOE
from tuner.bench.grids import TOKENS, by_baseline, cases
from tuner.bench.measures import MEASURES
from tuner.config.compose import compose_job
from tuner.errors import TunerError
from tuner.peers.base import NotApplicableError
from tuner.targets.base import Cell, Result
from tuner.targets.moe import MoeTarget, TileSet


def scaled(factor, problem):
    (run,) = MOE.entries(problem).values()
    return {f"times {factor}": lambda index: run(index) * factor}


def raising(error):
    def entries(problem):
        raise error

    return Contender(entries)


@pytest.mark.parametrize("routing", ["uniform", "skewed"])
def test_a_run_checks_times_and_reports_each_cell(make_job, routing):
    job = make_job("batch_sizes=[2,5]", "ep=2", f"routing={routing}", "bench.peers=grouped_mm")
    assert "geometric mean of 2 cells" in bench.run(job)
    results = saved(job)
    assert (results.routing, [row.tokens for row in results.rows]) == (routing, [2, 5])
    for row in results.rows:
        assert row.readings.keys() == {"moe", "moe_untuned", "grouped_mm"}
        assert all(0 < reading.error < 0.012 for reading in row.readings.values())
        assert row.floor_us > 0
    assert sorted(path.suffix for path in (job.out / "bench").iterdir()) == [".json", ".md", ".png"]


def test_the_table_under_out_is_the_tuned_contender(make_job):
    job = make_job("batch_sizes=[3,4]", "bench.peers=[]")
    tiles = {name: found[-1] for name, found in families(job.shape, 3, job.gpu)[0].items()}
    target = MoeTarget(job)
    target.write([Result(Cell(3), TileSet(tiles), "measured")])
    bench.run(job)
    tuned, untuned = saved(job).rows
    assert str(tiles["up"]) in tuned.readings["moe"].entry != tuned.readings["moe_untuned"].entry
    assert (tuned.tables, untuned.tables) == ([target.path().name], [])


def test_a_peer_that_is_wrong_broken_or_absent_costs_only_itself(make_job, monkeypatch):
    contenders = MEASURES["time"].contenders
    monkeypatch.setitem(contenders, "vllm", Contender(partial(scaled, 0)))
    monkeypatch.setitem(contenders, "deep_gemm", raising(RuntimeError("no nvcc")))
    monkeypatch.setitem(contenders, "grouped_mm", raising(NotApplicableError("bf16 only")))
    monkeypatch.setitem(contenders, "vllm_tuned", Contender(lambda c: scaled(2, c) | scaled(1, c)))
    job = make_job("batch_sizes=3")
    bench.run(job)
    (row,) = saved(job).rows
    assert row.readings.keys() == {"moe", "moe_untuned", "vllm_tuned"}
    assert row.readings["vllm_tuned"].entry == "times 1"
    assert "relative error is 1," in row.failed["vllm"]
    assert row.failed["deep_gemm"] == "RuntimeError: no nvcc"
    assert row.skipped["grouped_mm"] == "bf16 only"
    assert row.skipped.keys() >= {"flashinfer", "humming", "marlin", "cutlass"}


def test_a_peers_best_entry_counts(make_job, monkeypatch):
    def entries(problem):
        (run,) = MOE.entries(problem).values()
        return {str(us): partial(lambda us, index: run(index), us) for us in (7.0, 3.0, 5.0)}

    monkeypatch.setitem(MEASURES["time"].contenders, "vllm", Contender(entries))
    monkeypatch.setitem(
        MEASURES["time"].meters, "us", lambda _, run: lambda: getattr(run, "args", [1.5])[0]
    )
    assert "2.00x" in bench.run(make_job("batch_sizes=3", "bench.peers=vllm"))


def test_a_wrong_output_of_our_own_fails_the_run(make_job, monkeypatch):
    monkeypatch.setitem(MEASURES["time"].contenders, "moe", Contender(partial(scaled, 1.1)))
    job = make_job("batch_sizes=3", "bench.peers=[]")
    with pytest.raises(TunerError, match="our own kernels failed in 1 of 1 cells"):
        bench.run(job)
    assert "moe" not in saved(job).rows[0].readings


def test_an_interrupted_run_keeps_its_rows_and_report(make_job, monkeypatch):
    def entries(problem):
        if problem.batch.tokens > 3:
            raise KeyboardInterrupt
        return MOE.entries(problem)

    monkeypatch.setitem(MEASURES["time"].contenders, "vllm", Contender(entries))
    job = make_job("batch_sizes=[3,4]", "bench.peers=vllm")
    with pytest.raises(KeyboardInterrupt):
        bench.run(job)
    assert [row.tokens for row in saved(job).rows] == [3]
    assert list((job.out / "bench").glob("*.md"))


def test_the_other_measures_run_with_an_unusual_router(make_job):
    measures = "bench.measure=[layer,memory,host]"
    job = make_job("model=nemotron_nano", "batch_sizes=2", "bench.peers=[]", measures)
    bench.run(job)
    for measure in job.bench.measures:
        results = saved(job, measure)
        assert results.rows[0].values(results.unit)["moe"] > 0


def test_training_checks_every_contenders_gradients(make_job, monkeypatch):
    def wrong_topk_gradient(problem):
        (run,) = MEASURES["training"].contenders["moe"].entries(problem).values()
        calls = problem.trainable

        def wrong(index):
            topk_weights = calls[index].routing.topk_weights
            return (
                run(index) + (topk_weights - topk_weights.detach()).sum(1, keepdim=True).bfloat16()
            )

        return {"": wrong}

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setitem(MEASURES["training"].contenders, "liger", Contender(wrong_topk_gradient))
    job = make_job("batch_sizes=16", "bench.measure=training")
    bench.run(job)
    (row,) = saved(job, "training").rows
    assert row.readings.keys() == {"moe", "grouped_mm", "grouped_mm_gather"}, row
    assert all(reading.us > 0 and reading.bytes > 0 for reading in row.readings.values())
    assert "relative error" in row.failed["liger"]


def test_the_reference_grid_has_known_vllm_tiles_for_every_cell():
    found = cases(compose_job(["mode=bench", "hw=h100", "bench.grid=reference"]))
    sizes = {
        case.name: (case.job.shape.num_experts, case.job.shape.intermediate_size) for case in found
    }
    assert sizes == {
        "qwen3_235b_tp4_bf16": (128, 384),
        "qwen3_235b_tp4_fp8": (128, 384),
        "qwen3_235b_ep4_fp8": (32, 1536),
        "glm45_tp8_bf16": (160, 192),
        "hunyuan3_ep4_bf16": (16, 3072),
        "nemotron_nano_bf16": (128, 1856),
    }
    for case in found:
        workload = case.job.workload("meta")
        assert case.tokens == TOKENS
        assert all(vllm.tuned_choices(BenchProblem(case, workload.batch(t))) for t in TOKENS)


def test_the_grids_of_the_packed_formats():
    def grid(name):
        return cases(compose_job(["mode=bench", "hw=h100", f"bench.grid={name}"]))

    weight_only = grid("weight_only")
    assert sum(len(case.tokens) for case in weight_only) == 49
    assert {(case.job.format, case.job.activation) for case in weight_only} == {
        (format, "swiglu") for format in ("int8", "int4", "mxfp4")
    }
    for name, pairs in {
        "bf12": ["bf16 bf12"] * 4,
        "fp4": ["mxfp4 nvfp4"] * 3,
        "fp7": ["fp8 fp7"] * 3,
        "a8": ["int4 int4_a8"] * 2 + ["mxfp4 mxfp4_a8"] * 3,
    }.items():
        assert [" ".join(c.job.format for c in group) for group in by_baseline(grid(name))] == pairs
    untuned = grid("models") + grid("packed_models")
    assert {"nvfp4", "fp8", "fp7", "int4_a8"} < {case.job.format for case in untuned}
    assert not any(table_paths(case.job.shape, case.job.gpu) for case in untuned)


def test_a_shape_takes_turns_with_its_baseline(make_job, monkeypatch):
    turns, take_turns = [], timing.take_turns
    monkeypatch.setattr(
        timing, "take_turns", lambda laps, n: turns.append(laps) or take_turns(laps, n)
    )
    job = make_job("bench.grid=activations", "batch_sizes=3", "bench.peers=[]")
    assert "situ 1.00x over our swiglu" in bench.run(job)
    rows = saved(job).rows
    assert [len(laps) for laps in turns] == [2 * len(rows)]
    assert [row.baseline for row in rows] == [None, *[rows[0].shape] * 5]


def test_every_dry_run_of_ours_runs_on_meta_tensors(make_job):
    """A failing one would go unnoticed: its kernels would merely compile one at a time."""
    measures = "bench.measure=[time,training,frozen,lora,invariant]"
    for format in ("bf16", "int8"):
        job = make_job("batch_sizes=32", f"dtype={format}", measures, "bench.peers=[]")
        for key, dry_run in runner.dry_runs(cases(job)).items():
            launches = []
            with diverted(lambda *launch, seen=launches: seen.append(launch)):
                dry_run()
            assert launches, key


def test_the_other_grids(make_job):
    formats = cases(make_job("bench.grid=formats", "batch_sizes=[8,64]"))
    assert {"bf16", "fp8", "int4"} < {case.job.format for case in formats}
    assert {case.tokens for case in formats} == {(8, 64)}
    (case,) = cases(make_job("bench.grid=training", "bench.shapes=h1536_i256_bf16"))
    assert (case.tokens, case.job.shape.top_k, case.job.bench.measures) == (
        (24576,),
        8,
        ["training"],
    )


def test_tuned_vllm_files_are_timed_too(make_job, tmp_path):
    job = make_job(f"bench.vllm_folder={tmp_path}/mine", "bench.vllm_trials=2")
    for folder, block_m in (("tuned/vllm", 256), ("mine", 512)):
        path = tmp_path / folder / VLLM.file_name(job.shape, job.gpu.name)
        path.parent.mkdir(parents=True)
        tile = {"BLOCK_SIZE_M": block_m, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64}
        path.write_text(json.dumps({"8": tile}))
    tiles = vllm.tuned_choices(BenchProblem(cases(job)[0], job.workload("meta").batch(8))).values()
    assert [tile.block_m for tile in tiles][:2] == [256, 512]
    assert len(tiles) == 4
    path.write_text("{")
    with pytest.raises(TunerError, match="is not valid JSON"):
        bench.run(job)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("bench.grid=all", "bench.grid=all: choose from reference"),
        ("bench.peers=[vllm,trt]", "bench.peers=trt"),
        ("bench.measure=speed", "bench.measure=speed"),
        ("bench.shapes=glm", "bench.shapes=glm: choose from custom_bf16"),
        ("bench.vllm_trials=-1", "bench.vllm_trials=-1"),
        ("bench.rounds=1025", "bench.rounds=1025: use 1 to 1024"),
        ("bench.lora_rank=0", "bench.lora_rank=0"),
        ("bench.measure=frozen ep=2", "fits no shape"),
        ("bench.vllm_folder=absent", "bench.vllm_folder=absent is no folder"),
        ("bench.measure=training dtype=fp8", "fits no shape"),
    ],
)
def test_a_bad_option_is_named(make_job, overrides, message):
    with pytest.raises(TunerError, match=message):
        bench.run(make_job(*overrides.split()))


def test_nothing_is_predicted(make_job):
    with pytest.raises(TunerError, match="mode=bench measures"):
        bench.run(replace(make_job(), device=None))
