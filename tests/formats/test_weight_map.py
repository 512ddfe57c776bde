"""Changing all of a quantised weight's tensors at once, and refining its scales."""

import pytest
import torch

from moe import QuantizedWeight, quantize
from moe.formats.weight import as_projection, map_weight

KINDS = [
    ("fp8", {}),
    ("fp8_channel", {}),
    ("fp8_tensor", {"input_scale": torch.tensor(0.5)}),
    ("int8", {}),
    ("int4", {"zero_point": True}),
    ("mxfp4", {}),
]


@pytest.mark.parametrize(("format", "options"), KINDS)
def test_map_changes_the_experts_tensors_and_keeps_the_input_scale(
    format: str, options: dict
) -> None:
    weight = quantize(torch.randn(3, 64, 256), format, **options)
    joined = weight.map(lambda *tensors: torch.cat(tensors), weight.map(lambda t: t[1:2]))
    assert torch.equal(joined.dequantize(), weight.dequantize()[[0, 1, 2, 1]])
    assert joined.input_scale is weight.input_scale
    assert all(tensor.is_meta for tensor in weight.to("meta").tensors().values())


def test_map_weight_takes_plain_tensors() -> None:
    weight = torch.randn(2, 4, 8)
    assert torch.equal(map_weight(torch.add, weight, weight), 2 * weight)


@pytest.mark.parametrize(
    ("format", "options", "block", "expected"),
    [
        ("fp8", {}, (64, 0), (64, 128)),
        ("fp8", {}, (32, 64), (32, 64)),
        ("int4", {"zero_point": True}, (1, 32), (1, 32)),
        ("int8", {}, (0, 64), (1, 64)),
    ],
)
def test_refined_scales_give_the_same_weights(
    format: str, options: dict, block: tuple[int, int], expected: tuple[int, int]
) -> None:
    weight = quantize(torch.randn(2, 192, 256), format, **options)  # 192 ends in half a block.
    refined = weight.refine_scales(block)
    assert as_projection(refined).block == expected and refined.values is weight.values
    assert torch.equal(refined.dequantize(), weight.dequantize())


@pytest.mark.parametrize("block", [(128, 0), (48, 0), (0, -64)])
def test_a_block_that_is_not_finer_is_refused(block: tuple[int, int]) -> None:
    values = torch.zeros(1, 256, 256, dtype=torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="does not divide"):
        QuantizedWeight(values, torch.ones(1, 4, 4), "fp8").refine_scales(block)
