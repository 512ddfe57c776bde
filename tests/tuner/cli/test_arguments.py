"""benchmark_moe.py's flags, and pasted file names."""

import json
import shlex

import pytest

from tests.tuner.targets.test_targets import SGLANG_NAMES, VLLM_NAMES
from tuner.cli import arguments
from tuner.cli.arguments import translate
from tuner.config.compose import compose_job
from tuner.errors import TunerError
from tuner.targets import get_target

CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 1024,
    "moe_intermediate_size": 640,
    "num_experts": 24,
    "num_experts_per_tok": 4,
    "hidden_act": "silu",
}
WARNING = "Using default MoE config. Performance might be sub-optimal! Config file not found at "


@pytest.mark.parametrize(
    ("flags", "overrides"),
    [
        ("--model org/name --tune", "hf_model=org/name tp=2 target=vllm"),
        ("--model glm45 -tp 8 --trust-remote-code", "model=glm45 tp=8 target=vllm mode=bench"),
        ("--model=glm45 --tp=4 --enable-expert-parallel --tune", "model=glm45 ep=4 target=vllm"),
        ("model=glm45 --batch-size 1 8 hw=h20", "batch_sizes=[1,8] target=vllm model=glm45 hw=h20"),
        ("--dtype int8_w8a16 --seed 3 --save-dir a/b", "dtype=int8 out=a/b seed=3 target=vllm"),
        ("--tp-size 4 target=sglang -m dtype=bf16,fp8", "tp=4 target=sglang dtype=bf16,fp8 -m"),
    ],
)
def test_flags_run_as_overrides_which_are_printed(flags, overrides, capsys):
    assert translate(flags.split()) == overrides.split()
    assert shlex.join(overrides.split()) in capsys.readouterr().out


@pytest.mark.parametrize(
    "argv",
    ["", "model=glm45 --multirun tp=1,4", "--cfg job", "server.start=E=8,N=8,device_name=x.json"],
)
def test_the_tuners_own_arguments_pass_untouched(argv, capsys):
    assert translate(argv.split()) == argv.split()
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("scheme", "format"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8"),
        ({"config_groups": {"group_0": {"weights": {"strategy": "channel"}}}}, "fp8_channel"),
        (None, "fp8_tensor"),
    ],
)
def test_the_checkpoint_decides_which_fp8(tmp_path, scheme, format):
    (folder := tmp_path / "my model=1").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": scheme}))
    job = compose_job(translate(["--model", str(folder), "--dtype", "fp8_w8a8", "hw=h20"]))
    assert (job.format, job.shape.intermediate_size) == (format, 320)


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_a_pasted_name_gives_the_job_that_writes_it(server):
    names = VLLM_NAMES if server == "vllm" else SGLANG_NAMES
    for overrides, name in names.items():
        line = f"{WARNING}/site-packages/{server}/configs/{name}.json, you can create them"
        for words in ([line], line.split()):
            job = compose_job(translate([*words, overrides.split()[0]]))
            assert (job.target, get_target(job).path().name) == (server, f"{name}.json")


def test_a_name_alone_is_enough_where_one_model_has_it():
    assert translate(["E=16,N=3072,device_name=NVIDIA_A100-SXM4-80GB.json"]) == [
        "model=hunyuan3", "ep=4", "dtype=bf16", "hw=a100", "target=vllm"
    ]  # fmt: skip


def test_a_name_and_a_config_give_the_split(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    job = compose_job(translate(["E=6,N=640,device_name=NVIDIA_H20.json", f"hf_model={tmp_path}"]))
    assert (job.tp, job.ep, job.hw) == (1, 4, "h20")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (
            "E=128,N=384,device_name=NVIDIA_H20.json",
            r"model=qwen3_235b tp=4 .* model=qwen3_30b tp=2",
        ),
        ("E=7,N=384,device_name=NVIDIA_H20.json", "hf_model="),
        ("E=160,N=192,device_name=NVIDIA_X1.json", "NVIDIA_X1 is neither"),
        ("E=160,N=192,device_name=NVIDIA_H20,dtype=int8_w8a8.json", "int8_w8a8"),
        ("E=160,N=192,device_name=NVIDIA", "whole name"),
        ("--tp-size four", "'four'"),
        ("--dtype fp4", "'fp4'"),
        ("--use-deep-gemm", "reads no tuned file"),
        ("model=glm45 --enable-expert-parallel", "--tp-size"),
    ],
)
def test_what_cannot_be_translated_is_refused(argv, message):
    with pytest.raises(TunerError, match=message):
        translate(argv.split())


NAME = "E=16,N=3072,device_name=NVIDIA_A100-SXM4-80GB.json"
SHIPPED = "lib/site-packages/vllm/model_executor/layers/fused_moe/configs"


@pytest.mark.parametrize(
    "line",
    [
        f"{WARNING}/home/sglang/env/{SHIPPED}/{NAME}",
        f"(Worker_TP0 pid=7) {WARNING}/sglang/configs/triton_3_6_0/{NAME}, /{SHIPPED}/{NAME}",
        f"{WARNING}/sglang/{NAME}\n{WARNING}/sglang/{NAME}",
    ],
)
def test_a_folders_name_does_not_decide_the_server(line):
    for words in ([line], line.split()):
        assert translate([*words, "model=Hunyuan3"])[:4] == [
            "ep=4",
            "dtype=bf16",
            "hw=a100",
            "target=vllm",
        ]


def test_two_warnings_get_a_command_each():
    with pytest.raises(TunerError, match="2 files") as refusal:
        translate([f"{WARNING}/a/{NAME}\n{WARNING}/a/E=160,N=192,device_name=NVIDIA_H20.json"])
    commands = str(refusal.value).partition("each of: ")[2].split(" | ")
    jobs = [compose_job(translate(shlex.split(command))) for command in commands]
    assert [job.model for job in jobs] == ["hunyuan3", "glm45"]


def test_flags_take_any_case_and_lists_with_commas():
    flags = "--model GLM-4.5 --dtype BFloat16 --batch-size 1,2 4 --tune hw=H20"
    job = compose_job(translate(flags.split()))
    assert (job.model, job.format, job.batch_sizes, job.hw) == ("glm45", "bf16", (1, 2, 4), "h20")


def test_a_launcher_that_is_not_installed_gets_an_install_hint(monkeypatch):
    monkeypatch.setattr(arguments, "find_spec", lambda name: None)
    with pytest.raises(TunerError, match="pip install hydra-submitit-launcher"):
        translate(["hydra/launcher=slurm"])
