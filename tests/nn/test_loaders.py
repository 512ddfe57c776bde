"""Whatever loads a layer, its format, scales and adapters arrive, or nothing changes."""

import copy
from unittest.mock import Mock

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import load_checkpoint_in_model
from safetensors.torch import load_model, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.func import functional_call

import moe
from moe.formats.registry import FORMATS
from tests.nn.layers import LATENT, with_lora
from tests.support.oracle import BIASED, EVERYTHING, SIZES, assert_close, make_layer

pytestmark = [
    pytest.mark.usefixtures("plain"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
QUANTIZED = [name for name, format in FORMATS.items() if format.quantize]
KINDS = {
    "plain": lambda layer: layer,
    "fp8": lambda layer: layer.quantize("fp8"),
    "mxfp8": lambda layer: layer.quantize("mxfp8"),
    "int8": lambda layer: layer.quantize("int8"),
    "int4": lambda layer: layer.quantize("int4"),
    "int4_a8": lambda layer: layer.quantize("int4_a8"),
    "zeros": lambda layer: layer.quantize("int4", zero_point=True),
    "dynamic": lambda layer: layer.quantize("fp8_tensor"),
    "static": lambda layer: layer.quantize("fp8_tensor", input_scale=0.01),
    "lora": lambda layer: with_lora(layer, alpha=0.7),
    "other alpha": lambda layer: with_lora(layer, alpha=100),
    "other rank": lambda layer: with_lora(layer, rank=2),
    "qlora": lambda layer: with_lora(layer.quantize("int4", zero_point=True), alpha=0.7),
    "other qlora": lambda layer: with_lora(layer.quantize("int4", zero_point=True), alpha=100),
}


def build(kind, **options):
    return KINDS[kind](make_layer(**{"dtype": torch.bfloat16} | options))


def tokens():
    return torch.randn(5, 64, device="cpu").bfloat16()


def by_dcp(layer, state, folder):
    dcp.save({"layer": state}, checkpoint_id=folder)
    dcp.load({"layer": layer}, checkpoint_id=folder)
    return layer


def by_dcp_in_place(layer, state, folder):
    dcp.save(state, checkpoint_id=folder)
    dcp.load(layer.state_dict(), checkpoint_id=folder)
    return layer


def by_accelerate(layer, state, folder):
    save_file(state, path := str(folder / "model.safetensors"))
    load_checkpoint_in_model(layer, path, device_map={"": "cpu"})
    return layer


def by_accelerate_from_pickle(layer, state, folder):
    torch.save(state, path := str(folder / "model.bin"))
    return accelerate.load_checkpoint_and_dispatch(layer, path, device_map={"": "cpu"})


def by_functional_call(layer, state, folder):
    return lambda x: functional_call(layer, state, (x,))


def by_load_state_dict(layer, state, folder):
    layer.load_state_dict(state, strict=False)
    return layer


def by_assigning(layer, state, folder):
    layer.load_state_dict(state, assign=True)
    return layer


def by_safetensors(layer, state, folder):
    save_file(state, path := folder / "model.safetensors")
    load_model(layer, path)
    return layer


def by_set_model_state_dict(layer, state, folder):
    set_model_state_dict(layer, dict(state), options=StateDictOptions(full_state_dict=True))
    return layer


BY_NAME = by_dcp, by_dcp_in_place, by_accelerate, by_functional_call
ADOPTING = by_load_state_dict, by_assigning, by_safetensors, by_set_model_state_dict
REFUSALS = ValueError, RuntimeError, dcp.CheckpointException
UNLIKE = [
    ("fp8", "plain"),
    ("mxfp8", "plain"),
    ("int8", "plain"),
    ("zeros", "int4"),
    ("int4", "zeros"),
    ("int8", "int4"),
    ("int4_a8", "int4"),
    ("mxfp8", "fp8"),
    ("static", "dynamic"),
    ("dynamic", "static"),
    ("lora", "plain"),
    ("qlora", "zeros"),
]


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """accelerate's own full collection after each file takes longer than the test."""
    monkeypatch.setattr("accelerate.utils.modeling.gc", Mock())


def assert_refused(layer, load, message):
    before, x = copy.deepcopy(layer), tokens()
    with pytest.raises(REFUSALS, match=message):
        load()(x)
    assert_close(layer.state_dict(), before.state_dict(), 0)
    assert [p.requires_grad for p in layer.parameters()] == [
        p.requires_grad for p in before.parameters()
    ]
    assert torch.equal(layer(x), before(x))


@pytest.mark.parametrize("load", [*BY_NAME, by_accelerate_from_pickle, *ADOPTING])
@pytest.mark.parametrize(("saved", "own"), [("lora", "other alpha"), ("qlora", "other qlora")])
def test_a_layer_that_was_prepared_alike_gets_everything(saved, own, load, tmp_path):
    source, layer, x = build(saved), build(own), tokens()
    before = layer(x)
    assert torch.equal(load(layer, source.state_dict(), tmp_path)(x), source(x))
    if load is by_functional_call:
        assert torch.equal(layer(x), before)
    else:
        assert layer.experts.alpha == 0.7
        assert_close(layer.state_dict(), source.state_dict(), 0)


@pytest.mark.parametrize("load", ADOPTING)
@pytest.mark.parametrize(("saved", "own"), UNLIKE)
def test_load_state_dict_takes_on_what_was_saved(saved, own, load, tmp_path):
    source, x = build(saved), tokens()
    assert torch.equal(load(build(own), source.state_dict(), tmp_path)(x), source(x))


@pytest.mark.parametrize("load", BY_NAME)
@pytest.mark.parametrize(("saved", "own"), [*UNLIKE, ("plain", "fp8")])
def test_a_loader_that_goes_by_name_is_refused_what_it_would_drop(saved, own, load, tmp_path):
    layer, state = build(own), build(saved).state_dict()
    assert_refused(layer, lambda: load(layer, state, tmp_path), r"load_state_dict\(\)")


@pytest.mark.parametrize("load", [by_dcp, by_accelerate_from_pickle])
@pytest.mark.parametrize(
    "options",
    [{"expert_bias": True}, {"selection_bias": True}, {"shared_intermediate_size": 8}],
    ids=str,
)
def test_a_part_that_the_layer_lacks_is_not_dropped(options, load, tmp_path):
    layer, state = build("plain"), build("plain", **options).state_dict()
    assert_refused(layer, lambda: load(layer, state, tmp_path), "saved one's keywords")


@pytest.mark.parametrize("load", [by_dcp, by_accelerate])
def test_scales_are_not_rounded_as_they_load(load, tmp_path):
    layer, state = build("int4"), build("int4", dtype=torch.float32).state_dict()
    assert_refused(layer, lambda: load(layer, state, tmp_path), "float32")


def test_dcp_keeps_what_fsdp_rounded_off_the_router(tmp_path):
    layer = make_layer(**BIASED)
    weight = torch.randn(4, 64)
    state = layer.state_dict() | {"router.weight": weight.bfloat16()}
    state["router.weight_remainder"] = weight - weight.bfloat16()
    assert torch.equal(by_dcp(layer, state, tmp_path).router.weight, weight)


UNSET = torch.full((4, 1, 1), torch.nan)


def changed(state, key, value=None):
    return {name: t for name, t in (state | {key: value}).items() if t is not None}


@pytest.mark.parametrize("parent", [False, True], ids=["alone", "in a model"])
@pytest.mark.parametrize(
    ("own", "saved", "key", "value", "message"),
    [
        ("plain", "lora", "experts.down_lora_b", torch.ones(4, 63, 4), "size mismatch"),
        ("plain", "lora", "experts.gate_up_lora_a", torch.ones(4), "size mismatch"),
        ("plain", "lora", "experts.gate_up_lora_a", None, "only some"),
        ("plain", "qlora", "experts.lora_alpha", torch.tensor(torch.nan), "finite"),
        ("plain", "qlora", "shared.down", torch.ones(3), "size mismatch for .*shared.down"),
        ("plain", "qlora", "experts.down_scales", None, "down_scales"),
        ("fp8", "fp8", "experts.down_scales", UNSET, "down.* expert 0|expert 0.*down"),
        ("plain", "fp8", "experts.format", None, r"first quantize\(\)"),
        ("plain", "plain", "experts.down", torch.ones(4, 64, 32).char(), "quantised weights"),
        ("zeros", "int4", "experts.format", None, "unlike this int4"),
        ("fp8", "plain", "", None, "not quantised"),
        ("other rank", "qlora", "", None, "rank 4"),
    ],
)
def test_a_refused_state_dict_changes_nothing(own, saved, key, value, message, parent):
    layer = build(own, **EVERYTHING)
    state = changed(build(saved, **EVERYTHING).state_dict(), key, value)
    model = torch.nn.Sequential(layer) if parent else layer
    state = {"0." * parent + name: tensor for name, tensor in state.items()}
    assert_refused(layer, lambda: model.load_state_dict(state, strict=False), message)


@pytest.mark.parametrize(
    ("key", "value", "message"), [("router.weight", None, "Missing"), ("x", 1, "Unexpected")]
)
def test_a_strict_load_checks_the_keys_first(key, value, message):
    layer, state = build("plain"), changed(build("qlora").state_dict(), key, value)
    assert_refused(layer, lambda: layer.load_state_dict(state), f"{message} key")


@pytest.mark.parametrize("load", [*BY_NAME, by_accelerate_from_pickle])
@pytest.mark.parametrize(("kind", "value"), [("fp8", torch.nan), ("int4_a8", 0), ("mxfp8", 255)])
def test_unset_scales_are_refused_before_anything_is_written(kind, value, load, tmp_path):
    layer, source = build(kind), build(kind)
    source.experts.down_scales[2] = value
    weights, state = source.experts.weights(), source.state_dict()
    assert_refused(layer, lambda: layer.experts.set_weights(*weights), "expert 2")
    assert_refused(layer, lambda: load(layer, state, tmp_path), "expert 2")


@pytest.mark.parametrize("load", [by_dcp_in_place, by_accelerate])
def test_a_blank_expert_may_have_scales_of_zero(load, tmp_path):
    source, x = build("int8"), tokens()
    source.experts.down[2] = source.experts.down_scales[2] = 0
    assert torch.equal(load(build("int8"), source.state_dict(), tmp_path)(x), source(x))


@pytest.mark.parametrize("own", ["plain", "other qlora"])
def test_the_parameters_and_buffers_are_the_whole_state(own):
    """They are all that ZeRO-3's `save_16bit_model` writes."""
    source, layer, x = build("qlora"), build(own), tokens()
    layer.load_state_dict(dict(source.named_parameters()) | dict(source.named_buffers()))
    assert torch.equal(layer(x), source(x))


@pytest.mark.parametrize("load", [by_assigning, by_accelerate])
def test_a_file_without_a_format_loads_into_a_layer_that_has_it(load, tmp_path):
    """As ZeRO-3 wrote them with earlier releases."""
    source, x = build("zeros"), tokens()
    state = changed(source.state_dict(), "experts.format")
    assert torch.equal(load(build("zeros"), state, tmp_path)(x), source(x))


def test_another_alpha_reaches_compiled_and_mapped_calls(tmp_path):
    source, layer = (build(kind, dtype=torch.float32) for kind in ("lora", "other alpha"))
    x, compiled = torch.randn(5, 64), torch.compile(layer, fullgraph=True, backend="eager")
    both = torch.func.stack_module_state([layer, source])
    mapped = torch.vmap(lambda *state: functional_call(layer, state, (x,)))(*both)
    assert_close({"out": mapped}, {"out": torch.stack([compiled(x), source(x)])})
    by_dcp_in_place(layer, source.state_dict(), tmp_path)
    assert_close({"out": compiled(x)}, {"out": source(x)})


@pytest.mark.parametrize("own", ["plain", "other qlora"])
def test_assigning_leaves_nothing_on_the_meta_device(own):
    source, layer = build("qlora"), build(own, device="meta", dtype=torch.float32)
    layer.load_state_dict(source.state_dict(), assign=True)
    assert not any(tensor.is_meta for tensor in (*layer.parameters(), *layer.buffers()))
    x = tokens()
    assert torch.equal(layer.to("cpu")(x), source(x))
    assert torch.equal(layer.merge_lora()(x), source.merge_lora()(x))


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in QUANTIZED),
        ("int4", {"group_size": 32, "zero_point": True}),
        ("fp8_tensor", {"parts": 2, "input_scale": 0.01}),
        ("nvfp4", {"parts": 2}),
    ],
    ids=str,
)
def test_a_quantised_meta_layer_gets_the_usual_first_values(format, options):
    def new(**keywords):
        layer = moe.MoELayer(**SIZES | LATENT, dtype=torch.bfloat16, **keywords)
        return layer.quantize(format, **options)

    torch.manual_seed(1)
    expected, loaded = new().state_dict(), make_layer(**LATENT, dtype=torch.bfloat16)
    loaded.load_state_dict(expected)
    for layer in (new(device="meta"), loaded):
        torch.manual_seed(1)
        layer.to_empty(device="cpu").reset_parameters()
        if layer is loaded:  # Only `quantize` was told the activations' scale.
            expected = {name: t for name, t in expected.items() if "input_scale" not in name}
        assert_close(layer.state_dict(), expected, 0)


def test_alpha_stays_a_buffer_that_is_exported_and_never_trains():
    layer, x = build("lora", dtype=torch.float32).requires_grad_(), torch.randn(5, 64)
    layer.experts.lora_alpha = layer.experts.lora_alpha.to("cpu")
    assert not layer.get_buffer("experts.lora_alpha").requires_grad
    assert "experts.lora_alpha" not in dict(layer.named_parameters())
    assert_close({"out": torch.export.export(layer, (x,)).module()(x)}, {"out": layer(x)})


def test_to_empty_keeps_the_format_and_alpha():
    buffers = dict(build("qlora", device="meta").to_empty(device="cpu").named_buffers())
    assert bytes(buffers["experts.format"].tolist()) == b"int4"
    assert buffers["experts.lora_alpha"] == 0.7


def test_an_averaged_copy_pairs_its_buffers_with_the_layers():
    layer, x = build("qlora"), tokens()
    averaged = torch.optim.swa_utils.AveragedModel(layer)
    for _ in range(2):
        averaged.update_parameters(layer)
    assert torch.equal(averaged(x), layer(x))
