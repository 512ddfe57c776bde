"""The files that the two targets write, with no server and no GPU."""

# ruff: noqa: E501

import json
import shlex
from dataclasses import replace

import pytest

from moe.tables.server_files import TILE_KEYS, version_folder
from moe.tables.server_names import VLLM
from moe.tiles.ranking import BATCH_SIZES
from tests.tuner.targets.common import ENTRY, make_target
from tuner.errors import TunerError
from tuner.peers import common
from tuner.peers.common import ServerTile
from tuner.targets import get_target
from tuner.targets.base import Cell, Result

FP8 = ",dtype=fp8_w8a8"
VLLM_NAMES = {
    "model=glm45 tp=8 hw=h20_3e": "E=160,N=192,device_name=NVIDIA_H20-3e",
    "model=hunyuan3 ep=4 hw=a100": "E=16,N=3072,device_name=NVIDIA_A100-SXM4-80GB",
    "model=nemotron_nano hw=b200": "E=128,N=1856,device_name=NVIDIA_B200",
    "model=qwen3_235b tp=4 dtype=fp8 hw=b200": f"E=128,N=384,device_name=NVIDIA_B200{FP8},block_shape=[128,128]",
    "model=qwen3_235b tp=4 dtype=fp8 hw=gb200": f"E=128,N=384,device_name=NVIDIA_GB200{FP8},block_shape=[128,128]",
    "model=qwen3_235b tp=8 dtype=fp8 hw=h20": f"E=128,N=192,device_name=NVIDIA_H20{FP8},block_shape=[64,64]",
    "model=glm45 tp=8 dtype=fp8_channel hw=h200": f"E=160,N=192,device_name=NVIDIA_H200{FP8}",
    "model=mixtral_8x7b tp=2 dtype=int8 hw=h20": "E=8,N=7168,device_name=NVIDIA_H20,dtype=int8_w8a16",
    "model=kimi_k2 tp=8 dtype=int4 hw=h20": "E=384,N=256,device_name=NVIDIA_H20,dtype=int4_w4a16",
    "model=qwen3_30b dtype=fp16 hw=mi300x": "E=128,N=768,device_name=AMD_Instinct_MI300X",
}
SGLANG_NAMES = {
    "model=glm45 tp=8 hw=h20_3e": "E=161,N=192,device_name=NVIDIA_H20-3e",
    "model=glm45 tp=2 ep=4 hw=h20": "E=40,N=768,device_name=NVIDIA_H20",
    "model=glm45 tp=8 hw=h20 server.fused_shared_expert=false": "E=160,N=192,device_name=NVIDIA_H20",
    "model=glm45 tp=8 dtype=fp8_channel hw=h20": f"E=161,N=192,device_name=NVIDIA_H20{FP8},per_channel_quant=True",
    "model=glm45 tp=4 dtype=int4 hw=h20": "E=161,N=192,device_name=NVIDIA_H20,dtype=int4_w4a16",
    "model=qwen3_next tp=4 hw=h20": "E=513,N=128,device_name=NVIDIA_H20",
    "model=hunyuan3 tp=4 hw=h20": "E=64,N=768,device_name=NVIDIA_H20",
    "model=deepseek_v3 tp=8 dtype=fp8 hw=h20": f"E=257,N=256,device_name=NVIDIA_H20{FP8},block_shape=[128, 128]",
    "model=qwen3_235b tp=8 dtype=fp8 hw=h20": f"E=128,N=192,device_name=NVIDIA_H20{FP8},block_shape=[64, 128]",
    "model=kimi_k2 tp=8 dtype=int4 hw=h20": "E=384,N=128,device_name=NVIDIA_H20,dtype=int4_w4a16",
}
SMALL = "model=qwen3_30b tp=2 hw=l40s"
TILE = ServerTile(32, 32, 64, 16, 8, 2)


@pytest.mark.parametrize(("overrides", "name"), VLLM_NAMES.items())
def test_vllm_gets_the_name_that_it_reads(overrides, name):
    target = make_target(overrides, "target=vllm")
    assert target.path() == target.job.folder / f"{name}.json"


@pytest.mark.parametrize(("overrides", "name"), SGLANG_NAMES.items())
def test_sglang_gets_the_name_and_folder_that_it_reads(overrides, name):
    target = make_target(overrides, "target=sglang")
    assert target.path() == target.job.folder / version_folder() / f"{name}.json"


@pytest.mark.parametrize(
    ("device", "part"),
    [
        ("NVIDIA H200 NVL", "NVIDIA_H200"),
        ("NVIDIA GH200 480GB", "NVIDIA_GH200_480GB"),
        ("NVIDIA RTX 4000 SFF  Ada/X", "NVIDIA_RTX_4000_SFF_Ada_X"),
        ("AMD Instinct MI300X VF", "AMD_Instinct_MI300X"),
    ],
)
def test_vllms_device_aliases(device, part):
    shape = make_target(SMALL, "target=vllm").shape
    assert VLLM.file_name(shape, device) == f"E=128,N=384,device_name={part}.json"


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_a_file_fills_the_range_and_later_runs_merge_into_it(tmp_path, server):
    target = make_target(SMALL, f"target={server}", f"out={tmp_path}")
    target.write([Result(Cell(8), TILE, "predicted")])
    target.write([Result(Cell(100), TILE, "predicted"), Result(Cell(8), target.rule(8), "untuned")])
    body = json.loads(target.path().read_text())
    assert list(map(int, body)) == sorted({*BATCH_SIZES, 100})
    assert all(tuple(entry) == TILE_KEYS for entry in body.values())
    assert body["8"] == body["100"] == TILE.to_json()
    assert body["2048"] == target.default(Cell(2048)).to_json()


