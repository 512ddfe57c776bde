"""What the first release saved still loads whole, and means the same."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch

import moe
from moe.distributed.shards import Shard
from moe.reference import relative_error
from moe.tables import lookup
from moe.tables.table import read_table
from moe.tiles.shape import Shape
from moe.tiles.tile import Tile
from tests.support.paths import SAMPLES
from tests.support.processes import run_python
from tests.support.tiles import GPUS
from tuner.bench.report import markdown
from tuner.bench.results import Results
from tuner.tune.journal import read_journal

STATE_DICTS = sorted((SAMPLES / "state_dicts_v1").glob("*.pt"))


def test_no_format_of_the_first_release_lacks_a_sample():
    formats = {"bf16", "fp16", "fp32", "fp8", "fp8_channel", "fp8_tensor", "int8", "int4", "mxfp4"}
    assert formats <= {path.stem for path in STATE_DICTS}


def loaded(path, device):
    saved = torch.load(path, map_location=device, weights_only=True)
    layer = moe.MoELayer(**saved["options"], device=device)
    layer.load_state_dict(saved["state"])
    return layer, saved


@pytest.mark.parametrize("path", STATE_DICTS, ids=lambda path: path.stem)
def test_a_state_dict_loads_whole(path):
    layer, saved = loaded(path, "cpu")
    again = layer.state_dict()
    assert again.keys() == saved["state"].keys()
    for name, tensor in saved["state"].items():
        assert (again[name].shape, again[name].dtype) == (tensor.shape, tensor.dtype), name
        assert torch.equal(again[name].float(), tensor.float()), name


@pytest.mark.parametrize("path", STATE_DICTS, ids=lambda path: path.stem)
@torch.no_grad()
def test_a_state_dict_gives_its_output(path, device, plain):
    layer, saved = loaded(path, device)
    # On a GPU the kernels may round the activations to fp8.
    tolerance = 0.06 if device == "cuda" and "fp8" in path.stem else 0.008
    assert relative_error(layer(saved["input"]), saved["output"]) < tolerance


@pytest.mark.parametrize("split", ["tp", "ep"])
def test_the_parts_of_a_split_layer_make_the_whole(split, plain):
    """tests/distributed loads them on two ranks."""
    first, second = (torch.load(SAMPLES / "split_v1" / f"{split}_rank{r}.pt") for r in (0, 1))
    state = {}
    for name, tensor in first["state"].items():
        if isinstance(tensor, Shard):
            (cut,) = (cut for cut in tensor.cuts if cut.ranks > 1)
            parts = (
                rank["state"][name].local.chunk(cut.parts, cut.dim) for rank in (first, second)
            )
            tensor = torch.cat([run for pair in zip(*parts, strict=True) for run in pair], cut.dim)
        state[name] = tensor
    layer = moe.MoELayer(**first["options"])
    layer.load_state_dict(state)
    assert relative_error(layer(first["input"]), first["output"]) < 1e-5


def test_importing_moe_is_enough_to_load_a_split_layer():
    path = SAMPLES / "split_v1" / "tp_rank1.pt"
    assert b"moe.shards\n_rebuild" in path.read_bytes()
    script = f"import moe, torch; print(torch.load({str(path)!r})['state']['experts.down'].shape)"
    assert run_python("-c", script).strip() == "torch.Size([4, 8, 4])"


@pytest.mark.filterwarnings("ignore:.* was tuned with Triton")
def test_a_measured_table_is_found_by_its_name_and_gives_every_tile(tmp_path):
    name = "E=128,N=768,device_name=NVIDIA_H100_80GB_HBM3,dtype=bf16,H=2048,top_k=8,gated=True.json"
    path = shutil.copy(SAMPLES / "table_h100_v1.json", tmp_path / name)
    shape, found = Shape(2048, 768, 128, 128, 8, True, "bf16"), {}
    with lookup.tables_from([tmp_path], shipped=False):
        for (tokens, pass_name), entry in read_table(path).items():
            assert entry.provenance.source == "measured"
            tiles = lookup.tuned_tiles(shape, tokens, GPUS["sm_90"], pass_name)
            found.setdefault(str(tokens), {}).update({n: t.to_json() for n, t in tiles.items()})
    assert found == json.loads(path.read_text())["configs"]


def test_a_journal_gives_every_trial_and_its_tiles():
    path = SAMPLES / "journal_moe_v1.jsonl"
    lines = read_journal(path)
    assert lines == [json.loads(text) for text in path.read_text().splitlines()]
    for line in lines:
        assert Shape(**line["shape"]).hidden_size == 64
        assert all(Tile.from_json(tile).to_json() == tile for tile in line["tiles"].values())


def test_benchmark_results_load_whole_and_give_their_report():
    path = SAMPLES / "bench_v1.json"
    results, saved = Results.read(path), json.loads(path.read_text())
    assert holds({"format_version": 1, **asdict(results)}, saved)
    report = markdown(results)
    assert "1.00x over the best peer (geometric mean of 2 cells)" in report
    assert "| custom_bf16 | 5 | 0.3 | 10.0 | 10.0 | 10.0 |" in report


def holds(found, saved):
    """Whether `found` equals `saved`, but for keys that were added since."""
    if isinstance(saved, dict):
        return all(name in found and holds(found[name], value) for name, value in saved.items())
    if isinstance(saved, list):
        return len(found) == len(saved) and all(map(holds, found, saved))
    return found == saved
