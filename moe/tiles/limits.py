"""Which tiles can run a GEMM, judged without compiling them."""

from moe.tiles.gpu import Gpu
from moe.tiles.shape import FORWARD, Shape
from moe.tiles.tile import Tile, Tiles


def refusal(name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> str | None:
    """Why the tile cannot run the GEMM called `name`, or None if it can."""
    if reason := tile.out_of_range(gpu):
        return reason
    if not tile.sorts and name not in FORWARD:
        return f"the {tile.kernel} kernel has no backward pass"
    return tile.kind.refusal(name, tile, shape, tokens, gpu)


def pass_refusal(tiles: Tiles, shape: Shape, tokens: int, gpu: Gpu) -> str | None:
    """Why the tiles cannot run one pass together, or None if they can."""
    if len({tile.sorts for tile in tiles.values()}) > 1:
        return "one GEMM's kernel sorts the rows and another's does not"
    for name, tile in tiles.items():
        if reason := refusal(name, tile, shape, tokens, gpu):
            return f"{name} ({tile}): {reason}"
    return None
