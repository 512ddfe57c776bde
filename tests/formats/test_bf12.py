"""bf12's documented bound, and its two layouts."""

from dataclasses import replace

import pytest
import torch

import moe
from tests.support.schemes import one_weight, scheme_case


def every_bf16_under(largest, depth):
    """Rows of both signs that between them hold each such number, and each start with `largest`."""
    numbers = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)
    numbers = numbers[numbers <= largest]
    rows = torch.nn.functional.pad(numbers, (0, -len(numbers) % (depth - 1))).view(-1, depth - 1)
    rows = torch.cat([rows.new_full((len(rows), 1), largest), rows], 1)
    return torch.stack([rows, -rows])


@pytest.mark.parametrize("depth", [64, 35])
@pytest.mark.parametrize("largest", [2.0**-126, 2.0**-110, 0.046875, 1.9921875, 3.0e38])
def test_the_bound_holds_for_every_bf16_number(largest, depth):
    weight = every_bf16_under(torch.tensor(largest).bfloat16().item(), depth)
    found, exact = moe.quantize(weight, "bf12").dequantize().double(), weight.double()
    power = exact[0, 0, 0].log2().floor().exp2()
    kept = exact.abs() >= power * 2.0**-14
    assert torch.equal(found[kept], exact[kept])
    assert (found - exact).abs().max() <= power * 2.0**-22
    assert not found[exact == 0].any()
    assert torch.equal(found.bfloat16().double(), found)


@pytest.mark.parametrize(
    ("depth", "dtype"), [(96, torch.int32), (7, torch.uint8), (1, torch.uint8)]
)
def test_each_layout_is_the_documented_one(depth, dtype):
    packed = moe.quantize(torch.randn(1, 2, depth).bfloat16(), "bf12")
    assert packed.shape == (1, 2, depth) and packed.values.dtype == dtype
    assert packed.values[0, 0].nbytes == -(-3 * depth // 2)
    expected = [one_weight(packed, None, 0, 1, at) for at in range(depth)]
    assert packed.dequantize()[0, 1].tolist() == expected


@pytest.mark.parametrize(("depth", "ranks"), [(192, 2), (192, 4), (96, 32), (66, 2)])
def test_a_shard_is_exact_in_either_layout(depth, ranks):
    packed = moe.quantize(torch.randn(2, 3, depth).bfloat16(), "bf12")
    pieces = [packed.shard(2, rank, ranks).dequantize() for rank in range(ranks)]
    assert torch.equal(torch.cat(pieces, 2), packed.dequantize())


def test_byte_shards_laid_side_by_side_still_run(device):
    """A distributed checkpoint joins them so, at a depth whose own layout is the other one."""
    case = scheme_case(device, "bf12", 2, 64, 96)
    halves = [case.down.shard(2, rank, 2).values for rank in range(2)]
    joined = replace(case, down=replace(case.down, values=torch.cat(halves, 2)))
    assert not joined.shape.standard_layout
    assert moe.reference.relative_error(joined.run(), case.expected()) < case.tolerance


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_weights_are_refused(dtype):
    with pytest.raises(ValueError, match=f"{dtype}.*cast them to bfloat16"):
        moe.quantize(torch.ones(1, 2, 32, dtype=dtype), "bf12")


def test_fp16_activations_are_refused(device):
    case = scheme_case(device, "bf12", 2, 64, 32)
    with pytest.raises(ValueError, match=r"cast x to torch\.bfloat16"):
        replace(case, x=case.x.half()).run()


def test_values_that_no_row_fills_are_refused():
    packed = moe.quantize(torch.ones(1, 2, 64).bfloat16(), "bf12")
    with pytest.raises(ValueError, match="no bf12 row fills"):
        replace(packed, values=packed.values[..., :20])
