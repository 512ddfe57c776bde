"""The `hopper_swap` kernel, which the interpreter cannot run, in each format and form."""

from dataclasses import replace

import pytest
import torch

import moe
from moe.kernels import passes
from moe.reference import relative_error
from moe.tiles.limits import pass_refusal
from moe.tiles.tile import Tile
from tests.support.cases import HERE, check_output, make_case
from tests.support.fences import Fences
from tests.support.schemes import (
    FP8_SCHEMES,
    SCHEMES,
    UNPACKED_TO_FP8,
    each_tensor,
    scheme_case,
    uneven,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(HERE.arch != "sm_90", reason="needs Hopper")]

ON_FP8 = FP8_SCHEMES + UNPACKED_TO_FP8
NARROW = Tile(16, 128, 128, num_stages=3, kernel="hopper_swap", swap=True)
WIDE = Tile(128, 256, 64, num_stages=3, kernel="hopper_swap", swap=True)


def check(case, up, down, saved=None):
    """On the whole GPU, and on a sliver of it, where each program takes many runs of tiles."""
    tiles = {"up": up, "down": down}
    assert not pass_refusal(tiles, case.shape, len(case.x), HERE)
    if not isinstance(case.down, torch.Tensor):
        case = each_tensor(case, Fences().copy)
    outputs = [
        check_output(case, lambda case, gpu=gpu: case.run_tiles(tiles, gpu, saved))
        for gpu in (HERE, replace(HERE, multiprocessors=1))
    ]
    assert torch.equal(*outputs)
    return outputs[0]


def rows_of_every_height(case):
    """Experts with 143, 90 and 40 rows, and some pairs that go elsewhere."""
    ids = torch.tensor([0] * 143 + [1] * 90 + [2] * 40 + [3] * 7)[torch.randperm(280)]
    return replace(case, ids=ids.view(140, 2).to(case.ids))


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name not in ON_FP8])
def test_each_format_matches(device, scheme):
    case = scheme_case(device, scheme, 140, 704, 160, bias=True)
    check(rows_of_every_height(case), NARROW, WIDE)


@pytest.mark.parametrize("scheme", ["fp8", *UNPACKED_TO_FP8])
@pytest.mark.parametrize("wide_up", [False, True])
def test_on_fp8_each_format_equals_the_portable_kernel(device, scheme, wide_up):
    """Both quantise the same activations, so they agree far better than with the reference."""
    sizes = (704, 160) if "4" in scheme else (640, 192)
    case = rows_of_every_height(scheme_case(device, scheme, 140, *sizes, bias=True))
    tiles = replace(NARROW, block_k=256), replace(WIDE, block_m=64, block_k=128)
    out = check(case, *(reversed(tiles) if wide_up else tiles))
    portable = dict.fromkeys(("up", "down"), Tile(16, 64, 128, swap=True))
    assert relative_error(out, case.run_tiles(portable)) < 0.004


def test_int4_a8_takes_zero_points_by_group_and_fp16(device):
    case = make_case(device, 40, 384, 256, format="fp16", activation="relu2")
    gate_up, down = (
        moe.quantize(uneven(w), "int4_a8", zero_point=True) for w in (case.gate_up, case.down)
    )
    tile = replace(NARROW, block_m=64, block_k=256)
    check(replace(case, gate_up=gate_up, down=down), tile, tile)


@pytest.mark.parametrize("scheme", ["fp8", "fp7"])
def test_a_shard_that_cuts_fp8_blocks_matches(device, scheme):
    case = scheme_case(device, scheme, 100, 256, 384)
    case = replace(case, gate_up=case.gate_up.shard(1, 1, 2, 2), down=case.down.shard(2, 1, 2))
    check(case, replace(WIDE, block_m=64, block_k=128), replace(NARROW, block_m=8))


@pytest.mark.parametrize(
    ("scheme", "dtype", "scales"),
    [
        ("int4", "fp16", torch.float16),
        ("int4_32_zeros", "bf16", torch.float16),
        ("int4_32_zeros", "fp16", torch.float32),
        ("int8_32", "fp16", torch.bfloat16),
        ("mxfp4", "fp16", torch.uint8),
        ("nvfp4", "fp16", torch.float8_e4m3fn),
        ("mxfp8", "fp16", torch.uint8),
    ],
    ids=str,
)
def test_each_type_of_activations_and_scales_matches(device, scheme, dtype, scales):
    case = scheme_case(device, scheme, 30, 320, 96, dtype=dtype, activation="relu2")
    gate_up, down = (replace(w, scales=w.scales.to(scales)) for w in (case.gate_up, case.down))
    check(replace(case, gate_up=gate_up, down=down), NARROW, replace(NARROW, block_k=256))


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "mxfp8"])
def test_a_quad_shares_its_scales_with_or_without_spare_registers(device, scheme):
    """In one of the two GEMMs, every second row of mxfp4's scales starts in mid-word."""
    crowded = Tile(32, 128, 256, num_stages=2, kernel="hopper_swap", swap=True)
    case = rows_of_every_height(scheme_case(device, scheme, 140, 512, 320))
    check(case, crowded, NARROW)
    check(case, NARROW, crowded)


@pytest.mark.parametrize("scheme", ["bf12", "int4"])
def test_a_shard_with_refined_groups_saves_its_pre_activation(device, scheme):
    case = scheme_case(device, scheme, 100, 256, 192, routing="one_expert")
    case = replace(case, gate_up=case.gate_up.shard(1, 1, 2, 2), down=case.down.shard(2, 1, 2))
    saved = passes.empty_saved(case.x, case.routing, case.experts)
    check(case, WIDE, replace(NARROW, block_m=8), saved)
    expected = case.x.float() @ case.gate_up.dequantize()[-1].T
    assert relative_error(saved, expected.repeat_interleave(2, 0)) < case.tolerance


@pytest.mark.parametrize(("format", "activation"), [("bf16", "swiglu"), ("fp16", "relu2")])
def test_plain_weights_match(device, format, activation):
    case = make_case(device, 140, 704, 208, 3, format=format, activation=activation, bias=True)
    check(rows_of_every_height(case), WIDE, NARROW)
