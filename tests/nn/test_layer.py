import copy
import io
import json
import re

import pytest
import torch

import moe
from moe.formats.registry import FORMATS
from moe.reference import relative_error
from tests.support.oracle import (
    EVERYTHING,
    FAMILIES,
    SIZES,
    assert_close,
    expected_output,
    float_state,
    gradients,
    make_layer,
)
from tests.support.paths import SAMPLES

QUANTIZED = [name for name, format in FORMATS.items() if format.quantize]


@pytest.mark.parametrize("family", FAMILIES)
def test_output_and_gradients_match(family, plain):
    layer, x = make_layer(**FAMILIES[family]), torch.randn(9, 64, requires_grad=True)
    state, actual = float_state(layer), gradients(layer, x)
    out = expected_output(state, x, **FAMILIES[family])
    out.square().sum().backward()
    expected = {name: state[name].grad for name, _ in layer.named_parameters()}
    assert_close(actual, expected | {"out": out, "x": x.grad})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_kernels_match(dtype, device):
    layer = make_layer(**EVERYTHING, device=device, dtype=dtype).eval()
    x = torch.randn(3, 2, 128, device=device, dtype=dtype).transpose(0, 1)[..., ::2]
    with torch.inference_mode():
        out = layer(x)
    assert (out.shape, out.dtype) == (x.shape, dtype)
    expected = expected_output(float_state(layer), x.flatten(0, 1).float(), **EVERYTHING)
    assert relative_error(out.flatten(0, 1), expected) < 0.008


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64)], ids=str)
def test_no_tokens_give_zero_gradients(shape, device):
    layer = make_layer(**EVERYTHING, device=device, keep_stats=True)
    found = gradients(layer, torch.empty(shape, device=device))
    assert found["out"].shape == shape
    assert not any(tensor.any() for tensor in (*found.values(), *layer.stats))


def test_one_vector_is_one_token(plain):
    layer, x = make_layer(), torch.randn(64)
    assert torch.equal(layer(x), layer(x[None])[0])


def test_jitter_acts_only_in_training(plain):
    layer, x = make_layer(router_jitter=0.01, top_k=4), torch.randn(5, 64)
    expected = expected_output(float_state(layer), x, top_k=4)
    assert 1e-3 < relative_error(layer(x), expected) < 0.05
    assert relative_error(layer.eval()(x), expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 5}, "top_k=5"),
        ({"top_k": 0}, "top_k=0"),
        ({"hidden_size": 64.0}, "hidden_size=64.0"),
        ({"activation": "silu"}, "activation='silu'"),
        ({"scoring": "tanh"}, "scoring='tanh'"),
        ({"num_groups": 3}, "num_experts=4 does not split over 3"),
        ({"num_groups": 4}, "hold only 1"),
        ({"top_groups": 2}, "top_groups=2"),
        ({"routed_scaling_factor": None}, "routed_scaling_factor=None"),
        ({"router_jitter": -0.1}, "router_jitter=-0.1"),
        ({"router_dtype": "fp32"}, "router_dtype='fp32'"),
        ({"shared_gate": True}, "shared_intermediate_size"),
        ({"dtype": torch.float8_e4m3fn}, "float8_e4m3fn"),
        ({"ep_mode": "ring"}, "ep_mode='ring'"),
        ({"tp_group": 2}, "tp_group=2"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make_layer(**options)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(5, 128), "[5, 128]"),
        (torch.ones(5, 64).double(), "float64"),
        (torch.ones(5, 64).half(), "float16"),
        (torch.ones(5, 64, device="meta"), "meta"),
        ([1.0] * 64, "list"),
    ],
)
def test_a_wrong_input_is_named(x, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make_layer()(x)


def test_set_weights_copies_nothing_and_checks_shapes():
    layer, gate_up, down = make_layer(), torch.randn(4, 64, 64), torch.randn(4, 64, 32)
    layer.experts.set_weights(gate_up, down)
    with pytest.raises(ValueError, match=re.escape("[4, 32, 64]")):
        layer.experts.set_weights(gate_up, down.mT)
    assert layer.experts.down.data_ptr() == down.data_ptr()


def test_a_meta_layer_infers_shapes_and_gets_the_same_first_values():
    with torch.device("meta"):
        layer = moe.MoELayer(**SIZES, **EVERYTHING)
        assert layer(torch.empty(2, 3, 64)).shape == (2, 3, 64)
    torch.manual_seed(1)
    layer.to_empty(device="cpu").reset_parameters()
    torch.manual_seed(1)
    assert_close(layer.state_dict(), moe.MoELayer(**SIZES, **EVERYTHING).state_dict(), 0)
    assert not torch.equal(*layer.experts.down[:2])
    assert layer.experts.down.std().item() == pytest.approx((3 * 32) ** -0.5, rel=0.05)


@pytest.mark.parametrize("format", QUANTIZED)
def test_a_quantised_layer_runs_saves_and_loads(format, plain):
    layer = make_layer(**EVERYTHING, dtype=torch.bfloat16)
    state, x = float_state(layer), torch.randn(5, 64).bfloat16()
    assert layer.quantize(format) is layer
    for name, weight in zip(("gate_up", "down"), layer.experts.weights(), strict=True):
        assert relative_error(weight.dequantize(), state[f"experts.{name}"]) < 0.2
        state[f"experts.{name}"] = weight.dequantize()
    out = layer(x)
    assert relative_error(out, expected_output(state, x.float(), **EVERYTHING)) < 0.008
    torch.save(layer.state_dict(), file := io.BytesIO())
    for device in ("cpu", "meta"):
        fresh = make_layer(**EVERYTHING, dtype=torch.bfloat16, device=device)
        fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=device == "meta")
        assert torch.equal(fresh(x), out)
    assert torch.equal(copy.deepcopy(layer)(x), out)


