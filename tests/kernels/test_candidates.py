"""The passes on explicit tiles: whatever the tuner may choose gives the right numbers."""

import random
from dataclasses import replace

import pytest
import torch

from moe.activations import ACTIVATIONS
from moe.kernels import passes
from moe.reference import relative_error
from moe.tiles.gpu import INTERPRETER
from moe.tiles.shape import PASSES
from tests.support.cases import (
    HERE,
    ON_GPU,
    ROUTINGS,
    check_output,
    check_tile_training,
    make_case,
)
from tests.support.tiles import GPUS, code_path, covering, label, shape_of, sorting, usable

# The quantiser also passes over the rows that no expert wrote.
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")

SMALL = {"hidden": 256, "inner": 128, "experts": 4, "top_k": 2}
# Deeper than any pipeline, and no multiple of the widest tiles.
LARGE = {"hidden": 1152, "inner": 640, "experts": 9, "top_k": 2}
LARGE_TOKENS = 1500
HOPPER = HERE if ON_GPU else GPUS["sm_90"]
PORTABLE = {tile.kernel for tile in usable("up", shape_of(**SMALL), 1, INTERPRETER)}


def portable_path(tile):
    return code_path(tile) if tile.kernel in PORTABLE else None


def native_binary(tile):
    """Every tile that the interpreter cannot run, but for settings that only change its launch."""
    return None if tile.kernel in PORTABLE else tile.compiled


def forward_tiles(sizes, tokens, gpu, trait, formats=("bf16", "fp8")):
    return [
        (format, tiles)
        for format in formats
        for tiles in covering(shape_of(**sizes, format=format), tokens, gpu, "forward", trait)
    ]


@pytest.mark.parametrize(
    ("format", "tiles"), forward_tiles(SMALL, 20, HERE, portable_path), ids=label
)
def test_each_portable_path_matches(device, format, tiles):
    tokens = 3 if min(tile.block_m for tile in tiles.values()) < 8 else 20
    case = make_case(device, tokens, **SMALL, format=format, bias=True, routing="ragged")
    check_output(case, lambda case: case.run_tiles(tiles))


@pytest.mark.parametrize(
    "tiles", covering(shape_of(**SMALL), 40, HERE, "backward", portable_path), ids=label
)
def test_each_portable_path_gives_the_gradients(device, tiles):
    case = make_case(device, 40, **SMALL, routing="ragged")
    check_tile_training(case, sorting(case.shape, 40, HERE), tiles)


def random_tiles(draw, case, pass_name, sorts):
    def choose(name):
        tiles = usable(name, case.shape, len(case.x), HERE)
        tiles = [t for t in tiles if t.sorts == sorts and t.kernel in PORTABLE]
        kernel = draw.choice(sorted({tile.kernel for tile in tiles}))
        tile = draw.choice([tile for tile in tiles if tile.kernel == kernel])
        return replace(tile, group_m=draw.choice([1, 2, 3]))

    return {name: choose(name) for name in PASSES[pass_name]}


def random_case(draw, device, formats, most_tokens):
    torch.manual_seed(draw.getrandbits(32))
    activation, experts = draw.choice(list(ACTIVATIONS)), draw.randint(1, 6)
    hidden, inner = (draw.randint(2, 9) * draw.choice([1, 5, 16, 16]) for _ in range(2))
    return make_case(
        device,
        draw.randint(2, most_tokens),
        8 + hidden if hidden < 8 else hidden,
        8 + inner if inner < 8 else inner,
        experts,
        draw.randint(1, min(experts, 3)),
        format=draw.choice(formats),
        activation=activation,
        bias=draw.random() < 0.5,
        interleaved=ACTIVATIONS[activation].gated and draw.random() < 0.3,
        routing=draw.choice(list(ROUTINGS)),
    )


