"""Tiles for the gradient through quantised weights.

That product sums over the weights' rows: a step takes `block_n` of them, and a program gives
`block_m` rows of `block_k` columns.
"""

from moe.tiles.gpu import Gpu
from moe.tiles.shape import Shape
from moe.tiles.tile import Tile, Tiles

# By the most rows that an expert is expected to have.
_BY_ROWS = (
    (12, Tile(16, 64, 128, 1, 4, 3, widen=True)),
    (48, Tile(64, 64, 128, 1, 4, 3, widen=True)),
)
_MANY_ROWS = Tile(128, 64, 128, 4, 8, 3, widen=True)
_FITS_ANY_GPU = Tile(64, 32, 128, 4, 4, 2, widen=True)
_LEAST_SHARED_MEMORY = 96 * 1024  # that the others need


def frozen_tiles(shape: Shape, tokens: int, gpu: Gpu) -> Tiles:
    rows = tokens * shape.top_k / shape.total_experts
    tile = next((tile for most, tile in _BY_ROWS if rows <= most), _MANY_ROWS)
    if gpu.shared_memory < _LEAST_SHARED_MEMORY:
        tile = _FITS_ANY_GPU
    return {"grad_hidden": tile, "grad_input": tile}


def frozen_thresholds(shape: Shape) -> list[int]:
    """Token counts that between them reach every tile."""
    return [most * shape.total_experts // shape.top_k + 1 for most, _ in _BY_ROWS]
