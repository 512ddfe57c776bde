"""The layers and adapters that commit c9a5c8e saved still load whole, and mean the same."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp

import moe
from tests.nn.layers import resume_sample
from tests.support.oracle import assert_close
from tests.support.paths import SAMPLES

pytestmark = [
    pytest.mark.usefixtures("plain"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def samples(kind):
    paths = sorted((SAMPLES / "c9a5c8e" / kind).glob("*.pt"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def assert_gives_its_output(layer, saved):
    tolerance = 1e-5 if saved["output"].dtype == torch.float32 else 0.008
    assert_close({"out": layer(saved["input"])}, {"out": saved["output"]}, tolerance)


@samples("state_dicts")
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_state_dict_loads_whole(path, device):
    saved = torch.load(path)
    layer = moe.MoELayer(**saved["options"], device=device)
    layer.load_state_dict(saved["state"], assign=device == "meta")
    state = layer.state_dict()
    assert_close(state, saved["state"], 0)
    assert all(state[name].dtype == tensor.dtype for name, tensor in saved["state"].items())
    assert_gives_its_output(layer, saved)


@samples("dcp")
def test_a_distributed_checkpoint_resumes_training(path):
    """tests/distributed also resumes them on two ranks."""
    resume_sample(path, moe.MoELayer)


@samples("pickles")
def test_a_pickled_layer_runs_trains_and_saves(path, tmp_path):
    saved = torch.load(path, weights_only=False)
    layer = saved["layer"]
    assert_gives_its_output(layer, saved)
    layer(saved["input"]).sum().backward()
    assert all(p.grad.any() for p in layer.parameters() if p.requires_grad)
    fresh = moe.MoELayer(**saved["options"])
    fresh.load_state_dict(layer.state_dict())
    dcp.save({"layer": fresh}, checkpoint_id=tmp_path)
    (again := copy.deepcopy(layer)).reset_parameters()
    dcp.load({"layer": again}, checkpoint_id=tmp_path)
    assert_gives_its_output(again, saved)
    if layer.experts.lora_rank:
        assert_gives_its_output(layer.merge_lora(), saved)


@samples("adapters")
def test_an_adapter_folder_loads(path):
    saved = torch.load(path)
    layer = moe.MoELayer(**saved["options"])
    layer.load_state_dict(saved["state"])
    layers = {"model.layers.0.mlp": layer}
    moe.load_lora(layers, path.with_suffix(""), interleaved=saved["interleaved"])
    assert_gives_its_output(layer, saved)
