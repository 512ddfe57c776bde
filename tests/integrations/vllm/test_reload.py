"""Packing frees memory, and each of vLLM's ways to change weights in place takes effect."""

from types import SimpleNamespace

import pytest
import torch

from tests.integrations.vllm.layers import SCHEMES, Checkpoint, batch, error, make_layer, run

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.xdist_group("vllm"),
    pytest.mark.usefixtures("engine", "plain"),
]
KINDS = [("moe", None), ("moe_bf12", None), ("moe", "block"), ("moe", "channel")]
CONFIG = SimpleNamespace(word_embeddings_untied_by_checkpoint=False, dtype=torch.bfloat16)


def start(checkpoint, backend, scheme=None, **fields):
    """A model of one layer, loaded by the steps of vLLM's `load_model`."""
    from vllm.model_executor.model_loader import reload, utils

    model = torch.nn.Sequential(make_layer(backend, scheme and SCHEMES[scheme][0], **fields))
    reload.record_metadata_for_reloading(model)
    checkpoint.load(model[0])
    utils.process_weights_after_loading(model, CONFIG, torch.get_default_device())
    return model


def stored_bytes(model):
    return sum(parameter.untyped_storage().nbytes() for parameter in model.parameters())


def addresses(model):
    return {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


def test_packing_frees_a_quarter_less_the_scales():
    checkpoint = Checkpoint()
    plain, packed = (stored_bytes(start(checkpoint, name)) for name in ("moe", "moe_bf12"))
    assert packed == plain * 3 // 4 + 4 * (4 * 3 * 128)


@pytest.mark.parametrize(("backend", "scheme"), KINDS)
@pytest.mark.parametrize("way", ["layerwise", "direct", "load_weights"])
def test_reloaded_weights_take_effect_where_cuda_graphs_read(way, backend, scheme, monkeypatch):
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload

    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct" if way == "direct" else "layerwise")
    model, inputs = start(Checkpoint(scheme), backend, scheme), batch()
    before = addresses(model), stored_bytes(model)
    run(model[0], *inputs)
    for gain in (3.0, 0.5):
        new = Checkpoint(scheme, gain=gain)
        if way != "load_weights":
            start_reload(model)
        new.load(model[0])
        if way != "load_weights":
            finish_reload(model, CONFIG, torch.get_default_device())
        assert error(run(model[0], *inputs), new.expected(*inputs)) < (0.08 if scheme else 0.01)
        assert (addresses(model), stored_bytes(model)) == before


def test_a_packed_rank_reloads_its_own_experts_one_by_one_or_all_at_once():
    new = Checkpoint(gain=3.0)
    wanted, found = (start(it, "moe_bf12", ep=2, rank=1)[0] for it in (new, Checkpoint()))
    new.load(found)
    assert all(map(torch.equal, found.parameters(), wanted.parameters()))
    wanted, found = (start(it, "moe_bf12")[0] for it in (new, Checkpoint()))
    down = found.w2_weight
    down.weight_loader(down, new.exact["down"].bfloat16(), "w2_weight", "w2", 0)
    assert torch.equal(down, wanted.w2_weight)


@pytest.mark.parametrize(("backend", "scheme"), KINDS)
def test_the_balancer_moves_whole_experts_also_after_a_reload(backend, scheme):
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload

    (layer,) = model = start(Checkpoint(scheme), backend, scheme)
    start_reload(model)
    Checkpoint(scheme).load(layer)
    finish_reload(model, CONFIG, torch.get_default_device())
    x, ids, weights = batch()
    before = run(layer, x, ids, weights)
    for rows in layer.get_expert_weights():
        rows.view(torch.uint8).copy_(rows.view(torch.uint8).flip(0))
    assert error(run(layer, x, 3 - ids, weights), before.float()) < 0.01
