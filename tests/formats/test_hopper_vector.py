"""The `hopper_vector` kernels, which the interpreter cannot run, in each format and form."""

from dataclasses import replace

import pytest
import torch

from moe.formats.registry import FORMATS
from moe.reference import relative_error
from moe.runtime.launch import diverted
from moe.tiles.limits import pass_refusal
from moe.tiles.ranking import default_tiles
from moe.tiles.tile import Tile
from tests.support.cases import HERE, TOLERANCES, check_output, make_case
from tests.support.fences import Fences
from tests.support.schemes import SCHEMES, as_fnuz, each_tensor, scheme_case

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(HERE.arch != "sm_90", reason="needs Hopper")]


def check(case, slots=4):
    chunk = FORMATS[case.shape.format].chunk
    tiles = {
        "up": Tile(1, 4, 64 * chunk, 1, 2, 1, "hopper_vector"),
        "down": Tile(slots, 4, 32 * chunk // slots, 1, 1, 2, "hopper_vector"),
    }
    assert not pass_refusal(tiles, case.shape, len(case.x), HERE)
    if not isinstance(case.down, torch.Tensor):
        case = each_tensor(case, Fences().copy)
    out = check_output(case, lambda case: case.run_tiles(tiles))
    assert relative_error(out, case.expected()) < TOLERANCES["bf16"]  # Nothing is quantised.


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if "_a8" not in name])
def test_each_format_matches(device, scheme):
    check(scheme_case(device, scheme, 5, 2208, 160, bias=True, routing="absent"))


@pytest.mark.parametrize("scheme", ["fp8", "fp7", "int8", "int4_32_zeros", "mxfp4", "nvfp4"])
def test_fp16_matches_one_slot_at_a_time(device, scheme):
    options = {"dtype": "fp16", "activation": "relu2", "routing": "absent"}
    check(scheme_case(device, scheme, 3, 256, 1184, **options), slots=1)


@pytest.mark.parametrize("scheme", ["fp8", "fp7", "int4"])
def test_a_shard_with_refined_groups_matches(device, scheme):
    case = scheme_case(device, scheme, 3, 256, 384)
    check(replace(case, gate_up=case.gate_up.shard(1, 1, 2, 2), down=case.down.shard(2, 1, 2)), 8)


def test_fnuz_weights_match(device):
    case = scheme_case(device, "fp8_channel", 3, 256, 128)
    check(replace(case, gate_up=as_fnuz(case.gate_up), down=as_fnuz(case.down)))


@pytest.mark.parametrize(("format", "activation"), [("bf16", "swiglu"), ("fp16", "relu2")])
def test_plain_weights_match(device, format, activation):
    check(make_case(device, 5, 1000, 72, 7, 5, format=format, activation=activation, bias=True))


def test_only_the_down_kernel_starts_during_the_one_before(device):
    """The up kernel would keep the small L1 that the router's GEMM leaves."""
    case, overlapped = make_case(device, 1, 256, 128), []
    tiles = default_tiles(case.shape, 1, HERE, without=frozenset({"direct"}))
    assert {tile.kernel for tile in tiles.values()} == {"hopper_vector"}
    with diverted(lambda kernel, grid, options, *args: overlapped.append(options["launch_pdl"])):
        case.run_tiles(tiles)
    assert overlapped == [False, True]
