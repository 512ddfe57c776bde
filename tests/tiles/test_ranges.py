"""A tile that is too large for any kernel still opens, and says which setting is at fault."""

from dataclasses import replace

import pytest

from moe.formats.registry import FORMATS
from moe.tiles.candidates import candidates
from moe.tiles.shape import FORWARD
from moe.tiles.tile import Tile
from tests.support.tiles import GPUS
from tuner.calibrate.sweep import shape_of

TILE = Tile(64, 64, 64)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("BLOCK_SIZE_M", 2**11),
        ("BLOCK_SIZE_N", 2**31),
        ("BLOCK_SIZE_K", 2**70),
        ("GROUP_SIZE_M", 2**31 - 1),
        ("num_warps", 64),
        ("num_stages", 10**6),
        ("persistent", 10**9),
    ],
)
def test_a_setting_past_its_range_is_named(key, value):
    tile = Tile.from_json(TILE.to_json() | {key: value})
    assert f"{key}={value} is out of range: use at most" in tile.out_of_range(GPUS["sm_90"])


def test_a_program_has_at_most_1024_threads():
    tile = replace(TILE, num_warps=32)
    assert tile.out_of_range(GPUS["sm_90"]) is None
    assert "at most 16" in tile.out_of_range(GPUS["gfx942"])


def test_a_step_must_fit_one_tensor():
    assert "weights" in Tile(64, 64, 1024, kernel="vector").out_of_range(GPUS["sm_90"])


def test_the_ranges_leave_room_above_every_candidate():
    gpu = GPUS["sm_90"]
    for format in FORMATS:
        for name in FORWARD:
            for tile in candidates(name, shape_of((8192, 8192, 64, 8), format), gpu):
                doubled = replace(tile, block_k=2 * tile.block_k, num_warps=2 * tile.num_warps)
                assert doubled.out_of_range(gpu) is None
