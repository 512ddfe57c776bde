"""Tiles for the tests, always drawn from the candidates, so that a new kernel is covered too."""

from moe.tiles.candidates import candidates
from moe.tiles.gpu import Gpu
from moe.tiles.limits import refusal
from moe.tiles.shape import PASSES, Shape

GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("A100", "sm_80", 108, 166912, 40 * 2**20, 2.04, 312.0),
        Gpu("L40S", "sm_89", 142, 101376, 96 * 2**20, 0.86, 362.0),
        Gpu("H100", "sm_90", 132, 232448, 50 * 2**20, 3.35, 989.0),
        Gpu("B200", "sm_100", 148, 232448, 126 * 2**20, 8.0, 2250.0),
        Gpu("MI300X", "gfx942", 304, 65536, 256 * 2**20, 5.3, 1307.0),
    )
}


def shape_of(hidden, inner, experts, top_k, format="bf16", gated=True):
    block = (128, 128) if format == "fp8" else (0, 0)
    return Shape(hidden, inner, experts, experts, top_k, gated, format, block, block)


def kind(tile):
    return tile.kernel


def code_path(tile):
    """What selects a branch in a kernel, as opposed to a size."""
    return tile.kernel, tile.swap, tile.tma, tile.flatten, tile.widen, tile.block_m == 1


def usable(name, shape, tokens, gpu):
    tiles = candidates(name, shape, gpu)
    return [tile for tile in tiles if not refusal(name, tile, shape, tokens, gpu)]


def covering(shape, tokens, gpu, pass_name, trait):
    """Few sets of tiles that between them give each GEMM every value of `trait`.

    A trait of None leaves a tile out, unless its GEMM would be left with none.
    """
    found = []
    for sorts in (True, False):
        choices, wanted = {}, 0
        for name in PASSES[pass_name]:
            tiles = [tile for tile in usable(name, shape, tokens, gpu) if tile.sorts == sorts]
            firsts = {}
            for tile in tiles:
                firsts.setdefault(trait(tile), tile)
            firsts.pop(None, None)
            choices[name], wanted = list(firsts.values()) or tiles[:1], max(wanted, len(firsts))
        if all(choices.values()):
            found += [{n: c[i % len(c)] for n, c in choices.items()} for i in range(wanted)]
    return found


def sorting(shape, tokens, gpu):
    """Forward tiles that can save the pre-activation."""
    return covering(shape, tokens, gpu, "forward", kind)[0]


def label(value):
    """A test's id for a set of tiles."""
    if not isinstance(value, dict):
        return None
    return "+".join(dict.fromkeys(str(tile).replace(" ", "_") for tile in value.values()))
