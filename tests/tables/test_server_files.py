"""Reading the servers' files."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from moe.tables import server_files
from moe.tables.server_names import NAME, SGLANG, VLLM
from moe.tiles.gpu import Gpu
from moe.tiles.limits import pass_refusal
from moe.tiles.shape import Shape
from tests.tuner.targets.common import ENTRY

GPU = Gpu("NVIDIA H200 NVL", "sm_90", 132, 232448, 60 * 2**20, 4.8, 989)
SHAPE = Shape(4096, 192, 128, 128, 8, True, "fp8", (64, 128), (128, 64))
VLLM_NAME = "E=128,N=192,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[64,64].json"
SGLANG_NAME = "E=128,N=192,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape=[64, 128].json"


def save(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(body if isinstance(body, str) else json.dumps(body))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hand_edited_file_loads(tmp_path, encoding):
    body = {"64": ENTRY | {"BLOCK_SIZE_M": 32}, "triton_version": "3.5.1", "32": ENTRY}
    path = tmp_path / VLLM_NAME
    path.write_bytes(json.dumps(body, indent=2).replace("\n", "\r\n").encode(encoding))
    file = server_files.read(path)
    assert file.triton_version == "3.5.1"
    # At 48 the two tie, and the servers take the one that comes first.
    assert [file.entry(tokens)["BLOCK_SIZE_M"] for tokens in (1, 47, 48, 999)] == [16, 16, 32, 32]
    assert file.covers(48)
    assert not file.covers(2048)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('{"1": {"BLOCK_SIZE_M": 16,}}', "not valid JSON.*line 1"),
        ("", "not valid JSON"),
        ('{"1": {}, "1": {}}', "key '1' appears twice"),
        ({"1": ENTRY, "01": ENTRY}, "key '01'.*twice"),
        ([ENTRY], "holds a list"),
        ({}, "no entry"),
        ({"comment": "mine"}, "key 'comment'.*token count"),
        ({"8": 3}, "key '8'.*no tile"),
        ({"8": ENTRY | {"BLOCK_SIZE_M": "16"}}, "key '8'.*BLOCK_SIZE_M='16'"),
        ({"8": ENTRY | {"BLOCK_SIZE_N": 48}}, "key '8'.*BLOCK_SIZE_N=48"),
        ({"8": ENTRY | {"num_wraps": 4}}, "key '8'.*'num_wraps'"),
        ({"8": ENTRY | {"kpack": [2]}}, "key '8'.*kpack"),
        ({"8": {"BLOCK_SIZE_M": 16}}, "key '8'.*BLOCK_SIZE_N is missing"),
    ],
)
def test_a_broken_file_is_refused_by_file_and_key(tmp_path, body, message):
    with pytest.raises(ValueError, match=message) as refusal:
        server_files.read(save(tmp_path / VLLM_NAME, body))
    assert VLLM_NAME in str(refusal.value)


def test_an_entry_becomes_tiles_that_our_kernels_can_run(tmp_path):
    save(tmp_path / VLLM_NAME, {"8": ENTRY | {"BLOCK_SIZE_M": 8, "waves_per_eu": 2, "SPLIT_K": 1}})
    tiles = server_files.find(tmp_path, SHAPE, GPU).tiles(SHAPE, 8)
    assert pass_refusal(tiles, SHAPE, 8, GPU) is None
    assert (tiles["up"].block_k, tiles["down"].block_k) == (128, 64)


def test_a_down_file_gives_the_second_tile_where_it_has_one(tmp_path):
    save(tmp_path / VLLM_NAME, {"8": ENTRY})
    down = {"8": {"USE_TMA": False}, "64": ENTRY | {"BLOCK_SIZE_N": 128}}
    save(tmp_path / VLLM_NAME.replace(".json", "_down.json"), down)
    file = server_files.find(tmp_path, SHAPE, GPU)
    assert [file.tiles(SHAPE, tokens)["down"].block_n for tokens in (8, 64)] == [64, 128]


def test_an_entry_may_hold_a_tile_for_each_gemm(tmp_path):
    path = tmp_path / "E=128,N=192,device_name=AMD_Instinct_MI350X,dtype=nvfp4_emulation.json"
    second = ENTRY | {"BLOCK_SIZE_N": 128, "COMPACT_SCALE_LOAD": True}
    tiles = server_files.read(save(path, {"8": {"fc1": ENTRY, "fc2": second}})).tiles(SHAPE, 8)
    assert (tiles["up"].block_n, tiles["down"].block_n) == (64, 128)
    with pytest.raises(ValueError, match=r"key '8'.*fc2"):
        server_files.read(save(path, {"8": {"fc1": ENTRY}}))


def test_sglangs_folders_are_searched_in_its_order(tmp_path):
    assert server_files.find(tmp_path, SHAPE, GPU) is None
    (tmp_path / "configs" / "triton_old").mkdir(parents=True)
    for folder in ("configs/triton_2_9_0", "configs/triton_2_10_0", server_files.version_folder()):
        path = save(tmp_path / folder / SGLANG_NAME, {"8": ENTRY})
        assert server_files.find(tmp_path, SHAPE, GPU).path == path


@pytest.mark.parametrize(
    "server",
    [
        pytest.param(it, id=it.package, marks=getattr(pytest.mark, it.package))
        for it in (VLLM, SGLANG)
    ],
)
def test_every_shipped_file_loads_or_is_refused_with_its_reason(server):
    spec = find_spec(server.package)
    paths = list((Path(spec.origin).parent / server.shipped_folder).rglob("*.json"))
    assert len(paths) > 300
    for path in paths:
        if (name := NAME.fullmatch(path.name)) and not name["backend"]:
            assert server_files.read(path).entries
        else:
            with pytest.raises(ValueError, match=r"back end|token count"):
                server_files.read(path)
