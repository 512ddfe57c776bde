"""nvfp4 and mxfp8: their makers' rounding, and nvfp4's shortcut on every scale."""

import pytest
import torch

import moe
from moe.formats import e2m1
from moe.formats.device.operands import Rows
from moe.formats.weight import as_projection
from moe.kernels.down import project_and_combine, project_down
from moe.kernels.schedule import PassContext
from moe.kernels.sort import Plan
from moe.tiles.shape import Shape
from moe.tiles.tile import Tile
from tests.support.cases import HERE

DEPTH = 64
TILES = [
    Tile(16, 128, 64, num_warps=2, num_stages=2, kernel="direct", swap=True),
    Tile(64, 128, 64, kernel="direct", swap=True),
    Tile(1, 128, 64, num_stages=1, kernel="vector"),
]


def test_nvfp4_rounds_ties_to_even():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0])
    found = moe.quantize(448 * torch.cat((ties, -ties))[None, None], "nvfp4")
    even = [0, 1, 1, 2, 2, 4, 4, 6]
    assert e2m1.decode(found.values).flatten().tolist() == even + [-value for value in even]


def test_mxfp8_rounds_ties_to_even():
    weight = torch.tensor([17.0, 19.0, -21.0, 448.0]).repeat(8)[None, None]
    assert moe.quantize(weight, "mxfp8").dequantize()[0, 0, :4].tolist() == [16, 20, -20, 448]


def test_the_bytes_are_those_of_modelopt():
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    weight = (torch.randn(64, 256) * torch.logspace(-7, 0, 64)[:, None]).bfloat16()
    packed, scales = qtensor.MXFP8QTensor.quantize(weight)
    ours = moe.quantize(weight[None], "mxfp8")
    assert torch.equal(ours.values[0].float(), packed._quantized_data.float())
    assert torch.equal(ours.scales[0], scales)

    weight[3, :16] = 0
    packed, scales, overall = qtensor.NVFP4QTensor.quantize(weight, 16)
    ours = moe.quantize(weight[None], "nvfp4")
    assert torch.equal(ours.values[0], packed._quantized_data)
    assert torch.equal(ours.scales[0].float(), scales.float())
    assert ours.global_scales.item() == overall.item()


@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_code_under_every_scale_is_exact(device, dtype, tile):
    """Subnormal and negative scales too. Each group of 16 holds all codes."""
    codes = (torch.arange(128)[:, None] + torch.arange(DEPTH)) % 16
    scales = (torch.arange(512) * 37 % 256).to(torch.uint8).view(1, 128, 4)
    scales = torch.where(scales % 128 == 127, 0, scales).view(torch.float8_e4m3fn)
    values = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)[None]
    weight = moe.QuantizedWeight(values, scales, "nvfp4").to(device)
    count = 8 if tile.kind.combines and device == "cpu" else DEPTH
    ids = torch.zeros(count, 1, dtype=torch.int32, device=device)
    context = PassContext(Plan(ids), Shape(128, DEPTH, 1, 1, 1, False, "nvfp4"), HERE)
    picks = torch.arange(count, device=device) * 9 % DEPTH
    identity = Rows(torch.eye(DEPTH, dtype=dtype, device=device)[picks])
    if tile.kind.combines:
        ones = torch.ones(count, 1, device=device)
        found = project_and_combine(identity, as_projection(weight), ones, context, tile)
    else:
        found = project_down(identity, as_projection(weight), dtype, context, tile)
    assert torch.equal(found.float().T, weight.dequantize()[0][:, picks])
