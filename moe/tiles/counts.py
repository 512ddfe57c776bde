"""What a GEMM reads and how many row blocks it has, whichever kernel runs it."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING

from moe.formats.base import Format
from moe.formats.registry import FORMATS
from moe.tiles.shape import FORWARD, Shape

if TYPE_CHECKING:
    from moe.tiles.tile import Tile


def multiplies_fp8(tile: Tile, shape: Shape) -> bool:
    """Whether the activations are quantised too, so that the fp8 units do the work."""
    return FORMATS[shape.format].fp8 is not None and tile.quantizes_activations


def reorders_activations(tile: Tile, format: Format) -> bool:
    """Whether the tile wants its fp8 activations in the order of `Quads.by_lane`."""
    quads = format.fp8 and format.fp8.quads
    return bool(quads and quads.by_lane and tile.kind.swapped and tile.quantizes_activations)


def chains_scales(tile: Tile, format: Format) -> bool:
    """Whether the tile wants the ratios of its fp8 activations' scales, and not the scales."""
    tall = tile.kind.swapped and tile.block_m == 128
    return tall and format.fp8 is not None and tile.quantizes_activations


def operand_bytes(name: str, tile: Tile, shape: Shape) -> tuple[float, float]:
    """The bytes of one activation and of one weight, as the GEMM reads them."""
    plain = 4 if shape.format == "fp32" else 2
    if name not in FORWARD:
        return plain, plain
    return 1 if multiplies_fp8(tile, shape) else plain, FORMATS[shape.format].bits / 8


@lru_cache(maxsize=4096)
def expected_blocks(shape: Shape, tokens: int, height: int) -> float:
    """The expected number of blocks of `height` rows over this rank's experts, evenly routed."""
    share = min(shape.top_k / shape.total_experts, 1.0)
    mean, deviation = tokens * share, math.sqrt(2 * tokens * share * (1 - share)) + 1e-9
    blocks = 1 - (1 - share) ** tokens
    # An expert needs one more block for each multiple of `height` that its rows pass.
    certain = max(int((mean - 4 * deviation) // height), 0)
    edge = (certain + 1) * height
    while edge < min(mean + 4 * deviation, tokens):
        blocks += math.erfc((edge + 0.5 - mean) / deviation) / 2
        edge += height
    return shape.num_experts * (blocks + min(certain, (tokens - 1) // height))


@lru_cache(maxsize=4096)
def expected_blocks_over(shape: Shape, tokens: int, height: int, least: int) -> float:
    """How many of those blocks have more than `least` rows."""
    if least == 0:
        return expected_blocks(shape, tokens, height)
    share = min(shape.top_k / shape.total_experts, 1.0)
    mean, deviation = tokens * share, math.sqrt(2 * tokens * share * (1 - share)) + 1e-9
    certain = max(int((mean - 4 * deviation - least) // height), 0)
    edges = range(least + certain * height, min(math.ceil(mean + 4 * deviation), tokens), height)
    unsure = sum(math.erfc((edge + 0.5 - mean) / deviation) / 2 for edge in edges)
    return shape.num_experts * (certain + unsure)
