"""Scales that calibration left unset are refused or passed over, and spoil no other token."""

import math
from dataclasses import replace

import pytest
import torch

import moe
from moe.formats.registry import FORMATS
from moe.formats.scale_checks import shared_input_scale
from moe.reference import relative_error
from tests.formats.test_kernels import NATIVE, needs_fp8_units
from tests.support.cases import HERE, make_case
from tests.support.tiles import covering

QUANTIZED = [name for name, format in FORMATS.items() if format.scaling]
UNSET = [math.nan, math.inf, 0.0, torch.finfo(torch.float32).min]


def quantized(format, factor=1.0, **options):
    return moe.quantize((torch.randn(3, 16, 128) * factor).bfloat16(), format, **options)


def spoil(scales, expert):
    scales[expert] = torch.full((), 255 if scales.dtype == torch.uint8 else math.nan).to(scales)


@pytest.mark.parametrize("format", QUANTIZED)
def test_an_expert_with_one_bad_scale_is_named(format):
    (weight := quantized(format)).check_scales()
    spoil(weight.scales, (1, -1, -1))
    with pytest.raises(ValueError, match=r"down has scales.* expert 9,.*quantise the model again"):
        weight.check_scales("down", first_expert=8)


@pytest.mark.parametrize("value", UNSET)
@pytest.mark.parametrize(
    ("format", "field"), [("nvfp4", "global_scales"), ("fp8_tensor", "scales")]
)
def test_the_scale_of_gate_or_up_alone_may_be_unset(format, field, value):
    getattr(weight := quantized(format, parts=2), field)[2, 1] = value
    with pytest.raises(ValueError, match="expert 2,"):
        weight.check_scales()


@pytest.mark.parametrize("format", QUANTIZED)
def test_blank_weights_pass_with_their_own_scales_or_with_zeros(format):
    weight = quantized(format, 0.0)
    assert not weight.dequantize().any()
    weight.map(torch.zeros_like).check_scales()


@pytest.mark.parametrize("exponent", [70, -70])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp4_a8", "int4"])
def test_weights_out_of_the_kernels_range_are_refused(format, exponent):
    with pytest.raises(ValueError, match=r"largest scale.*2\^-57 and 2\^63.*use fp8"):
        quantized(format, 2.0**exponent)
    assert quantized("fp8", 2.0**exponent).dequantize().abs().amax() > 2.0**exponent


def test_a_dead_expert_beside_ordinary_ones_is_in_range():
    weight = quantized("mxfp4", torch.tensor([1.0, 2.0**-100, 1.0])[:, None, None])
    assert 0 < weight.dequantize()[1].abs().amax() < 2.0**-90


@pytest.mark.parametrize(
    ("scales", "shared"),
    [
        *(([0.25, unset, 0.5], 0.5) for unset in (*UNSET, 1e38)),
        ([math.nan, 0.0], 0.0),
        ([0.25, 1e9], 0.0),
    ],
)
def test_experts_share_the_largest_input_scale_that_is_set(scales, shared):
    assert shared_input_scale(torch.tensor(scales)).tolist() == [shared]


@needs_fp8_units
@pytest.mark.parametrize("value", UNSET)
def test_under_an_unset_input_scale_each_token_gets_its_own(device, value):
    case, scale = make_case(device, format="fp8_tensor"), torch.tensor([value], device=device)
    gate_up, down = (replace(weight, input_scale=scale) for weight in (case.gate_up, case.down))
    tiles = {"up": NATIVE, "down": NATIVE}
    out = replace(case, gate_up=gate_up, down=down).run_tiles(tiles)
    assert torch.equal(out, case.run_tiles(tiles))
    assert relative_error(out, case.expected()) < case.tolerance


@pytest.mark.parametrize("format", ["fp8", "int4", "nvfp4"])
def test_an_unchecked_expert_spoils_only_its_own_tokens(device, format):
    case = make_case(device, 3, format=format)
    case.ids.copy_(torch.tensor([[1, 2], [2, -1], [0, 1]]))
    expected = case.expected()
    for weight in (case.gate_up, case.down):
        spoil(weight.scales if weight.global_scales is None else weight.global_scales, [0, 3])
    for tiles in covering(case.shape, 3, HERE, "forward", lambda tile: tile.kernel):
        out = case.run_tiles(tiles)
        assert relative_error(out[:2], expected[:2]) < case.tolerance and out[2].isnan().all()
