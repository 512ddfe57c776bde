"""Tiles for the tests, always drawn from the candidates, so that a new kernel is covered too."""

from omegaconf import OmegaConf

from moe.formats.registry import FORMATS
from moe.tiles.candidates import candidates
from moe.tiles.gpu import Gpu
from moe.tiles.limits import refusal
from moe.tiles.shape import PASSES, Shape
from tests.support.paths import ROOT


def preset_gpu(name):
    return Gpu(**OmegaConf.to_container(OmegaConf.load(ROOT / "conf" / "hw" / f"{name}.yaml")))


GPUS = {gpu.arch: gpu for gpu in map(preset_gpu, ("a100", "l40s", "h100", "b200", "mi300x"))}


def shape_of(hidden, inner, experts, top_k, format="bf16", gated=True):
    block = FORMATS[format].block or (0, 0)
    return Shape(hidden, inner, experts, experts, top_k, gated, format, block, block)


def kind(tile):
    return tile.kernel


def code_path(tile):
    """What selects a branch in a kernel, as opposed to a size."""
    return (
        tile.kernel,
        tile.swap,
        tile.tma,
        tile.flatten,
        tile.widen,
        tile.by_chunk,
        tile.block_m == 1,
    )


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
