"""The `blackwell` tiles: who may choose them, their numbers, and their compiled code.

The interpreter runs their source whole. A GPU without tensor memory runs it unspecialised.
"""

import json
from dataclasses import replace
from itertools import product

import pytest

from moe.formats.registry import FORMATS
from moe.tiles.limits import pass_refusal, refusal
from moe.tiles.ranking import default_tiles, families
from moe.tiles.shape import FORWARD, PASSES
from moe.tiles.tile import Tile
from tests.kernels.blackwell_check import BLACKWELLS, meta_case, own_tiles
from tests.support.cases import HERE, ON_GPU, check_output, check_tile_training, make_case
from tests.support.processes import run_python
from tests.support.schemes import scheme_case
from tests.support.tiles import GPUS, label, sorting

B200 = GPUS["sm_100"]
PLAIN = Tile(128, 128, 64, 8, 8, kernel="blackwell", tma=True)
SCALED = replace(PLAIN, swap=True, dot_scaled=True)
needs_room = pytest.mark.skipif(
    HERE.shared_memory < B200.shared_memory, reason="the tiles are too large for this GPU"
)
interpreted = pytest.mark.skipif(ON_GPU, reason="each case would compile more kernels")
# The quantiser also passes over the rows that no expert wrote.
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")


def kernels(found):
    return {tile.kernel for family in found for tiles in family.values() for tile in tiles}


@pytest.mark.parametrize(
    "format", [name for name in FORMATS if name not in ("fp32", "bf12", "fp7")]
)
def test_they_are_offered_to_a_search_and_are_never_the_default(format):
    shape = meta_case(format).shape
    for arch, tokens in product(("sm_100", "sm_103"), (16, 16384)):
        gpu = BLACKWELLS[arch]
        assert "blackwell" in kernels(families(shape, tokens, gpu, unproven=True))
        assert "blackwell" not in kernels(families(shape, tokens, gpu))
        assert "blackwell" not in {t.kernel for t in default_tiles(shape, tokens, gpu).values()}
    for gpu in (GPUS["sm_90"], BLACKWELLS["sm_120"], BLACKWELLS["sm_121"]):
        assert not own_tiles("up", shape, gpu)


@pytest.mark.parametrize(
    ("tile", "format", "reason"),
    [
        (replace(PLAIN, num_warps=16), "bf16", "4 or 8 warps"),
        (replace(PLAIN, block_m=32), "bf16", "64 rows on its wide side"),
        (replace(PLAIN, block_m=256, block_n=256, specialize=True, flatten=True), "bf16", "1024"),
        (replace(PLAIN, specialize=True, tma=False), "bf16", "needs USE_TMA"),
        (replace(PLAIN, specialize=True, num_stages=8), "bf16", "shared memory"),
        (SCALED, "nvfp4", "mxfp4 or mxfp8"),
        (replace(SCALED, swap=False), "mxfp4", "needs swap"),
    ],
)
def test_a_tile_that_cannot_run_is_refused_with_its_reason(tile, format, reason):
    assert reason in refusal("up", tile, meta_case(format).shape, 1, B200)


def test_other_gpus_kernels_and_groups_refuse_their_switches():
    shape = meta_case("mxfp4").shape
    assert refusal("up", SCALED, shape, 1, B200) is None
    assert "not sm_120" in refusal("up", SCALED, shape, 1, BLACKWELLS["sm_120"])
    assert "groups of 32" in refusal("down", SCALED, replace(shape, down_block=(1, 16)), 1, B200)
    with pytest.raises(ValueError, match="use kernel='blackwell'"):
        replace(SCALED, kernel="grouped")


@pytest.mark.parametrize(
    ("arch", "format", "group", "tile"),
    [
        ("sm_120", "int8", 32, Tile(128, 128, 128, 8, 8, 3, swap=True, tma=True)),
        ("gfx942", "mxfp8", 32, Tile(64, 128, 128, 8, 4, 3, swap=True)),
    ],
)
def test_scales_count_against_a_small_shared_memory(arch, format, group, tile):
    shape = replace(meta_case(format).shape, up_block=(1, group))
    assert "shared memory" in refusal("up", tile, shape, 1, (GPUS | BLACKWELLS)[arch])