@pytest.mark.parametrize("seed", range(3 if ON_GPU else 32))
def test_random_shapes_routings_and_tiles(device, seed):
    draw, sorts = random.Random(seed), seed % 3 > 0
    case = random_case(draw, device, ["bf16", "fp16", "fp32", "fp8"], 40 if sorts else 4)
    # Not every shape has a kernel that skips the sort.
    sorts |= not all(
        any(not tile.sorts for tile in usable(name, case.shape, len(case.x), HERE))
        for name in PASSES["forward"]
    )
    tiles = random_tiles(draw, case, "forward", sorts)
    check_output(case, lambda case: case.run_tiles(tiles))


@pytest.mark.parametrize("seed", range(1 if ON_GPU else 10))
def test_random_training(device, seed):
    draw = random.Random(seed)
    case = random_case(draw, device, ["bf16", "fp16", "fp32"], 40)
    check_tile_training(case, *(random_tiles(draw, case, name, True) for name in PASSES))


def launches(tiles):
    """The tiles on the whole GPU, and on a sliver of it, where each program takes many tiles."""
    grouped = {name: replace(tile, group_m=3) for name, tile in tiles.items()}
    return [(tiles, HERE), (grouped, replace(HERE, multiprocessors=3))]


def large_cases(device, **options):
    """Ragged experts; then too few rows to fill a tile; then exactly full tiles."""
    for tokens, routing in ((LARGE_TOKENS, "ragged"), (3, "absent"), (256, "one_expert")):
        yield make_case(device, tokens, **LARGE, routing=routing, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "tiles"),
    forward_tiles(LARGE, LARGE_TOKENS, HOPPER, native_binary, ("bf16", "fp8", "bf12", "mxfp4")),
    ids=label,
)
def test_each_native_tile_matches(device, format, tiles):
    for case in large_cases(device, format=format):
        outputs = [
            check_output(case, lambda case, launch=launch: case.run_tiles(*launch))
            for launch in launches(tiles)
        ]
        assert torch.equal(*outputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tiles", covering(shape_of(**LARGE), LARGE_TOKENS, HOPPER, "backward", native_binary), ids=label
)
def test_each_native_tile_gives_the_gradients(device, tiles):
    for case in large_cases(device):
        forward = sorting(case.shape, LARGE_TOKENS, HERE)
        for backward, gpu in launches(tiles):
            check_tile_training(case, forward, backward, gpu)


def native_tiles(case, pass_name):
    found = covering(case.shape, LARGE_TOKENS, HERE, pass_name, native_binary)
    return found or pytest.skip(f"{HERE.name} has only the portable kernels")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"inner": 208, "activation": "swiglu_clamped", "bias": True},
        {"inner": 320, "activation": "relu2", "format": "fp16"},
    ],
    ids=str,
)
def test_native_kernels_train_on_partial_tiles(device, options):
    case = make_case(device, LARGE_TOKENS, **LARGE | options, routing="ragged")
    check_tile_training(case, *(native_tiles(case, name)[0] for name in PASSES))


@pytest.mark.gpu
@pytest.mark.parametrize(("activation", "ranks"), [("swiglu", 2), ("relu2", 1)])
def test_native_kernels_take_refined_and_ungated_fp8(device, activation, ranks):
    sizes = LARGE | {"inner": 384, "activation": activation}
    case = make_case(device, LARGE_TOKENS, **sizes, format="fp8", routing="ragged")
    gate_up = case.gate_up.shard(1, ranks - 1, ranks, 1 + case.shape.gated)
    case = replace(case, gate_up=gate_up, down=case.down.shard(2, ranks - 1, ranks))
    for tiles in native_tiles(case, "forward"):
        check_output(case, lambda case, tiles=tiles: case.run_tiles(tiles))


@pytest.mark.gpu
def test_native_kernels_save_the_pre_activation_of_frozen_fp8_weights(device):
    case = make_case(device, LARGE_TOKENS, **LARGE, format="fp8", routing="one_expert")
    saved = passes.empty_saved(case.x, case.routing, case.experts)
    check_output(case, lambda case: case.run_tiles(native_tiles(case, "forward")[0], saved=saved))
    expected = case.x.float() @ case.gate_up.dequantize()[-1].T
    assert relative_error(saved, expected.repeat_interleave(2, 0)) < case.tolerance
