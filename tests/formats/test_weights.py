"""Quantising, dequantising and sharding, and the errors for bad input."""

import random
from dataclasses import replace

import pytest
import torch

import moe
from moe.formats.registry import FORMATS
from moe.reference import relative_error
from tests.support.schemes import SCHEMES, as_fnuz, one_weight, quantized, uneven

ROWS, DEPTH = 264, 328
# For a [ROWS, DEPTH] weight: the block under one scale, and the rounding error to expect.
EXPECTED = {
    "fp8": ((128, 128), 0.03),
    "fp8_channel": ((1, DEPTH), 0.03),
    "fp8_tensor": ((ROWS, DEPTH), 0.03),
    "fp8_tensor_static": ((ROWS // 2, DEPTH), 0.03),
    "int8": ((1, DEPTH), 0.012),
    "int8_32": ((1, 32), 0.006),
    "int4": ((1, 128), 0.15),
    "int4_32_zeros": ((1, 32), 0.085),
    "int4_row_zeros": ((1, DEPTH), 0.16),
    "mxfp4": ((1, 32), 0.125),
    "nvfp4": ((1, 16), 0.1),
    "mxfp8": ((1, 32), 0.03),
    "bf12": ((1, DEPTH), 0.002),  # which is the cast to bf16
    "fp7": ((128, 128), 0.03),
    "mxfp4_a8": ((1, 32), 0.125),
    "int4_a8": ((1, 128), 0.15),
    "int4_a8_row_zeros": ((1, DEPTH), 0.16),
}


@pytest.fixture
def weight():
    return uneven(torch.randn(4, ROWS, DEPTH) * DEPTH**-0.5).bfloat16()


def check_layout(packed, block):
    found, draw = packed.dequantize(), random.Random(0)
    places = [tuple(draw.randrange(size) for size in packed.shape) for _ in range(300)]
    for place in (*places, (3, ROWS - 1, DEPTH - 1)):
        assert found[place].item() == pytest.approx(one_weight(packed, block, *place), rel=1e-6)


def test_the_schemes_cover_every_quantised_format():
    named = {format for format, _ in SCHEMES.values()}
    assert named == {name for name, format in FORMATS.items() if format.quantize}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_layout_is_the_documented_one(weight, scheme):
    packed = quantized(weight, scheme)
    assert packed.shape == weight.shape
    bits = 8 if scheme == "fp7" else FORMATS[packed.format].bits  # fp7 packs no row of this length.
    assert packed.values.nbytes * 8 == weight.numel() * bits
    check_layout(packed, EXPECTED[scheme][0])


def test_fnuz_values_hold_the_same_numbers(weight):
    packed = quantized(weight, "fp8")
    check_layout(as_fnuz(packed), (128, 128))
    assert torch.equal(as_fnuz(packed).dequantize(), packed.dequantize())


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.bfloat16, 1e-6), (torch.float16, 1.0), (torch.float32, 1e6)]
)
def test_rounding_loses_no_more_than_it_must(weight, scheme, dtype, size):
    weight = (weight.float() * size).to(dtype)
    assert relative_error(quantized(weight, scheme).dequantize(), weight) < EXPECTED[scheme][1]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_zeros_stay_zeros(scheme, dtype):
    assert not quantized(torch.zeros(1, 4, 64, dtype=dtype), scheme).dequantize().any()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_strides_and_gradients_do_not_matter(weight, scheme):
    transposed = weight.mT.contiguous().mT.requires_grad_()
    found, expected = quantized(transposed, scheme).tensors(), quantized(weight, scheme).tensors()
    for name, tensor in found.items():
        assert tensor.is_contiguous() and not tensor.requires_grad
        assert torch.equal(tensor.float(), expected[name].float())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_meta_device_gives_the_same_tensors(weight, scheme):
    def described(packed):
        return {name: (t.shape, t.dtype, t.device) for name, t in packed.tensors().items()}

    moved = quantized(weight, scheme).to("meta")
    assert described(quantized(weight.to("meta"), scheme)) == described(moved)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("dim", "ranks", "parts"), [(0, 2, 1), (1, 1, 2), (1, 3, 2), (1, 3, 1), (2, 2, 1), (-1, 4, 1)]
)
def test_a_shard_holds_exactly_its_slice(weight, scheme, dim, ranks, parts):
    packed = quantized(weight, scheme)
    halves = [half.chunk(ranks, dim) for half in packed.dequantize().chunk(parts, dim)]
    for rank in range(ranks):
        piece = packed.shard(dim, rank, ranks, parts)
        assert torch.equal(piece.dequantize(), torch.cat([half[rank] for half in halves], dim))
        assert piece.input_scale is packed.input_scale
        assert piece.values.untyped_storage().nbytes() == piece.values.nbytes