@pytest.mark.parametrize("arch", ["sm_103", "sm_120", "sm_121"])
def test_every_format_has_defaults_that_can_run(arch):
    gpu = BLACKWELLS[arch]
    for format, tokens in product(FORMATS, (1, 8192)):
        shape = meta_case(format).shape
        assert pass_refusal(default_tiles(shape, tokens, gpu), shape, tokens, gpu) is None


def pairs(format):
    """Tiles for a pass that between them hold every candidate of the format."""
    up, down = (own_tiles(name, meta_case(format).shape, B200) for name in FORWARD)
    count = max(len(up), len(down))
    return [(format, {"up": up[i % len(up)], "down": down[i % len(down)]}) for i in range(count)]


def case_of(device, format, sizes=(21, 288, 160), **options):
    """Partial tiles on every side."""
    if format == "bf16":
        return make_case(device, *sizes, 3, routing="ragged", **options)
    return scheme_case(device, format, *sizes, routing="ragged", **options)


EVERY_PAIR = [
    pair
    for format in ("bf16", "fp8", "fp8_channel", "int8", "int4", "mxfp4", "mxfp8", "nvfp4")
    for pair in pairs(format)
]
FEW_PAIRS = [*pairs("bf16"), *pairs("fp8")[::2], *pairs("mxfp4")[::2], *pairs("mxfp8")[1::2]]


@interpreted
@pytest.mark.parametrize(("format", "tiles"), EVERY_PAIR, ids=label)
def test_every_candidate_matches_in_the_interpreter(format, tiles):
    check_output(case_of("cpu", format, bias=True), lambda case: case.run_tiles(tiles))


@needs_room
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "tiles"), EVERY_PAIR if HERE.has_tensor_memory else FEW_PAIRS, ids=label
)
def test_the_candidates_match_on_a_gpu(device, format, tiles):
    """More steps than stages, and on a sliver of the GPU many tiles for each program."""
    case = case_of(device, format, (700, 1184, 672))
    for gpu in (HERE, replace(HERE, multiprocessors=3)):
        check_output(case, lambda case, gpu=gpu: case.run_tiles(tiles, gpu))


@interpreted
def test_gate_and_up_rows_take_their_own_block_scales(device):
    """These sizes fill the tiles, which then load one scale for each half."""
    case = scheme_case(device, "fp8", 21, 256, 256)
    for _, tiles in pairs("fp8")[::2]:
        check_output(case, lambda case, tiles=tiles: case.run_tiles(tiles))


@needs_room
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_dot_scaled_takes_fp16_activations(device, format):
    case = case_of(device, format, dtype="fp16")
    check_output(case, lambda case: case.run_tiles(dict.fromkeys(FORWARD, SCALED)))


@interpreted
def test_rows_that_no_descriptor_takes_run_unspecialised(device):
    _, tiles = pairs("bf16")[0]
    check_output(make_case(device, 9, 100, 36), lambda case: case.run_tiles(tiles))


@interpreted
@pytest.mark.parametrize("index", [0, 2])
def test_they_give_the_gradients(device, index):
    case = case_of(device, "bf16", (21, 96, 80))
    backward = dict.fromkeys(PASSES["backward"], Tile(128, 128, 32))
    backward |= {n: own_tiles(n, case.shape, B200)[index] for n in ("grad_hidden", "grad_input")}
    check_tile_training(case, sorting(case.shape, len(case.x), HERE), backward)


def built(*arguments):
    printed = run_python("-m", "tests.kernels.blackwell_check", *arguments)
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.compiles
@pytest.mark.skipif(ON_GPU, reason="the other tests build the kernels for this GPU")
def test_they_use_tcgen05_fit_and_do_not_spill():
    found = built("sm_100:few", "sm_103:one", "sm_120:small", "sm_121:one")
    own = [kernel for kernel in found if kernel["tile"].startswith("blackwell")]
    assert {kernel["arch"] for kernel in own} == {"sm_100", "sm_103"}
    assert {kernel["arch"] for kernel in found} == set(BLACKWELLS)
    for kernel in found:
        assert kernel["shared"] <= BLACKWELLS[kernel["arch"]].shared_memory, kernel
    for kernel in own:
        assert kernel["tcgen05"] and kernel["tensor_memory"] <= 512, kernel
        assert kernel["spilled"] == 0, kernel
        assert kernel["specialized"] == ("specialize" in kernel["tile"]), kernel
