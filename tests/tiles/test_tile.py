"""Tiles as values, and the limits that are judged without compiling."""

import json
import re
from dataclasses import replace
from itertools import product

import pytest

from moe.tiles.candidates import candidates, hint_variants
from moe.tiles.counts import multiplies_fp8
from moe.tiles.limits import pass_refusal, refusal
from moe.tiles.ranking import default_tiles
from moe.tiles.shape import PASSES
from moe.tiles.tile import CACHE_MODIFIERS, EVICTION_POLICIES, Tile
from tests.support.tiles import GPUS, covering, kind, shape_of

H100 = GPUS["sm_90"]
BF16, FP8 = (shape_of(4096, 384, 128, 8, format) for format in ("bf16", "fp8"))
TILE = Tile(64, 64, 64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"BLOCK_SIZE_M": 48}, "BLOCK_SIZE_M=48: use a power of two"),
        ({"BLOCK_SIZE_K": 0}, "BLOCK_SIZE_K=0"),
        ({"BLOCK_SIZE_N": "64"}, "BLOCK_SIZE_N='64': expected int"),
        ({"num_stages": True}, "num_stages=True: expected int"),
        ({"GROUP_SIZE_M": 0}, "GROUP_SIZE_M=0: use 1 or more"),
        ({"kernel": "fast"}, "kernel='fast'"),
        ({"cache_modifier": ".cs"}, "cache_modifier='.cs'"),
        ({"BLOCK_M": 64}, "unknown key 'BLOCK_M'"),
    ],
)
def test_a_bad_field_is_named(change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Tile.from_json(TILE.to_json() | change)


def test_an_incomplete_entry_is_refused():
    with pytest.raises(ValueError, match="BLOCK_SIZE_K is missing"):
        Tile.from_json({"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 16})
    with pytest.raises(ValueError, match="is no tile"):
        Tile.from_json([16, 16, 16])


def test_every_candidate_survives_json_and_has_a_name_of_its_own():
    tiles = {tile for shape in (BF16, FP8) for tile in candidates("up", shape, H100)}
    assert {Tile.from_json(json.loads(json.dumps(tile.to_json()))) for tile in tiles} == tiles
    assert len({str(tile) for tile in tiles}) == len(tiles)  # The name keys Triton's cache.


@pytest.mark.parametrize("pair", list(product(CACHE_MODIFIERS[1:], EVICTION_POLICIES[1:])), ids=str)
def test_a_modifier_never_meets_a_policy(pair):
    with pytest.raises(ValueError, match="keep one"):
        replace(TILE, cache_modifier=pair[0], eviction_policy=pair[1])


def test_hint_variants_replace_the_hint_that_a_tile_has():
    variants = hint_variants(replace(TILE, cache_modifier=".cg"))
    hints = [tile.cache_modifier + tile.eviction_policy for tile in variants]
    assert hints == [*CACHE_MODIFIERS[1:], *EVICTION_POLICIES[1:]]
    assert hint_variants(replace(TILE, tma=True)) == []


@pytest.mark.parametrize(
    ("tile", "shape", "arch", "reason"),
    [
        (Tile(128, 256, 128, 1, 8, 4), FP8, "sm_89", "shared memory, and NVIDIA L40S has 101376"),
        (Tile(64, 64, 256), FP8, "sm_90", "fp8 needs 32 to 128"),
        (Tile(64, 64, 128), replace(FP8, up_block=(64, 64)), "sm_90", "fp8 needs 32 to 64"),
        (Tile(64, 64, 128), FP8, "sm_80", "A100-SXM4-80GB has no fp8 units"),
        (Tile(8, 64, 64), BF16, "sm_90", "at least 16"),
        (Tile(16, 64, 512, num_stages=2, tma=True), BF16, "sm_90", "at most 256"),
    ],
)
def test_a_tile_that_cannot_run_is_refused_with_its_reason(tile, shape, arch, reason):
    assert reason in refusal("up", tile, shape, 1, GPUS[arch])


def test_both_gemms_must_agree_on_the_sort():
    found = covering(BF16, 1, H100, "forward", kind)
    mixed = {"up": found[0]["up"], "down": found[-1]["down"]}
    assert "sorts" in pass_refusal(mixed, BF16, 1, H100)


@pytest.mark.parametrize("arch", GPUS)
def test_every_call_has_default_tiles_that_can_run_it(arch):
    gpu = GPUS[arch]
    shapes = [BF16, FP8, shape_of(511, 33, 4, 2, "fp32"), shape_of(1, 1, 1, 1, "fp16", False)]
    shapes += [replace(FP8, down_block=(128, 16)), replace(BF16, standard_layout=False)]
    for shape, tokens, pass_name in product(shapes, (1, 33, 700, 10**6), PASSES):
        tiles = default_tiles(shape, tokens, gpu, pass_name)
        assert pass_refusal(tiles, shape, tokens, gpu) is None
        if pass_name == "forward" and not gpu.has_fp8:
            assert not any(multiplies_fp8(tile, shape) for tile in tiles.values())