@pytest.mark.parametrize("format", ["bf12", "mxfp8"])
def test_a_format_takes_any_size(format, plain):
    sizes = {"hidden_size": 7, "intermediate_size": 5, "dtype": torch.bfloat16}
    layer, fresh, x = make_layer(**sizes), make_layer(**sizes), torch.randn(5, 7).bfloat16()
    expected = layer(x)
    fresh.load_state_dict(layer.quantize(format).state_dict())
    assert relative_error(fresh(x), expected) < (0.008 if format == "bf12" else 0.1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_bf12_takes_only_bfloat16(dtype, plain):
    layer = make_layer(dtype=dtype)
    with pytest.raises(ValueError, match="cast them to bfloat16"):
        layer.quantize("bf12")
    assert layer.experts.down.dtype == dtype
    with pytest.raises(ValueError, match="bfloat16"):
        layer.bfloat16().quantize("bf12").half()(torch.ones(2, 64).half())


def test_an_fp32_layer_still_takes_fp32_once_quantised(plain):
    layer, x = make_layer(**EVERYTHING), torch.randn(5, 64)
    expected, actual = layer(x), layer.quantize("int8")(x)
    assert actual.dtype == torch.float32
    assert relative_error(actual, expected) < 0.02


def test_loading_the_same_format_keeps_the_addresses():
    layer, other = (make_layer().quantize("int4", zero_point=True) for _ in range(2))
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    layer.load_state_dict(other.state_dict())
    assert addresses == [buffer.data_ptr() for buffer in layer.buffers()]
    assert_close(layer.state_dict(), other.state_dict(), 0)


def test_casting_spares_quantised_weights_and_the_selection_bias():
    layer = make_layer(**EVERYTHING).quantize("fp8")
    before = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    layer.to(torch.bfloat16).half().type(torch.bfloat16)
    assert_close(dict(layer.named_buffers()), before, 0)
    assert [b.dtype for b in layer.buffers()] == [b.dtype for b in before.values()]
    assert layer.router.weight.dtype == torch.bfloat16
    assert layer.to("meta", torch.float16).experts.weights()[1].scales.is_meta


@pytest.mark.parametrize(
    ("first", "second"), [("fp8", "fp7"), ("int4", "int4_a8"), ("mxfp4", "mxfp4_a8")]
)
def test_a_quantised_layer_converts_to_a_format_made_from_its_own(first, second, plain):
    layer, x = make_layer(dtype=torch.bfloat16), torch.randn(5, 64).bfloat16()
    direct = copy.deepcopy(layer).quantize(second)
    with pytest.raises(ValueError, match="group_size"):
        layer.quantize(first).quantize(second, group_size=32)
    assert layer.quantize(second).experts.format == second
    assert_close(layer.state_dict(), direct.state_dict(), 0)
    assert torch.equal(layer(x), direct(x))


def test_a_refused_format_change_loses_nothing():
    layer = make_layer()
    plain_state = layer.state_dict()
    with pytest.raises(ValueError, match="'fp5'"):
        layer.quantize("fp5")
    assert_close(layer.state_dict(), plain_state, 0)
    before = copy.deepcopy(layer.quantize("fp8").quantize("fp8").state_dict())
    with pytest.raises(ValueError, match="already fp8"):
        layer.quantize("int8")
    with pytest.raises(ValueError, match="the layer is fp8"):
        layer.load_state_dict(plain_state)
    assert_close(layer.state_dict(), before, 0)


@pytest.mark.parametrize("sample", ["plain", "int4"])
def test_version_1_state_dicts_load(sample, plain):
    saved = json.loads((SAMPLES / "state_dicts_v1.json").read_text())[sample]
    tensors = {
        name: torch.tensor(values, dtype=getattr(torch, dtype))
        for name, (dtype, values) in saved.items()
    }
    x, expected = tensors.pop("input"), tensors.pop("output")
    options = EVERYTHING | {"shared_intermediate_size": 2, "dtype": torch.bfloat16}
    layer = moe.MoELayer(4, 2, 3, 2, **options)
    layer.load_state_dict(tensors)
    assert relative_error(layer(x), expected) < 0.008


def test_a_newer_state_dict_is_refused():
    state = make_layer().state_dict()
    state._metadata[""]["version"] = 2
    with pytest.raises(ValueError, match="version 2"):
        make_layer().load_state_dict(state)
