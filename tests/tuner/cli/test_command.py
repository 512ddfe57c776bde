"""`python -m tuner`, as users type it."""

import json
import re
import shlex
import subprocess
import sys
from itertools import cycle, islice
from pathlib import Path

import pytest
import torch

import moe
from moe.formats.registry import FORMATS
from tuner.cli.arguments import translate
from tuner.config.compose import compose_job
from tuner.config.names import MODES
from tuner.config.schema import group_files
from tuner.targets import TARGETS

ROOT = Path(__file__).parents[3]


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
    formats = list(FORMATS)
    for hw, format in islice(zip(cycle(gpus), cycle(formats)), max(len(gpus), len(formats))):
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
        ("model=glm45 hw=null", "hw=null is unknown: use one of a100"),
        ("model=null", "model=null is unknown"),
        ("model=glm45 dtype=[fp8,bf16]", "is unknown"),
        ("model=glm45,qwen3_30b", "--multirun"),
        ("model=glm45 hw.arch=sm_90a", "sm_90a: write it as sm_90"),
        ("model=glm45 hw.shared_memory=1", "32768 or more"),
        ("model=glm45 hw.tflops=nan", "hw.tflops=nan"),
        ("model=glm45 out=", "out= is empty"),
        ("model=glm45 routing=~nobody/ids.csv", "uniform, skewed"),
        ("model=glm45 model.activation=swiglu(limit=-1)", "limit"),
        (
            "model=glm45 dtype=nvfp4 target=vllm",
            "no nvfp4 path, so no tuned file applies: use target=moe",
        ),
        ("model=glm45 dtype=bf12 target=sglang", "no bf12 path"),
        ("model=glm45 dtype=mxfp8 target=vllm", "no mxfp8 path"),
        ("model=glm45 =1", "lacks a name"),
        ("model=glm45 hydra/launcher=null", "names no choice"),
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


def test_a_config_that_no_layer_fits_still_gives_a_plan(command, tmp_path):
    config = {"hidden_size": 512, "moe_intermediate_size": 256, "n_routed_experts": 8}
    config |= {"num_experts_per_tok": 2, "hidden_act": "novel", "scoring_func": "novel"}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, out, _ = command(f"model={tmp_path} hw=b300 mode=plan")
    assert status == 0 and "E=8,N=256,device_name=NVIDIA_B300" in out and "dtype=fp8,block" in out


@pytest.mark.parametrize("target", ["moe", "vllm", "sglang"])
def test_an_activation_takes_parameters_without_quotes(command, target):
    words = f"model=glm45 model.activation=SwiGLU(limit=10) hw=h100 target={target} mode=plan"
    status, out, _ = command(words)
    assert status == 0 and "swiglu(limit=10.0)" in out


@pytest.mark.parametrize(
    ("text", "message"),
    [(b"hidden_size: 64\n\ttop_k: 2\n", "not tabs"), ("top_k: 2".encode("utf-16"), "UTF-8")],
)
def test_a_broken_preset_gets_one_line(command, tmp_path, text, message):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.yaml").write_bytes(text)
    status, _, err = command(f"model=mine hw=h100 mode=plan --config-dir {tmp_path}")
    assert status == 1 and err.count("\n") == 1 and message in err


def test_the_version_is_ours_with_torchs_and_tritons(command):
    status, out, _ = command("--version")
    assert status == 0 and out.startswith(f"moe {moe.__version__}, with torch {torch.__version__}")
    assert "triton 3." in out


def test_the_help_explains_modes_and_targets_and_its_examples_are_valid(command):
    status, out, _ = command("--help")
    assert status == 0 and "Config file not found" in out and "latent_norm_eps" not in out
    assert all(re.search(rf"^  {name} +[A-Za-z]", out, re.M) for name in (*MODES, *TARGETS))
    for example in re.findall(r"^  python -m tuner (.*?)(?:  |$)", out, re.M):
        if "--" not in example and "hf_model" not in example:
            assert compose_job(translate([*shlex.split(example), "hw=h100"])).shape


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
        assert "Predicted us" in text and "Tile M x N x K" in text and "Speed-up" not in text
        assert not re.search(r"\d\.\d+x\b| w\d s\d", text) and text.count(" down ") == 1
        assert "run: python -m tuner model=qwen3_235b dtype=fp8 batch_sizes=1" in text