def test_only_vllms_integer_entries_have_split_k():
    for server, format, wanted in (
        ("vllm", "int4", 1),
        ("vllm", "int8", 1),
        ("sglang", "int4", None),
        ("vllm", "bf16", None),
    ):
        target = make_target(SMALL, f"target={server}", f"dtype={format}")
        assert target.to_json(ServerTile.from_json(ENTRY | {"SPLIT_K": 1})).get("SPLIT_K") == wanted


def test_an_int8_file_of_the_first_release_gains_the_key_that_vllm_needs(tmp_path):
    target = make_target(SMALL, "target=vllm", "dtype=int8", f"out={tmp_path}")
    target.path().parent.mkdir(parents=True)
    target.path().write_text(json.dumps({"7": ENTRY}))
    target.write([])
    assert json.loads(target.path().read_text())["7"] == ENTRY | {"SPLIT_K": 1}


@pytest.mark.parametrize(("method", "wna16"), [("awq", True), ("compressed-tensors", False)])
def test_the_command_suits_the_checkpoint(tmp_path, method, wna16):
    config = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 8}
    config |= {"num_experts_per_tok": 2, "quantization_config": {"quant_method": method, "bits": 4}}
    (folder := tmp_path / "it's $(mine)").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    for server in ("vllm", "sglang"):
        target = make_target(f"target={server} dtype=int4 hw=h20", f"hf_model={folder}/config.json")
        words = shlex.split(target.closing_lines()[-1])
        assert str(folder) in words and ("moe_wna16" in words) == wna16


def test_a_broken_output_file_stops_the_job_and_is_kept(tmp_path):
    path = make_target(SMALL, "target=vllm", f"out={tmp_path}").path()
    path.parent.mkdir(parents=True)
    path.write_text("{oops")
    with pytest.raises(TunerError, match="not valid JSON"):
        make_target(SMALL, "target=vllm", f"out={tmp_path}")
    assert path.read_text() == "{oops"


def test_the_search_starts_from_the_users_file_with_its_depth_clamped(tmp_path, monkeypatch):
    name = make_target(SMALL, "dtype=fp8", "target=vllm").path().name
    (tmp_path / name).write_text(json.dumps({"1": ENTRY | {"GROUP_SIZE_M": 64, "maxnreg": 96}}))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    for more in (["target=vllm"], ["target=sglang", f"server.start={tmp_path}"]):
        target = make_target(SMALL, "dtype=fp8", *more)
        first = target.propose(Cell(8), {target.default(Cell(8)): 100.0})[0]
        assert first == ServerTile(16, 64, 128, 64, 4, 3, options=(("maxnreg", 96),))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model=glm45 ep=8 target=vllm", ["VLLM_TUNED_CONFIG_FOLDER=", "-tp 8 --enable-expert-parallel --moe-backend triton"]),
        ("model=glm45 tp=8 target=sglang", ["SGLANG_MOE_CONFIG_DIR=", "--moe-runner-backend triton", "sglang serve", "picks its Triton back end"]),
        ("model=glm45 dtype=int4 target=vllm", ["--quantization moe_wna16 --moe-backend triton", "compressed-tensors"]),
        ("model=glm45 dtype=int8 target=sglang", ["MODEL --tp-size 1 --quantization moe_wna16\n"]),
    ],
)  # fmt: skip
def test_the_closing_lines_give_the_variable_and_the_flag(overrides, words):
    target = make_target(overrides, "hw=h20")
    text = "\n".join(target.closing_lines() + target.notes())
    assert all(word in text for word in [*words, str(target.job.folder.resolve())])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=gpt_oss_20b dtype=mxfp4 hw=h20 target=vllm", "no mxfp4 path"),
        ("model=qwen3_30b dtype=fp8 hw=a100 target=vllm", "no fp8 units"),
        ("model=glm45_air dtype=fp8 tp=8 hw=h20 target=sglang", "multiple of 32"),
        ("model=qwen3_30b hw=h20 target=vllm passes=backward", "no backward pass"),
        ("model=qwen3_30b hw=h20 target=vllm server.start=absent.json", "cannot be read"),
        ("model=qwen3_30b hw=h20 target=sglang server.triton_version=new", "such as 3.8.0"),
    ],
)
def test_what_a_server_cannot_do_is_refused(overrides, message):
    with pytest.raises(TunerError, match=message):
        make_target(overrides).path()


def test_measuring_without_the_server_gets_an_install_hint(monkeypatch):
    monkeypatch.setattr(common, "find_spec", lambda name: None)
    job = replace(make_target(SMALL, "target=vllm").job, device="cuda:0")
    with pytest.raises(TunerError, match="pip install vllm"):
        get_target(job).versions()


def test_a_moved_entry_point_names_the_release_tested(tmp_path, monkeypatch):
    (tmp_path / "later_vllm").mkdir()
    (tmp_path / "later_vllm" / "fused_moe.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # so that it is restored
    with pytest.raises(TunerError, match=r"override_config.*tested with vLLM 0\.\d+"):
        common.import_from(replace(VLLM, package="later_vllm"), "fused_moe", "override_config")
