"""Every way to cast, save or load a packed model gives the right result or is refused."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp

import moe
from moe.reference import relative_error
from tests.hf import tiny
from tests.hf.tiny import HIDDEN, transformers
from tests.integrations.transformers.calls import routing

accelerate = pytest.importorskip("accelerate")
pytestmark = [
    pytest.mark.usefixtures("plain"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

TOKENS = torch.arange(12)[None]
PACKINGS = {"zeros": ("int4", {"zero_point": True})}


def make(packing, family="qwen3_moe"):
    model = tiny.make_model(family).bfloat16()
    format, options = PACKINGS.get(packing, (packing, {}))
    return moe.quantize_experts(model, format, **options) if format else model


def same(one, other):
    first, second = (
        {key: t.flatten().view(torch.uint8) for key, t in model.state_dict().items()}
        for model in (one, other)
    )
    return first.keys() == second.keys() and all(map(torch.equal, first.values(), second.values()))


def by_state_dict(state, target, folder):
    target.load_state_dict(state, strict=False)


def by_dcp(state, target, folder):
    dcp.save(state, checkpoint_id=folder)
    dcp.load(target.state_dict(), checkpoint_id=folder)


def by_accelerate(state, target, folder):
    accelerate.utils.save(state, folder / "model.safetensors", safe_serialization=True)
    accelerate.load_checkpoint_in_model(target, folder, device_map={"": "cpu"})


LOADERS = pytest.mark.parametrize("load", [by_state_dict, by_dcp, by_accelerate])


@LOADERS
@pytest.mark.parametrize("packing", ["fp8", "zeros"])
def test_a_model_that_is_packed_alike_loads(load, packing, tmp_path):
    saved, target = make(packing), make(packing)
    load(saved.state_dict(), target, tmp_path)
    assert torch.equal(target(TOKENS).logits, saved(TOKENS).logits)


@LOADERS
@pytest.mark.parametrize(
    ("saved", "held"), [("zeros", "int4"), ("fp8_channel", "int8"), (None, "fp8"), ("int8", None)]
)
def test_another_packing_is_refused_and_changes_nothing(load, saved, held, tmp_path):
    before = copy.deepcopy(target := make(held))
    with pytest.raises((ValueError, dcp.CheckpointException), match="same format"):
        load(make(saved).state_dict(), target, tmp_path)
    assert same(target, before)


def test_functional_call_takes_zero_points_and_leaves_none_behind():
    symmetric, shifted = make("int4"), copy.deepcopy(make("zeros")).bfloat16()
    expected = shifted(TOKENS).logits
    for target in (symmetric, make("zeros")):
        actual = torch.func.functional_call(target, shifted.state_dict(), TOKENS).logits
        assert torch.equal(actual, expected)
    with pytest.raises(ValueError, match="zeros does not belong"):
        torch.func.functional_call(shifted, symmetric.state_dict(), TOKENS)
    assert torch.equal(shifted(TOKENS).logits, expected)


def test_offloaded_experts_keep_their_zero_points():
    expected = (model := make("zeros"))(TOKENS).logits
    for buffers in (False, True):
        offloaded = accelerate.cpu_offload(copy.deepcopy(model), "cpu", offload_buffers=buffers)
        assert all(torch.equal(offloaded(TOKENS).logits, expected) for _ in range(2))


@LOADERS
def test_unset_scales_are_refused_and_change_nothing(load, tmp_path):
    before, saved = copy.deepcopy(target := make("fp8")), make("fp8")
    tiny.moe_block(saved).experts.down_proj_scales[1] = 0
    with pytest.raises((ValueError, dcp.CheckpointException), match="expert 1"):
        load(saved.state_dict(), target, tmp_path)
    assert same(target, before)


@LOADERS
def test_values_of_a_plain_weights_shape_load_as_earlier_releases_saved_them(load, tmp_path):
    saved, target = make("int8"), make("int8")
    state = {key: t[:, 0] if t.dim() == 4 else t for key, t in saved.state_dict().items()}
    load(state, target, tmp_path)
    assert same(target, saved)


@pytest.mark.parametrize(("family", "packing"), [("qwen3_moe", "fp8"), ("gpt_oss", "int8")])
def test_from_pretrained_refuses_what_accelerate_saved(family, packing, tmp_path, monkeypatch):
    model = make(packing, family)
    accelerate.Accelerator(cpu=True).save_model(model, tmp_path)
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="load_checkpoint_in_model"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    accelerate.load_checkpoint_in_model(target := make(packing, family), tmp_path)
    assert same(target, model)
    # A process that has not registered moe still refuses the shapes.
    monkeypatch.setattr("moe.nn.checkpoints.of_transformers", lambda *_: None)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_model_with_a_packed_part_is_refused_before_it_is_saved_or_trained(tmp_path):
    model = make(None)
    moe.quantize_experts(model.model.layers[1], "int8")
    with pytest.raises(ValueError, match="keep the original checkpoint"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    before, data = copy.deepcopy(model), [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]

    def train(**settings):
        settings |= {"max_steps": 1, "learning_rate": 0.1, "use_cpu": True, "report_to": []}
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        transformers.Trainer(model, arguments, train_dataset=data).train()

    with pytest.raises(ValueError, match='save_strategy="no"'):
        train()
    assert same(model, before)
    train(save_strategy="no")
    assert not same(model, before)


@pytest.mark.parametrize(
    ("family", "packing"), [("qwen3_moe", "fp8"), ("qwen3_moe", "nvfp4"), ("gpt_oss", "int8")]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_cast_leaves_packed_tensors_as_they_are(family, packing, dtype):
    torch.save(make(packing, family), file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    experts, x, picks = tiny.moe_block(model).experts, torch.randn(9, HIDDEN), routing(9, "cpu")
    expected = experts(x.bfloat16(), *picks)
    model.to(dtype)
    assert relative_error(experts(x.to(dtype), *picks), expected) < 0.06
    assert model.to("meta", dtype) and experts.down_proj_scales.is_meta


@pytest.mark.parametrize("packing", ["fp8", "int8", "int4"])
def test_a_plain_weight_cannot_be_written_into_packed_values(packing):
    before = copy.deepcopy(model := make(packing))
    values = tiny.moe_block(model).experts.down_proj.data
    weight = tiny.moe_block(make(None)).experts.down_proj.data
    for write in (values.copy_, values.add_):
        with pytest.raises(RuntimeError):
            write(weight.to(values.dtype))
    assert same(model, before)


def test_a_bad_weight_in_a_later_layer_leaves_the_model_unpacked():
    model = make(None)
    tiny.moe_block(model).experts.down_proj.data[0, 0, 0] = torch.nan
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.down_proj holds NaN"):
        moe.quantize_experts(model, "int8")
    assert same(model, before)


def test_packed_experts_compile_to_one_graph():
    experts = tiny.moe_block(make("int8")).experts
    inputs = torch.randn(3, HIDDEN).bfloat16(), *routing(3, "cpu")
    with torch.no_grad():
        compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(*inputs), experts(*inputs))
