"""Packing frees memory, and each of vLLM's ways to update, move or save weights takes effect."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.integrations.vllm.layers import (
    Checkpoint,
    batch,
    checkpoint_of,
    error,
    run,
    weights_of,
)

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.xdist_group("vllm"),
    pytest.mark.usefixtures("engine", "plain"),
]
FP8 = ("block", "channel")
PACKED = [("moe_bf12", None), ("moe_fp7", "block")]
# Each of the weight-only kinds converts other tensors, or converts them in another way.
CONVERTED = ("gpt_oss", "int4_g32", "int4_zeros", "int8", "nvfp4", "awq", "gptq_int8")
KINDS = [*PACKED, *(("moe", kind) for kind in (None, "block", "channel", *CONVERTED))]
CONFIG = SimpleNamespace(word_embeddings_untied_by_checkpoint=False, dtype=torch.bfloat16)


def build(checkpoint, backend, **fields):
    """An empty model of one layer."""
    from vllm.model_executor.model_loader import reload

    model = torch.nn.Sequential(checkpoint.layer(backend, **fields))
    reload.record_metadata_for_reloading(model)
    return model


def process(model):
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    process_weights_after_loading(model, CONFIG, torch.get_default_device())
    return model


def start(checkpoint, backend, **fields):
    """By the steps of vLLM's `load_model`."""
    model = build(checkpoint, backend, **fields)
    checkpoint.load(model[0])
    return process(model)


def update(model, checkpoint):
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload

    start_reload(model)
    checkpoint.load(model[0])
    finish_reload(model, CONFIG, torch.get_default_device())


def stored_bytes(model):
    return sum(parameter.untyped_storage().nbytes() for parameter in model.parameters())


