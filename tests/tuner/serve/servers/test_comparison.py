"""`serve.engine=vllm` and `sglang`, against a stand-in for the servers' programs."""

import json
import subprocess
import sys
import threading

import pytest

from moe.formats.registry import FORMATS
from moe.integrations.serving.backends import served_format
from moe.integrations.serving.checkpoint import read_experts
from tests.support.paths import ROOT
from tuner import serve
from tuner.errors import TunerError
from tuner.serve import groups, turns
from tuner.serve.quiet import others_starting, wait_for_quiet


def saved(job):
    (path,) = (job.out / "serve").glob("*.md")
    record = json.loads(path.with_suffix(".json").read_text())
    return {result["backend"]: result for result in record["results"]}, path


def row(text, title):
    line = next(line for line in text.splitlines() if line.startswith(f"| {title}"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_the_report_compares_every_back_end(make_job, stand_in, tmp_path, capsys):
    (tuned := tmp_path / "tuned" / "vllm").mkdir(parents=True)
    (tuned / "E=128,N=768,device_name=interpreter.json").write_text("{}")
    job = make_job()
    assert serve.run(job).startswith("moe_bf12 132 tokens/s, 1.20x default, 1.50x triton at")
    results, path = saved(job)
    text = path.read_text(encoding="utf-8")
    assert row(text, "Concurrency 1") == ["default", "triton", "moe", "moe_bf12"]
    assert row(text, "Output tokens/s over triton") == ["1.250x", "1.000x", "1.375x", "1.500x"]
    assert row(text, "Noise of output") == ["±9.1%"] * 4
    assert row(text, "moe ")[:4] == ["MoeExperts in bf16", "1.5", "0.00", "1024"]
    # A token's keys and values take 2 layers x 2 x 4 heads x 128 x 2 bytes.
    assert row(text, "moe_bf12 ")[1:3] == ["1.25", f"0.25 (room for {2**28 // 4096:,} tokens)"]
    assert "Cut to 2 of 48 layers" in text and "`default` chose Triton" in text
    assert f"VLLM_TUNED_CONFIG_FOLDER={tuned} vllm serve " in text and "vllm bench serve" in text
    assert [bool(result["tiles"]) for result in results.values()] == [False, True, False, False]
    assert path.with_suffix(".png").name in text and path.with_suffix(".png").stat().st_size
    lines = [line for line in capsys.readouterr().out.splitlines() if ", 1 at once" in line]
    order = [line.split(",")[0] for line in lines]
    assert order[:8] == ["default", "moe_bf12", "moe", "triton", *reversed(order[:4])]


def test_back_ends_that_fail_are_reported_and_the_rest_timed(make_job, stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULTS", "default=crash moe=crowded moe_bf12=drop")
    backends = "serve.backends=[default,triton,moe,moe_bf12]"
    job = make_job("serve.rounds=1", "serve.concurrency=2", backends)
    serve.run(job)
    results, path = saved(job)
    assert results["default"]["error"] == "did not start: ImportError: no FlashInfer | here"
    assert results["moe_bf12"]["error"] == "completed 1 of 2 requests"
    assert results["moe"]["beside"] == [] and len(results["moe"]["runs"]) == 1
    text = path.read_text(encoding="utf-8")
    assert row(text, "Concurrency 2") == ["triton", "moe"]
    assert row(text, "Noise of output") == ["unknown"] * 2
    assert "`default` **was not timed**" in text


def test_a_back_end_that_left_the_experts_to_the_server_is_not_timed_as_ours(
    make_job, stand_in, monkeypatch
):
    monkeypatch.setenv("STAND_IN_FAULTS", "moe=decline")
    with pytest.raises(TunerError, match=r"moe runs none of our kernels: .*own choice: LoRA"):
        serve.run(make_job("serve.backends=moe"))


def test_a_job_whose_only_server_hangs_fails(make_job, stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULTS", "triton=hang")
    with pytest.raises(TunerError, match=r"no server was timed.*serve\.start_timeout_s"):
        serve.run(make_job("serve.backends=triton", "serve.start_timeout_s=0.3"))


def test_ctrl_c_stops_the_servers(make_job, stand_in, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(turns, "_run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        serve.run(make_job("serve.backends=[triton,moe]"))
    assert len(stand_in.started()) == 4 and not stand_in.survivors()


def test_a_server_does_not_outlive_a_killed_tuner(stand_in_server, tmp_path):
    script = """
import os, pathlib, sys
from tuner.serve.process import HOST, ServerProcess, free_ports
(port,) = free_ports(1)
words = ["serve", "--host", HOST, "--port", str(port)]
server = ServerProcess("stand_in", words, port, os.environ, pathlib.Path(sys.argv[1]))
server.wait_until_ready(60)
os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "log"], cwd=ROOT)
    assert done.returncode == -9
    assert len(stand_in_server.started()) == 2 and not stand_in_server.survivors()


def test_sglang_gives_the_same_report(make_job, stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULTS", "moe=dummy")
    job = make_job("serve.engine=sglang", "serve.rounds=1", "serve.concurrency=2")
    assert serve.run(job) == (
        "moe_bf12 240 tokens/s, 1.20x default at concurrency 2; moe_bf12 frees 0.2 GiB"
    )
    results, path = saved(job)
    text = path.read_text(encoding="utf-8")
    assert text.startswith("# SGLang serving") and "--moe-runner-backend moe_bf12" in text
    assert row(text, "Total tokens/s") == ["200.00", "240.00"]
    assert row(text, "default ")[:4] == ["triton", "1.5", "", "1024"]
    assert "kept SGLang's dummy weights" in results["moe"]["error"]


def test_jobs_start_together_and_each_gets_its_report(make_job, stand_in, tmp_path, capsys):
    short = "serve.rounds=1", "serve.concurrency=1"
    jobs = [
        make_job(*short, f"out={tmp_path}/a", "serve.backends=[moe,moe_vllm_router]"),
        make_job(*short, f"out={tmp_path}/b", "dtype=int4", "serve.backends=[moe,humming]"),
    ]
    assert serve.run_together(jobs)[1] == "moe 110 tokens/s, 1.25x humming at concurrency 1"
    printed = capsys.readouterr().out
    assert printed.rindex("Starting") < printed.index("at once")
    results, path = saved(jobs[0])
    assert [(name, bool(it["routing"]), it["beside"]) for name, it in results.items()] == [
        ("moe_vllm_router", False, ["moe"]),
        ("moe", True, ["moe_vllm_router"]),
    ]
    text = path.read_text(encoding="utf-8")
    assert "MOE_FUSED_ROUTER=0 vllm serve" in text and "tokens/s over moe_vllm_router" in text


def test_the_default_may_tune_its_kernels_only_once_the_others_have_started(tmp_path, monkeypatch):
    with others_starting(tmp_path / "lock") as variables:
        monkeypatch.setattr("os.environ", variables)
        waiting = threading.Thread(target=wait_for_quiet)
        waiting.start()
        waiting.join(0.1)
        assert waiting.is_alive()
    waiting.join(60)
    assert not waiting.is_alive()


def names(groups):
    return [[it.backend for it in group] for group in groups]


@pytest.mark.parametrize(
    ("gib", "expected"),
    [
        (79.6, [["default"], ["moe_bf12"], ["moe"]]),
        (139.8, [["default", "moe_bf12"], ["moe"]]),
        (270, [["default", "moe_bf12", "moe"]]),
    ],
)
def test_a_whole_model_shares_the_gpu_as_far_as_it_fits(
    deployments, stand_in, monkeypatch, gib, expected
):
    monkeypatch.setattr(groups, "gpu_memory", lambda _: gib * 2**30)
    load = "serve.input_len=1024", "serve.output_len=256", "serve.concurrency=64"
    servers = deployments("serve.layers=", *load)
    assert names(groups.form_groups([servers])) == expected
    assert {"--kv-cache-memory-bytes" in it.serve_words(8000) for it in servers} == {gib > 80}


def test_servers_that_run_alone_size_their_own_cache(deployments, stand_in):
    servers = deployments("dtype=fp8_channel", "ep=4", "serve.side_by_side=false")
    assert names(groups.form_groups([servers])) == [["default"], ["moe"]]
    command = " ".join(servers[1].serve_words(8000))
    assert "--moe-backend moe --tensor-parallel-size 4 --enable-expert-parallel" in command
    assert "memory" not in command


@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"fp32"}))
def test_each_format_is_compared_with_the_default(deployments, stand_in, format):
    """Our own reader of checkpoints says what the model's folder holds."""
    default, *ours = deployments(f"dtype={format}")
    stored = read_experts(default.model.source)
    assert default.backend == "default" and not stored.declined
    assert format in {served_format(it.backend, stored.scheme.format) for it in ours}


def test_random_weights_keep_the_groups_that_were_asked_for(deployments, stand_in):
    blocks = "dtype.up_block=[1,32]", "dtype.down_block=[1,32]"
    folder = deployments("dtype=int4", *blocks)[0].model.source
    assert read_experts(folder).block == (1, 32)
    again = deployments("model=", f"hf_model={folder}", "dtype=int4")[0].model
    assert again.random and read_experts(again.source).block == (1, 32)
    assert read_experts(deployments("dtype=fp8", "tp=4")[0].model.source).block == (128, 128)


def test_the_users_tables_count_unless_this_layer_was_tuned_here(
    deployments, stand_in, monkeypatch
):
    monkeypatch.setenv("MOE_TUNED_CONFIG_FOLDER", "/tables")
    (ours,) = deployments("serve.backends=moe")
    (folder := ours.job.out / "tuned" / "moe").mkdir(parents=True)
    for size, expected in ((384, "/tables"), (768, str(folder))):
        (folder / f"E=128,N={size},device_name=interpreter.json").touch()
        assert ours.variables() == {"MOE_TUNED_CONFIG_FOLDER": expected}


@pytest.mark.parametrize(
    ("format", "wrong", "message"),
    [("bf16", "fp8", "is not quantised"), ("nvfp4", "int4", "pass dtype=nvfp4")],
)
def test_real_weights_are_served_as_they_are(deployments, stand_in, format, wrong, message):
    folder = deployments(f"dtype={format}")[0].folder / "model"
    (folder / "model.safetensors").touch()
    real = "model=", f"hf_model={folder}", f"dtype={format}"
    words = deployments(*real, "serve.layers=")[0].serve_words(8000)
    assert words[1] == str(folder) and "--load-format" not in words
    with pytest.raises(TunerError, match="loads a checkpoint whole"):
        deployments(*real)
    with pytest.raises(TunerError, match=message):
        deployments(*real, "serve.layers=", f"dtype={wrong}")


@pytest.mark.parametrize("engine", ["transformers", "vllm", "sglang"])
def test_without_the_hf_extra_the_error_names_it(make_job, engine, monkeypatch):
    job = make_job(f"serve.engine={engine}")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(TunerError, match=r"mode=serve needs transformers.*\.\[hf\]"):
        serve.run(job)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("tp=2 ep=2", "tp=4 or ep=4"),
        ("dtype=fp32", "no checkpoint is published in it"),
        ("dtype=fp16 serve.backends=moe_bf12", "not one of our back ends for dtype=fp16"),
        ("serve.backends=moe_bf13", "use moe_vllm_router, moe, moe_bf12"),
        ("serve.engine=sglang serve.backends=moe_vllm_router", "use moe, moe_bf12"),
        ("serve.backends=a/b", "names of the server's MoE back ends"),
        ("serve.waves=5000", "above the limit of 1024"),
        ("serve.engine=tgi", "use one of transformers, vllm, sglang"),
        ("serve.sglang_args=--x", "is for serve.engine=sglang"),
        ("serve.compile=none", "is for serve.engine=transformers"),
        ("serve.engine=transformers serve.waves=3", "is for serve.engine=vllm"),
        ("serve.device= hw=b200", "only measures"),
        ("model=nemotron_nano serve.layers= serve.side_by_side=true", "only vLLM can size"),
    ],
)
def test_a_bad_job_starts_nothing(make_job, stand_in, overrides, message):
    with pytest.raises(TunerError, match=message):
        serve.run(make_job(*overrides.split()))
    assert not stand_in.started()