@pytest.mark.parametrize("scheme", ["int4", "mxfp4", "fp8"])
def test_a_shard_that_cuts_no_block_keeps_the_block(scheme):
    packed = quantized(torch.randn(1, 128, 512), scheme)
    assert 2 * packed.shard(2, 1, 2).scales.numel() == packed.scales.numel()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 0, 5), "264 does not split over 5"),
        ((2, 0, 8), "leaves 41.*even depth"),
        ((1, 2, 2), "rank=2, ranks=2"),
        ((1, 0, 0), "ranks=0"),
        ((3, 0, 2), "dim=3"),
    ],
)
def test_a_bad_split_is_refused(weight, arguments, message):
    with pytest.raises(ValueError, match=message):
        quantized(weight, "int4").shard(*arguments)


ONES = torch.ones(2, 6, 64)


@pytest.mark.parametrize(
    ("tensor", "format", "options", "message"),
    [
        (ONES, "nf4", {}, "'nf4' is unknown.*int4"),
        (ONES, "bf16", {}, "'bf16' is not quantised"),
        (ONES[0], "int8", {}, r"\[6, 64\]"),
        (ONES[:0], "int8", {}, "no 0s"),
        (ONES.int(), "int8", {}, "torch.int32"),
        (ONES.tolist(), "int8", {}, "is a list"),
        (ONES * torch.nan, "int4", {}, "NaN"),
        (ONES * -torch.inf, "fp8", {}, "infinity"),
        (ONES[..., :33], "int4", {}, "33 is odd"),
        (ONES[..., :33], "mxfp4", {}, "33 is odd"),
        (ONES, "int4", {"group_size": 96}, "group_size=96.*power of two"),
        (ONES, "int4", {"group_size": 1}, "group_size=1"),
        (ONES, "int4", {"zero_point": "no"}, "zero_point='no'"),
        (ONES, "int4", {"groupsize": 32}, "no option 'groupsize': use group_size"),
        (ONES, "mxfp4", {"group_size": 16}, "takes none"),
        (ONES, "fp8_tensor", {"parts": 3}, "parts=3"),
        (ONES, "fp8_tensor", {"input_scale": 0.0}, "input_scale=0.0"),
        (ONES, "fp8_tensor", {"input_scale": torch.ones(2)}, "one positive number"),
    ],
)
def test_quantize_names_what_is_wrong(tensor, format, options, message):
    with pytest.raises(ValueError, match=message):
        moe.quantize(tensor, format, **options)


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("int4", {"format": "bf16"}, "no scales"),
        ("int4", {"values": ONES.int()}, r"torch.int32.*uint8 \[experts, rows, depth / 2\]"),
        ("int4", {"scales": None}, "scales is a NoneType"),
        ("int4", {"values": [1]}, "values is a list"),
        ("int4", {"scales": torch.ones(2, 6, 3)}, r"\[2, 6, 3\].*power of two"),
        ("int4", {"scales": torch.ones(2, 6, 64)}, r"\[2, 6, 64\]"),
        ("int4", {"scales": torch.ones(2, 2, 6)}, r"\[2, 2, 6\]"),
        ("int4", {"scales": torch.ones(2, 6, 1, device="meta")}, "scales is on meta"),
        ("int4", {"zeros": torch.ones(2, 6, 1)}, "zeros are torch.float32"),
        ("int4", {"zeros": torch.ones(2, 3, 1).byte()}, "unpacked"),
        ("int8", {"zeros": torch.ones(2, 6, 1).byte()}, "take no zeros"),
        ("int8", {"scales": torch.ones(2, 6)}, r"\[E, rows, 1\]"),
        ("int8", {"scales": torch.ones(1, 6, 1)}, r"\[1, 6, 1\]"),
        ("mxfp4", {"scales": torch.ones(2, 6, 2)}, "needs torch.uint8"),
        ("mxfp4", {"scales": torch.ones(2, 6, 1).byte()}, "depth / 32"),
        ("fp8", {"scales": torch.ones(2, 6, 1).half()}, "needs torch.float32"),
        ("fp8", {"input_scale": torch.ones(())}, "take no input_scale"),
        ("fp8_channel", {"scales": torch.ones(2, 1, 1)}, r"\[E, rows, 1\]"),
        ("fp8_tensor", {"scales": torch.ones(2, 6, 1)}, r"\[E, 2, 1\]"),
        ("fp8_tensor", {"input_scale": torch.ones(2)}, r"max\(\)"),
    ],
)
def test_tensors_that_do_not_fit_the_format_are_refused(format, change, message):
    with pytest.raises(ValueError, match=message):
        replace(moe.quantize(ONES, format), **change)
