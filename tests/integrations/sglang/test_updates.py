"""Weights that change in a running server, and the memory that packed ones free."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe.formats.weight import QuantizedWeight
from moe.reference import relative_error
from tests.integrations.sglang.layers import Checkpoint, finish, routed, run, served, tolerance

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("sglang")]

CONVERTED = [
    ("moe_bf12", "bf16"),
    ("moe_fp7", "fp8"),
    ("moe_a8", "int4"),
    *(("moe", kind) for kind in ("fp8_online", "int4_zeros", "int8", "awq", "gptq_int8")),
]
READ_IN_PLACE = [("moe", kind) for kind in ("bf16", "fp8_static", "nvfp4", "deepseek_v4")]


def tensors_of(layer):
    for it in served(layer).values():
        if isinstance(it, QuantizedWeight):
            yield from it.tensors().values()
        elif isinstance(it, torch.Tensor):
            yield it


def held_bytes(layer):
    storages = (it.untyped_storage() for it in (*layer.parameters(), *tensors_of(layer)))
    return sum({it.data_ptr(): it.nbytes() for it in storages}.values())


@pytest.mark.parametrize(("backend", "kind"), CONVERTED + READ_IN_PLACE)
def test_an_update_of_some_matrices_keeps_the_others_and_every_address(backend, kind, start, plain):
    start(backend)
    old, new = (Checkpoint.random(kind) for _ in range(2))
    layer = old.build()
    before = [tensor.data_ptr() for tensor in tensors_of(layer)], held_bytes(layer)
    changed = [(0, "down"), (1, "gate"), (1, "up")]
    new.load(layer, changed)
    finish(layer)
    assert old.error(layer) > 0.3
    old.exact |= {key: new.exact[key] for key in changed}
    assert old.error(layer) < tolerance(layer)
    assert ([tensor.data_ptr() for tensor in tensors_of(layer)], held_bytes(layer)) == before


@pytest.mark.parametrize(("backend", "kind"), CONVERTED)
def test_the_balancer_moves_converted_experts(backend, kind, start, plain):
    from sglang.srt.layers.moe.utils import filter_moe_weight_param_global_expert

    start(backend)
    layer = Checkpoint.random(kind).build()
    x, ids, weights = routed(layer)
    before = run(layer, x, ids, weights)
    for name, parameter in layer.named_parameters():
        if filter_moe_weight_param_global_expert(name, parameter, layer.num_local_experts):
            parameter.data.copy_(torch.stack((parameter[1], parameter[0])))
    assert relative_error(run(layer, x, 1 - ids, weights), before) < 0.005


@pytest.mark.parametrize(
    ("backend", "kind", "share"), [("moe_bf12", "bf16", 0.77), ("moe_fp7", "fp8", 0.88)]
)
def test_packing_frees_memory_and_leaves_nothing_under_the_old_name(backend, kind, share, start):
    checkpoint = Checkpoint.random(kind)
    start()
    whole = held_bytes(checkpoint.build())
    start(backend)
    layer = checkpoint.build()
    assert held_bytes(layer) < share * whole
    assert layer.w13_weight.numel() == layer.w2_weight.numel() == 0
    assert "direct" in layer._direct_weight_update_error


def test_one_layer_at_a_time_is_unpacked_in_any_order_and_from_any_thread(start, plain):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    start("moe_bf12")
    model = torch.nn.ModuleList(Checkpoint.random("bf16").build() for _ in range(3))
    new = [Checkpoint.random("bf16") for _ in model]
    DefaultModelLoader.restore_weights_before_loading(model, model[0].w2_weight.device)
    assert not any(layer.w2_weight.numel() for layer in model)
    with ThreadPoolExecutor(4) as pool:
        pairs = list(zip(new, model, strict=True))
        loads = [pool.submit(it.load, layer, [key]) for key in new[0].exact for it, layer in pairs]
    assert not any(load.result() for load in loads)
    assert sum(layer.w2_weight.numel() > 0 for layer in model) == 1
    finish(model)
    assert all(it.error(layer) < tolerance(layer) for it, layer in pairs)


def test_an_update_with_nan_is_refused_and_leaves_the_layer_as_it_was(start, plain):
    start("moe_bf12")
    old, new = (Checkpoint.random("bf16") for _ in range(2))
    layer = old.build()
    new.tensors[1, "up"]["weight"][0, 0] = torch.nan
    new.load(layer)
    with pytest.raises(ValueError, match="NaN"):
        finish(layer)
    assert old.error(layer) < tolerance(layer)
    assert layer.w13_weight.numel() == 0


def test_an_update_that_fp7_harms_says_so(start, lines):
    start("moe_fp7")
    layer, new = Checkpoint.random("fp8").build(), Checkpoint.random("fp8")
    for expert in range(2):  # fp7 rounds such small values coarsely.
        values = new.tensors[expert, "down"]["weight"]
        values.copy_(torch.randn(values.shape))
    new.load(layer)
    finish(layer)
    assert len(lines()) == 1 and "Restart to run them in fp8" in lines()[0]