def addresses(model):
    return {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


def is_right(model, checkpoint):
    inputs = checkpoint.batch()
    bound = 0.08 if checkpoint.scheme in FP8 else 0.01
    return error(run(model[0], *inputs), checkpoint.expected(*inputs)) < bound


def test_bf12_frees_a_quarter_less_the_scales_by_default(warnings_of_vllm):
    checkpoint = Checkpoint()
    plain, packed = (stored_bytes(start(checkpoint, name)) for name in ("moe", "moe_bf12"))
    assert packed == plain * 3 // 4 + 4 * (4 * 3 * 128) and not warnings_of_vllm


def test_fp7_frees_an_eighth(warnings_of_vllm):
    checkpoint = Checkpoint("block")
    plain, packed = (stored_bytes(start(checkpoint, name)) for name in ("moe", "moe_fp7"))
    assert plain - packed == 4 * 3 * 128 * 128 // 8 and not warnings_of_vllm


def with_small_values():
    """fp7 rounds values under 4 to halves, which matters only if a block has no others."""
    checkpoint = Checkpoint("block")
    for name, tensor in checkpoint.tensors.items():
        scale = 128.0 if "scale" in name else 1 / 128
        checkpoint.tensors[name] = (tensor.float() * scale).to(tensor.dtype)
    return checkpoint


def test_a_layer_that_fp7_would_harm_stays_in_fp8_with_one_line(warnings_of_vllm):
    model = start(checkpoint := with_small_values(), "moe_fp7")
    update(model, checkpoint)
    assert weights_of(model[0])["down"].format == "fp8" and is_right(model, checkpoint)
    (line,) = warnings_of_vllm
    assert "of experts in fp8: fp7 would add an error of" in line and "0.5%" in line


def test_an_update_that_fp7_harms_says_so(warnings_of_vllm):
    update(start(Checkpoint("block"), "moe_fp7"), with_small_values())
    assert sum("Restart to run them in fp8" in line for line in warnings_of_vllm) == 1


def test_gpt_oss_keeps_the_direct_reload_which_alone_reaches_its_experts():
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload

    model, new = start(Checkpoint(), "moe_bf12", activation="swigluoai"), Checkpoint().exact["down"]
    start_reload(model)
    model[0].w13_weight.zero_()
    model[0].w2_weight.copy_(new)  # Its loader does this.
    finish_reload(model, CONFIG, torch.get_default_device())
    assert error(weights_of(model[0])["down"].dequantize(), new) < 1e-4


def test_a_direct_reload_that_was_asked_for_keeps_the_memory_and_says_so(
    warnings_of_vllm, monkeypatch
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    assert weights_of(start(Checkpoint(), "moe_bf12")[0])["down"].format == "bf12"
    assert sum("frees no memory" in line for line in warnings_of_vllm) == 1


@pytest.mark.parametrize(("backend", "scheme"), KINDS)
@pytest.mark.parametrize("way", ["auto", "layerwise", "direct", "load_weights"])
def test_reloaded_weights_take_effect_where_cuda_graphs_read(way, backend, scheme, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "auto" if way == "load_weights" else way)
    model = start(first := checkpoint_of(scheme), backend)
    before = addresses(model), stored_bytes(model)
    assert is_right(model, first)
    for new in (checkpoint_of(scheme, gain=3.0), first):
        if way == "load_weights":
            new.load(model[0])
            assert is_right(model, new)
            process(model)  # Some trainers do, and it must convert nothing twice.
        else:
            update(model, new)
        assert is_right(model, new) and (addresses(model), stored_bytes(model)) == before


@pytest.mark.parametrize(
    ("backend", "scheme", "name", "value"),
    [
        ("moe", "nvfp4", "2.down_proj.weight_global_scale", 0.0),
        ("moe", "awq", "2.up_proj.scales", torch.nan),
        ("moe_fp7", "block", "2.down_proj.weight_scale_inv", torch.inf),
    ],
)
def test_an_unset_scale_is_refused_as_it_loads(engine, monkeypatch, backend, scheme, name, value):
    # The failed update would leave this set for the tests that follow.
    lifecycle = "vllm.model_executor.model_loader.reload.lifecycle"
    monkeypatch.setattr(f"{lifecycle}._weight_update_active", False)
    broken = Checkpoint(scheme)
    broken.tensors[name].fill_(value)
    message = "of experts has scales that are .* for expert 2"
    with pytest.raises(ValueError, match=message):
        start(broken, backend)
    engine.load_config.load_format = "dummy"
    model = start(broken if backend == "moe" else Checkpoint(scheme), backend)
    with pytest.raises(ValueError, match=message):
        update(model, broken)


@pytest.mark.parametrize("unset", [torch.nan, 1e20])
def test_an_unset_input_scale_harms_no_expert(unset):
    checkpoint = Checkpoint("static")
    checkpoint.tensors["3.down_proj.input_scale"] = torch.tensor([unset])
    assert float(weights_of(start(checkpoint, "moe")[0])["down"].input_scale) < 0.06


def test_a_packed_rank_reloads_its_own_experts_one_by_one_or_all_at_once():
    new = Checkpoint(gain=3.0)
    wanted, found = (start(it, "moe_bf12", ep=2, rank=1)[0] for it in (new, Checkpoint()))
    new.load(found)
    assert all(map(torch.equal, found.parameters(), wanted.parameters()))
    wanted, found = (start(it, "moe_bf12")[0] for it in (new, Checkpoint()))
    down = found.w2_weight
    down.weight_loader(down, new.exact["down"].bfloat16(), "w2_weight", "w2", 0)
    assert torch.equal(down, wanted.w2_weight)


def test_a_sparse_patch_changes_only_its_weights():
    patches = pytest.importorskip("vllm.model_executor.model_loader.checkpoint_weight_patch")
    (layer,) = start(Checkpoint(), "moe_bf12")
    expected = weights_of(layer)["down"].dequantize()
    expected[2, 1, 5] = 0.25
    values, places = torch.tensor([0.25]), torch.tensor([128 + 5])
    patch = patches.CheckpointWeightPatch(
        "2.down_proj.weight", (128, 128), torch.bfloat16, values, places
    )
    model = SimpleNamespace(load_weights=lambda weights: list(layer.load_weights(weights)))
    patches.load_checkpoint_weight_patches(model, [patch])
    assert error(weights_of(layer)["down"].dequantize(), expected) < 1e-6


@pytest.mark.parametrize(("backend", "scheme"), KINDS)
def test_the_balancer_moves_whole_experts_after_a_reload_and_a_resize(backend, scheme, monkeypatch):
    from vllm.model_executor.layers.fused_moe import eep_reconfigure, modular_kernel
    from vllm.model_executor.layers.fused_moe.fused_moe_modular_method import FusedMoEModularMethod

    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    (layer,) = model = start(checkpoint_of(scheme), backend)
    update(model, checkpoint_of(scheme, gain=2.0))
    x, ids, weights = batch()
    before, method = run(layer, x, ids, weights), layer.quant_method
    assert method.supports_eplb
    dispatcher, old = method.moe_kernel.prepare_finalize, method.moe_kernel.fused_experts
    experts = eep_reconfigure._make_eep_experts(method, old, dispatcher, layer.moe_config)
    kernel = modular_kernel.FusedMoEKernel(dispatcher, experts)
    layer._replace_quant_method(FusedMoEModularMethod(method, kernel))
    for rows in layer.get_expert_weights():
        rows.view(torch.uint8).copy_(rows.view(torch.uint8).flip(0))
    assert error(run(layer, x, 3 - ids, weights), before.float()) < 0.01


@pytest.mark.parametrize(("backend", "scheme"), KINDS)
def test_a_sharded_state_loads_as_it_was_saved(backend, scheme, tmp_path):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

    checkpoint, alone = checkpoint_of(scheme), SimpleNamespace(world_size=1, rank_in_group=0)
    saved, model = start(checkpoint, backend), build(checkpoint, backend)
    source = SimpleNamespace(model=str(tmp_path), model_weights=None, revision=None)
    with patch.multiple("vllm.distributed.parallel_state", _TP=alone, _PP=alone):
        ShardedStateLoader.save_model(saved, str(tmp_path))
        ShardedStateLoader(LoadConfig()).load_weights(model, source)
    inputs = checkpoint.batch()
    assert torch.equal(run(process(model)[0], *inputs), run(saved[0], *inputs))
    assert is_right(saved, checkpoint)


@pytest.mark.parametrize(("backend", "scheme"), [it for it in KINDS if it[1] != "channel"])
def test_another_process_can_share_the_converted_weights(backend, scheme):
    """`--load-format ipc_cache` and `model_share` install tensors that have no loaders."""
    from vllm.model_executor.utils import weights_already_processed

    checkpoint = checkpoint_of(scheme)
    (owner,), model = start(checkpoint, backend), build(checkpoint, backend)
    shared = {id(it): torch.nn.Parameter(it.data, False) for it in owner.parameters()}
    for name, parameter in owner.named_parameters(remove_duplicate=False):
        model[0].register_parameter(name, shared[id(parameter)])
    with weights_already_processed():
        process(model)
    assert is_right(model, checkpoint) and is_right([owner], checkpoint)
    assert addresses(model[0]) == addresses(owner)
