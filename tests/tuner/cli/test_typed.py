"""Paths as typed, and names in any spelling."""

import shlex
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from tuner.cli.arguments import translate
from tuner.config.compose import compose_job
from tuner.config.names import GROUPS, canonical
from tuner.config.schema import group_files
from tuner.config.typed import as_typed, for_hydra, kinds

PATHS = (
    *("2026_12_25", "3.10", "1e3", "true", "null", "modèle", "run (2)", "tp=4", "a,b", "[1]"),
    *("it's", 'say "x', "back\\", "a\\'b", "${x}", "a\\${", "{a:b}", " padded ", "~old", "$HOME"),
)
JOB = ("model=glm45", "hw=h100")


@pytest.mark.parametrize("text", PATHS)
def test_a_path_stays_as_typed(text):
    (word,) = for_hydra([f"out={text}"])
    (override,) = OverridesParser.create().parse_overrides([word])
    assert OmegaConf.create({"out": override.value()}).out == text
    assert for_hydra([word]) == for_hydra([as_typed(word)]) == [word]


def test_a_job_gets_its_paths_and_prints_them_as_typed():
    words = [*JOB, "out=3.10", "server.start=run (2)/${x}", "bench.name=tp=4"]
    job = compose_job(words)
    assert (job.out, job.server.start, job.bench.name) == (Path("3.10"), "run (2)/${x}", "tp=4")
    assert for_hydra(shlex.split(job.command)[3:]) == for_hydra(words)
    assert " out=3.10 " in job.command


@pytest.mark.parametrize("text", ["3.10", "'quoted'"])
def test_a_flags_path_stays_as_typed(text):
    assert compose_job(translate([*JOB, "--save-dir", text])).out == Path(text)


def test_every_override_that_takes_a_path_is_declared_so():
    keys = "out hf_model routing replay server.start serve.weights bench.vllm_folder"
    assert {kinds()[key] for key in keys.split()} == {"path"}


@pytest.mark.parametrize("word", ["out=~/o", "--save-dir=~/o", "out=~/o/${x} (2)"])
def test_only_the_folder_that_was_named_is_made(command, tmp_path, monkeypatch, word):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    status, out, _ = command("model=glm45 hw=h100 mode=plan", word, out=False)
    assert status == 0 and f"Table: {tmp_path}/home{word.partition('~')[2]}/predicted" in out
    assert {path.name for path in tmp_path.iterdir()} <= {"home"}


def test_hydras_own_quotes_and_interpolations_still_work(monkeypatch):
    monkeypatch.setenv("ROOT", "/data")
    assert compose_job([*JOB, "out='a b'"]).out == Path("a b")
    assert compose_job([*JOB, "tp=2", "out=${oc.env:ROOT}/${tp}"]).out == Path("/data/2")
    job = compose_job([*JOB, "replay=null", "serve.device=null"])
    assert job.replay is job.serve.device is None


def test_commas_part_the_jobs_of_a_multirun(command, tmp_path):
    words = "-m mode=plan hw=H100,B200 model=GLM-4.5 batch_sizes=1,2"
    status, out, _ = command(words, f"out={tmp_path}/run (2)", out=False)
    assert status == 0 and "Summary of 4 jobs" in out and "run (2)/predicted" in out
    assert for_hydra(["hf_model=a b,c"], True) == ["hf_model='a b',c"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("hw=H100 dtype=FP8 target=vLLM Mode=Plan", "hw=h100 dtype=fp8 target=vllm mode=plan"),
        ("dtype=bfloat16 dtype=torch.float16", "dtype=bf16 dtype=fp16"),
        ("dtype=FP8-Channel dtype=W4A16", "dtype=fp8_channel dtype=int4"),
        ("hw=H20-3e hw=NVIDIA_H100_80GB_HBM3 hw=a100-80gb", "hw=h20_3e hw=h100 hw=a100"),
        ("hw=RTX-PRO-6000 hw=DGX_Spark hw=4090", "hw=rtx_pro_6000 hw=gb10 hw=rtx4090"),
        ("model=Qwen3-235B-A22B model=GLM-4.5-Air", "model=qwen3_235b model=glm45_air"),
        ("model=Mixtral-8x7B-Instruct-v0.1 model=Kimi-K2", "model=mixtral_8x7b model=kimi_k2"),
        ("model=Qwen/Qwen3-30B-A3B", "hf_model=Qwen/Qwen3-30B-A3B"),
        ("batch_sizes=1,2,4 passes=Forward,BWD", "batch_sizes=[1,2,4] passes=[forward,backward]"),
        ("routing=Skewed model.router_dtype=FP32", "routing=skewed model.router_dtype=float32"),
    ],
)  # fmt: skip
def test_a_name_has_its_one_obvious_meaning(typed, meant):
    assert for_hydra(typed.split()) == meant.split()


def test_no_alias_takes_another_presets_name_or_guesses():
    for group in GROUPS:
        assert all(canonical(group, name.upper()) == name for name in group_files(group))
    for name, path in group_files("hw").items():
        assert canonical("hw", OmegaConf.load(path).name or "auto") == name
    assert not any(canonical("hw", name) for name in ("a100-40gb", "h100 pcie", "gh200", ""))
    assert not any(canonical("model", name) for name in ("qwen3", "DeepSeek-V2", ""))
