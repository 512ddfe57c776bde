"""Tiles for `batch_invariant=True`: at every token count, they sum in one order."""

from functools import lru_cache

from moe.formats.mxfp4 import MXFP4
from moe.formats.registry import FORMATS
from moe.tiles.cost import predict_us
from moe.tiles.counts import multiplies_fp8
from moe.tiles.gpu import Gpu
from moe.tiles.kinds import UNSORTED, WARP_SPECIALIZED
from moe.tiles.ranking import bucket, default_tiles, families
from moe.tiles.shape import Shape
from moe.tiles.tile import Tile, Tiles

_MIDDLE_TOKENS = 512  # Where one tile serves every count, it is the best for this one.


def invariant_tiles(
    usual: Tiles, shape: Shape, tokens: int, gpu: Gpu, without: frozenset[str]
) -> Tiles:
    """The `usual` tiles if they sum in the common order, else the best that do.

    Only on Hopper is it known which tiles agree. Elsewhere one tile serves every count.
    """
    if not _has_many_tiles(shape, gpu):
        return default_tiles(shape, _MIDDLE_TOKENS, gpu, "forward", UNSORTED | WARP_SPECIALIZED)
    if all(sums_in_order(name, tile, shape) for name, tile in usual.items()):
        return usual
    if tokens * shape.hidden_size >= 2**31:
        without |= WARP_SPECIALIZED
    return _best(shape, bucket(tokens), gpu, without) or usual


def sums_in_order(name: str, tile: Tile, shape: Shape) -> bool:
    """Whether, on sm_90, it adds one `wgmma` after another along K.

    `mma.sync` takes fp8 at another precision, and packed weights in another order.
    """
    format, group = FORMATS[shape.format], shape.scale_block(name)[1]
    wide = tile.block_n if tile.swap else tile.block_m
    portable = not tile.kind.warp_specialized
    if not tile.kind.matrix_units or (
        portable and (wide < 64 or tile.num_warps < 4 or min(tile.block_m, tile.block_n) < 16)
    ):
        return False
    if format.bits > 4 and format.activation_group(group):  # Its activations are always quantised.
        one_group_a_step = not group or tile.block_k == min(group, 128)
        # `hopper_swap` applies the two scales in another order.
        return one_group_a_step and not tile.widen and not tile.kind.swapped
    if multiplies_fp8(tile, shape):  # W4A8 keeps 16-bit activations, which suit few tokens.
        return False
    # With few rows, the portable steps scale partial sums in place of weights.
    scales_sums = 2 * tile.block_m < tile.block_k <= group or (
        format.step is MXFP4.step and tile.block_k >= 8 * tile.block_m
    )
    return not (portable and scales_sums)


def linear_tile(tokens: int, width: int, element_size: int, gpu: Gpu) -> Tile:
    """The same for a dense product [tokens, depth] x [width, depth]."""
    if element_size == 4:
        return Tile(32, 32, 32, num_stages=2, swap=True)
    if gpu.arch != "sm_90":
        return Tile(64, 64, 64, swap=True)
    if tokens * width >= 128 * 128 * gpu.multiprocessors:
        return Tile(128, 128, 64, num_warps=8, swap=True)
    return Tile(16 if tokens <= 256 else 64, 64, 128, num_stages=4, swap=True)


@lru_cache(maxsize=256)
def _has_many_tiles(shape: Shape, gpu: Gpu) -> bool:
    """Whether some portable tiles sum in the common order. Every call can fall back on those."""
    portable = UNSORTED | WARP_SPECIALIZED
    return gpu.arch == "sm_90" and shape.format != "fp32" and bool(_best(shape, 1, gpu, portable))


@lru_cache(maxsize=1024)
def _best(shape: Shape, tokens: int, gpu: Gpu, without: frozenset[str]) -> Tiles | None:
    found = []
    for family in families(shape, tokens, gpu, "forward", without):
        fit = {n: [t for t in tiles if sums_in_order(n, t, shape)] for n, tiles in family.items()}
        if all(fit.values()):
            found.append({name: tiles[0] for name, tiles in fit.items()})
    return min(found, key=lambda tiles: predict_us(tiles, shape, tokens, gpu), default=None)
