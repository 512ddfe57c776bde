"""The tiles for a call: from a tuned table if one covers it, else from the cost model."""

from moe.tiles.gpu import Gpu
from moe.tiles.ranking import BUCKETS, default_tiles
from moe.tiles.shape import Shape
from moe.tiles.tile import Tiles


def tiles_for(
    shape: Shape,
    tokens: int,
    gpu: Gpu,
    pass_name: str = "forward",
    without: frozenset[str] = frozenset(),
) -> Tiles:
    """Tiles that can run the call and use none of the kernels named in `without`."""
    return default_tiles(shape, tokens, gpu, pass_name, without)


def token_counts(shape: Shape, gpu: Gpu) -> list[int]:
    """Token counts that between them reach every result of `tiles_for`."""
    return list(BUCKETS)
