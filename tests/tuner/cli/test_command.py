"""`python -m tuner`, as users type it."""

import json
import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import moe
from tuner.__main__ import main
from tuner.config.compose import compose_job
from tuner.config.schema import group_files

ROOT = Path(__file__).parents[3]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def run(words):
        monkeypatch.setattr(sys, "argv", ["tuner", f"out={tmp_path}", *words.split()])
        monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
        monkeypatch.setattr(logging.root, "handlers", [])  # Hydra installs its own.
        try:
            status = main()
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("model", group_files("model"))
def test_every_model_makes_a_layer(model):
    job = compose_job([f"model={model}", "hw=h100"])
    layer = moe.MoELayer(**job.layer, device="meta")
    shape = job.shape
    assert layer.experts.down.shape == (
        shape.num_experts,
        shape.hidden_size,
        shape.intermediate_size,
    )


def test_every_gpu_and_format_makes_a_job():
    gpus = [name for name in group_files("hw") if name != "auto"]
    formats = list(group_files("dtype"))
    assert len(gpus) >= len(formats)
    for hw, format in zip(gpus, formats * 2, strict=False):
        job = compose_job(["model=qwen3_30b", f"hw={hw}", f"dtype={format}", "batch_sizes=7"])
        assert (job.hw, job.format, job.batch_sizes) == (hw, format, (7,))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model=qwen", "qwen3_235b, qwen3_30b"),
        ("model=glm45 model.hiden_size=8", "did you mean model.hidden_size="),
        ("model=glm45 tp=two", "tp=two"),
        ("model=glm45 tp=1,2", "--multirun"),
        ("model=glm45 batch_sizes=[1,", "cannot read"),
        ("model=glm45 tp=7", "tp=7 does not divide"),
        ("model=glm45 ep=7", "ep=7 does not divide"),
        ("model=glm45 model.top_k=161", "top_k=161"),
        ("model=glm45 model.activation=relu", "swiglu"),
        ("model=glm45 batch_sizes=[0]", "1 or more"),
        ("model=glm45 batch_sizes=1.5", "whole number"),
        ("model=glm45 target=trt", "moe, vllm, sglang"),
        ("model=glm45 routing=even", "uniform, skewed"),
        ("model=glm45 max_trials=0", "above 0"),
        ("model=glm45 dtype=fp8 passes=backward", "does not train"),
        ("model=glm45 dtype=fp8 dtype.up_block=[100,128]", "block"),
        ("model=glm45 hf_model=x", "only one"),
        ("hf_model=./missing/config.json", "missing"),
        ("model.hidden_size=64", "model.intermediate_size is not set"),
        ("", "no model is given"),
    ],
)
def test_a_bad_override_gets_one_line(command, words, message):
    status, _, err = command(f"hw=h100 mode=plan {words}")
    assert status == 1 and err.count("\n") == 1 and message in err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_the_choices_are_listed(command):
    status, _, err = command("model=glm45 mode=plan")
    assert status == 1 and "b200" in err


def test_a_multirun_ends_with_one_summary_and_survives_a_bad_job(command, tmp_path):
    status, out, _ = command("model=qwen3_235b hw=b200 --multirun tp=1,7,8 mode=plan")
    summary = out.partition("Summary of 3 jobs, of which 1 failed")[2]
    assert status == 1 and all(part in summary for part in ("N=1536", "tp=7 does not", "N=192"))
    assert not list(tmp_path.rglob("E=*.json"))


def test_a_hugging_face_config_stands_for_a_model(tmp_path):
    config = {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768}
    config |= {"num_experts": 128, "num_experts_per_tok": 8, "hidden_act": "silu"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    common = ["hw=h100", "tp=2", "model.top_k=4"]
    found = compose_job([f"hf_model={tmp_path}", *common]).shape
    assert found == compose_job(["model=qwen3_30b", *common]).shape


@pytest.mark.compiles
def test_a_prediction_compiles_for_the_absent_gpu_and_says_what_it_is(tmp_path):
    words = ["model=qwen3_235b", "hw=b200", "dtype=fp8", "batch_sizes=1", f"out={tmp_path}"]
    done = subprocess.run(
        [sys.executable, "-m", "tuner", *words], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (table,), (report,) = tmp_path.rglob("E=*.json"), tmp_path.rglob("*.md")
    assert table.parent == tmp_path / "predicted" / "moe"
    assert json.loads(table.read_text())["source"] == "predicted"
    for text in (done.stdout, report.read_text()):
        assert "not measured" in text and f"MOE_TUNED_CONFIG_FOLDER={table.parent}" in text
        assert "kernels were compiled for sm_100" in text and "\n0 kernels" not in text
