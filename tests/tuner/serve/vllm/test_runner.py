"""`serve.engine=vllm` against a stand-in for vLLM's command line."""

import json
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tuner import serve
from tuner.errors import TunerError
from tuner.serve.vllm import turns
from tuner.serve.vllm.runner import Comparison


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
    assert row(text, "moe ")[:3] == ["MoeExperts", "1.5", "1024"]
    assert "Cut to 2 of 48 layers" in text and "`default` chose Triton" in text
    assert f"VLLM_TUNED_CONFIG_FOLDER={tuned} vllm serve " in text and "vllm bench serve" in text
    assert [bool(result["tiles"]) for result in results.values()] == [False, True, False, False]
    assert path.with_suffix(".png").name in text and path.with_suffix(".png").stat().st_size
    lines = [line for line in capsys.readouterr().out.splitlines() if ", 1 at once" in line]
    order = [line.split(",")[0] for line in lines]
    assert order[:8] == ["triton", "moe", "moe_bf12", "default", *reversed(order[:4])]


def test_back_ends_that_fail_are_reported_and_the_rest_timed(make_job, stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULTS", "default=crash moe=crowded moe_bf12=drop")
    job = make_job("serve.rounds=1", "serve.concurrency=2")
    serve.run(job)
    results, path = saved(job)
    assert results["default"]["error"] == "did not start: ImportError: no FlashInfer | here"
    assert results["moe_bf12"]["error"] == "completed 1 of 2 requests"
    assert results["moe"]["beside"] == [] and len(results["moe"]["runs"]) == 1
    text = path.read_text(encoding="utf-8")
    assert row(text, "Concurrency 2") == ["triton", "moe"]
    assert row(text, "Noise of output") == ["unknown"] * 2
    assert "`default` **was not timed**" in text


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
from tuner.serve.vllm.server import HOST, Server, free_ports
(port,) = free_ports(1)
words = ["serve", "--host", HOST, "--port", str(port)]
server = Server(words, port, os.environ, pathlib.Path(sys.argv[1]))
server.wait_until_ready(60)
os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "log"], cwd=ROOT)
    assert done.returncode == -9
    assert len(stand_in_server.started()) == 2 and not stand_in_server.survivors()


def test_servers_that_run_alone_size_their_own_cache(make_job, stand_in):
    comparison = Comparison(make_job("dtype=fp8", "ep=4", "serve.side_by_side=false"))
    groups = comparison.groups()
    assert [[it.backend for it in group] for group in groups] == [["triton"], ["moe"], ["default"]]
    command = " ".join(groups[1][0].serve_words(8000))
    assert "--moe-backend moe --tensor-parallel-size 4 --enable-expert-parallel" in command
    assert "memory" not in command


def test_the_users_tables_count_unless_this_layer_was_tuned_here(make_job, stand_in, monkeypatch):
    monkeypatch.setenv("MOE_TUNED_CONFIG_FOLDER", "/tables")
    (ours,) = Comparison(job := make_job("serve.backends=moe")).contenders
    (folder := job.out / "tuned" / "moe").mkdir(parents=True)
    for size, expected in ((384, "/tables"), (768, str(folder))):
        (folder / f"E=128,N={size},device_name=interpreter.json").touch()
        assert ours.variables() == {"MOE_TUNED_CONFIG_FOLDER": expected}


def test_real_weights_are_served_as_they_are(make_job, stand_in):
    folder = Comparison(make_job()).folder / "model"
    (folder / "model.safetensors").touch()
    real = "model=", f"hf_model={folder}"
    words = Comparison(make_job(*real, "serve.layers=")).contenders[0].serve_words(8000)
    assert words[1] == str(folder) and "--load-format" not in words
    with pytest.raises(TunerError, match="loads a checkpoint whole"):
        Comparison(make_job(*real))
    with pytest.raises(TunerError, match="is not quantised"):
        Comparison(make_job(*real, "serve.layers=", "dtype=fp8"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("tp=2 ep=2", "tp=4 or ep=4"),
        ("dtype=int4", "leaves such experts to vLLM"),
        ("dtype=fp16 serve.backends=moe_bf12", "packs bf16 experts only"),
        ("serve.backends=cutlass", "choose from default, triton"),
        ("serve.waves=5000", "above the limit of 1024"),
        ("serve.engine=sglang", "use transformers or vllm"),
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
