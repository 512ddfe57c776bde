"""fp7's layout, and how far it moves an fp8 weight."""

import pytest
import torch

import moe
from moe.reference import relative_error
from tests.support.schemes import as_fnuz, one_weight, uneven


def every_fp8_value():
    codes = torch.arange(256, dtype=torch.uint8)
    codes[[0x7F, 0xFF]] = 0  # These two are NaN.
    rows = torch.stack([codes.roll(shift) for shift in range(0, 128, 8)])  # Each code gets carried.
    return moe.QuantizedWeight(rows[None].view(torch.float8_e4m3fn), torch.ones(1, 1, 2), "fp8")


def test_values_from_four_on_are_exact_and_the_others_round_to_halves():
    fp8 = every_fp8_value()
    before, after = fp8.dequantize(), moe.quantize(fp8, "fp7").dequantize()
    assert torch.equal(after, torch.where(before.abs() >= 4, before, (before * 2).round() / 2))


@pytest.mark.parametrize(("depth", "stored"), [(256, 224), (192, 176), (32, 32), (40, 40)])
def test_the_layout_is_the_documented_one(depth, stored):
    packed = moe.quantize(uneven(torch.randn(1, 2, depth)), "fp7")
    assert packed.shape == (1, 2, depth)
    assert packed.values[0, 0].nbytes == stored
    expected = [one_weight(packed, (128, 128), 0, 1, k) for k in range(depth)]
    assert packed.dequantize()[0, 1].tolist() == pytest.approx(expected, rel=1e-6)


def test_plain_weights_pack_as_their_fp8_form_does():
    weight = torch.randn(2, 130, 256)
    fp8 = moe.quantize(weight, "fp8")
    for source in (fp8, as_fnuz(fp8)):
        packed = moe.quantize(source, "fp7")
        assert torch.equal(packed.dequantize(), moe.quantize(weight, "fp7").dequantize())
        assert 0 < relative_error(packed.dequantize(), fp8.dequantize()) < 0.001


def test_nan_and_other_formats_are_refused():
    fp8 = every_fp8_value()
    fp8.values.view(torch.uint8)[0, 0, 0] = 0x7F
    with pytest.raises(ValueError, match="expert 0 holds NaN"):
        moe.quantize(fp8, "fp7")
    with pytest.raises(ValueError, match=r"in int8: for fp7, pass .* or fp8 weights"):
        moe.quantize(moe.quantize(torch.ones(1, 2, 32), "int8"), "fp7")
