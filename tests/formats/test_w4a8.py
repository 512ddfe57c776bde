"""4-bit weights with fp8 activations: which groups take them, and scales that lie far apart."""

from dataclasses import replace

import pytest
import torch

import moe
from moe.formats.device.operands import Rows
from moe.formats.weight import as_projection
from moe.kernels.down import project_down
from moe.kernels.schedule import PassContext
from moe.kernels.sort import sort_by_expert
from moe.reference import relative_error
from moe.tiles.candidates import candidates
from moe.tiles.limits import refusal
from moe.tiles.tile import Tile
from tests.support.cases import HERE, ON_GPU
from tests.support.tiles import GPUS, shape_of

PORTABLE = Tile(16, 64, 128, swap=True)
TILES = [PORTABLE]
if HERE.arch == "sm_90":
    TILES.append(Tile(16, 128, 128, kernel="hopper_swap", swap=True))


@pytest.mark.parametrize("format", ["mxfp4", "int4"])
def test_the_tensors_are_those_of_the_16_bit_form(format):
    weight = torch.randn(2, 4, 256)
    source = moe.quantize(weight, format)
    shared, made = (moe.quantize(it, f"{format}_a8") for it in (source, weight))
    for name, tensor in source.tensors().items():
        assert shared.tensors()[name] is tensor
        assert torch.equal(made.tensors()[name], tensor)


def test_int4_in_groups_under_128_keeps_16_bit_activations():
    shape = replace(shape_of(512, 256, 8, 2, "int4_a8"), up_block=(1, 32))
    gpu = GPUS["sm_90"]
    assert not any(tile.quantizes_activations for tile in candidates("up", shape, gpu))
    assert any(tile.quantizes_activations for tile in candidates("down", shape, gpu))
    assert "groups of 32" in refusal("up", PORTABLE, shape, 1, gpu)


@pytest.mark.skipif(ON_GPU and not HERE.has_fp8, reason="needs fp8 units")
@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize("top", [30, 127, 200])
def test_an_mxfp4_group_counts_until_2048_times_under_its_neighbours(device, tile, top):
    """Row r's second group lies r binades under its first. Its third is empty, under any scale."""
    values = torch.randint(256, (1, 64, 64), dtype=torch.uint8, device=device)
    values[:, :, 32:48] = 0x88
    scales = torch.full((1, 64, 4), top, dtype=torch.uint8, device=device)
    scales[0, :, 1] -= torch.arange(64, dtype=torch.uint8, device=device) % 16
    scales[0, :, 2] = 254
    weight = moe.QuantizedWeight(values, scales, "mxfp4_a8")
    x = torch.zeros(1, 128, dtype=torch.bfloat16, device=device)
    x[0, 32:96] = 2.0 ** torch.randint(-2, 3, (64,), device=device)  # These are exact in fp8.
    ids = torch.zeros(1, 1, dtype=torch.int32, device=device)
    plan = sort_by_expert(ids, 1, tile.block_m, tile.block_m, HERE)
    context = PassContext(plan, shape_of(64, 128, 1, 1, "mxfp4_a8"), HERE)
    out = project_down(Rows(x), as_projection(weight), x.dtype, context, tile)[0].double()
    exact = weight.dequantize().double()[0, :, 32:64] @ x[0, 32:64].double()
    near = torch.arange(64, device=device) % 16 <= 11
    sizes = (scales[0, :, 1].double() - 127).exp2()
    assert relative_error((out / sizes)[near], (exact / sizes)[near]) < 0.004
    assert not out[~near].any()
