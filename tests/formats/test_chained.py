"""The tall tiles of `hopper_swap` on fp8, whose sums change units from one group to the next."""

from dataclasses import replace

import pytest
import torch

import moe
from moe.formats.device.operands import Rows
from moe.formats.weight import as_projection
from moe.kernels.down import project_down
from moe.kernels.quantize import plan_quantizing, quantize_rows
from moe.kernels.schedule import PassContext
from moe.kernels.sort import sort_by_expert
from moe.reference import relative_error
from moe.tiles.tile import Tile
from tests.formats.test_hopper_swap import check, rows_of_every_height
from tests.support.cases import HERE, ON_GPU
from tests.support.schemes import UNPACKED_TO_FP8, scheme_case
from tests.support.tiles import shape_of

TALL = Tile(128, 256, 128, num_stages=3, kernel="hopper_swap", swap=True)
needs_hopper = pytest.mark.skipif(HERE.arch != "sm_90", reason="needs Hopper")


@pytest.mark.skipif(ON_GPU and not HERE.has_fp8, reason="needs fp8 units")
def test_each_group_keeps_its_precision_and_only_a_far_one_gets_its_own_scale(device):
    sizes = torch.tensor([[1.0, 2**-8, 0.0], [1.0, 2**-20, 2**-4]], device=device)
    x = (torch.randn(2, 3, 128, device=device) * sizes[..., None]).bfloat16()
    job = plan_quantizing(x.flatten(1), 128, HERE.fp8_dtype, chained=True)
    codes, ratios = quantize_rows(job, HERE)[:2]
    assert ratios[0, :2].tolist() == [1.0, 1.0]
    assert ratios[0, 2] > 0 > ratios[1].max()
    scales = ratios.abs().flip(1).cumprod(1).flip(1)
    restored = codes.float().view_as(x) * scales[..., None]
    assert not restored[sizes == 0].any()
    assert max(map(relative_error, restored[sizes > 0], x[sizes > 0])) < 0.04


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("scheme", UNPACKED_TO_FP8)
def test_each_format_matches(device, scheme):
    sizes = (704, 160) if "4" in scheme else (640, 192)
    case = rows_of_every_height(scheme_case(device, scheme, 140, *sizes, bias=True))
    check(case, TALL, replace(TALL, block_n=128))


@pytest.mark.gpu
@needs_hopper
def test_a_shard_that_cuts_blocks_matches(device):
    case = scheme_case(device, "fp7", 100, 256, 384)
    case = replace(case, gate_up=case.gate_up.shard(1, 1, 2, 2), down=case.down.shard(2, 1, 2))
    check(case, TALL, TALL)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("format", ["fp7", "int4_a8", "mxfp4_a8"])
def test_groups_of_very_different_sizes_all_count(device, format):
    """The second block's last token is tiny where the weights are huge, and huge elsewhere."""
    sizes = torch.tensor([1.0, 2.0**20, 0.0, 2.0**-3], device=device).repeat_interleave(128)
    weight = moe.quantize((torch.randn(1, 128, 512, device=device) * sizes).bfloat16(), format)
    if format == "int4_a8":
        weight.scales[:, ::3, 3] *= -1
    x = 2.0 ** torch.randint(-2, 3, (140, 512), device=device)  # These are exact in fp8.
    x *= torch.randn_like(x).sign()
    x[-1, 128:256] *= 2.0**-20
    ids = torch.zeros(140, 1, dtype=torch.int32, device=device)
    plan = sort_by_expert(ids, 1, TALL.block_m, TALL.block_m, HERE)
    context = PassContext(plan, shape_of(128, 512, 1, 1, format), HERE)
    out = project_down(Rows(x.bfloat16()), as_projection(weight), torch.bfloat16, context, TALL)
    exact = x.double() @ weight.dequantize().double()[0].T
    assert max(map(relative_error, out, exact)) < 0.005
