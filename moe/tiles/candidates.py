"""The tiles worth considering for a GEMM. The cost model orders them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

from moe.formats.registry import FORMATS
from moe.tiles.gpu import Gpu
from moe.tiles.limits import refusal
from moe.tiles.shape import FORWARD, WEIGHT_GRADIENTS, Shape
from moe.tiles.tile import CACHE_MODIFIERS, EVICTION_POLICIES, Tile


@lru_cache(maxsize=256)
def candidates(name: str, shape: Shape, gpu: Gpu) -> tuple[Tile, ...]:
    """Every tile that can run the GEMM at some token count."""
    if name in WEIGHT_GRADIENTS:
        tiles = [*_weight_gradient(), *_hopper(name, 64)]
    else:
        tiles = [*_matrix(name, shape, gpu), *_hopper(name, _step_depth(name, shape))]
        tiles += _vector(name, shape)
    return tuple(tile for tile in dict.fromkeys(tiles) if not refusal(name, tile, shape, 1, gpu))


def hint_variants(tile: Tile) -> list[Tile]:
    """The tile under each legal cache hint. Many compile to the tile's own binary."""
    if tile.kernel == "hopper" or tile.tma:  # Descriptor loads take no hints.
        return []
    plain = replace(tile, cache_modifier="", eviction_policy="")
    variants = [replace(plain, cache_modifier=modifier) for modifier in CACHE_MODIFIERS[1:]]
    return variants + [replace(plain, eviction_policy=policy) for policy in EVICTION_POLICIES[1:]]


def _step_depth(name: str, shape: Shape) -> int:
    """The depth of 128 bytes of activations, or of one scale if that is less."""
    if name in FORWARD and FORMATS[shape.format].fp8_step is not None:
        return min(128, shape.scale_block(name)[1] or 128)
    return 32 if shape.format == "fp32" else 64


def _matrix(name: str, shape: Shape, gpu: Gpu) -> Iterator[Tile]:
    tiles = list(_portable(name, shape, gpu))
    yield from tiles
    if name in FORWARD and FORMATS[shape.format].fp8_step is not None:
        native = gpu.has_fp8 and _step_depth(name, shape) >= 32
        for tile in tiles:
            if not native or (tile.block_m == 16 and not tile.persistent):
                yield replace(tile, widen=True, block_k=max(tile.block_k, 64))


def _portable(name: str, shape: Shape, gpu: Gpu) -> Iterator[Tile]:
    depth, tma = _step_depth(name, shape), gpu.has_tma and shape.standard_layout
    if shape.format == "fp32":
        yield from (Tile(m, 64, depth, num_stages=2) for m in (16, 64))
        return
    # Few rows an expert: the weights take the wide side, and stream through a deep pipeline.
    for m, n, k in product((16, 32, 64), (64, 128), (depth, 2 * depth, 4 * depth)):
        if n * k <= 256 * depth and (m < 64 or k <= 2 * depth):
            tile = Tile(m, n, k, num_stages=4, swap=True)
            yield tile
            yield replace(tile, tma=tma, num_stages=5 if n * k <= 128 * depth else 3)
            if n == 128 and m < 64:
                yield replace(tile, tma=tma, num_stages=3, persistent=2, flatten=name != "up")
            if m == 16:
                yield replace(tile, kernel="direct")
                yield replace(tile, kernel="direct", tma=tma, num_stages=6 if n == 64 else 4)
    yield Tile(16, 64, depth, num_stages=2)  # fits any GPU
    # Many rows an expert.
    for m, n, warps, stages, persistent in (
        (64, 64, 4, 3, 0),
        (64, 128, 4, 3, 0),
        (64, 128, 4, 3, 3),
        (64, 128, 4, 4, 2),
        (128, 128, 8, 2, 0),
        (128, 128, 8, 3, 2),
        (128, 128, 8, 4, 0),
        (128, 256, 8, 4, 0),
    ):
        if n < 256 or (depth == 64 and FORMATS[shape.format].fp8_step is None):
            yield Tile(m, n, depth, 8, warps, stages, tma=tma, persistent=persistent)


def _weight_gradient() -> Iterator[Tile]:
    yield Tile(64, 64, 32, 8, 4, 2)
    yield Tile(128, 128, 32, 8, 4, 4)
    yield Tile(128, 128, 64, 8, 8, 3)
    yield Tile(128, 256, 64, 8, 8, 3)


def _hopper(name: str, depth: int) -> Iterator[Tile]:
    blocks = [(128, 256, 4), (256, 128, 4), (128, 128, 6)]
    if name == "down":  # Three stages leave room to stage a whole tile of outputs.
        blocks.append((128, 256, 3))
    for (m, n, stages), group in product(blocks, (1, 8)):
        yield Tile(m, n, depth, group, 4, stages, kernel="hopper")


def _vector(name: str, shape: Shape) -> Iterator[Tile]:
    per_warp, depth = 32 * 128 // FORMATS[shape.format].bits, shape.gemm(name).depth
    for warps, rows, unroll in ((1, 4, 2), (2, 4, 2), (4, 4, 2), (2, 8, 1), (4, 2, 2)):
        if (step := warps * per_warp) < 2 * depth or warps == 1:
            yield Tile(1, rows, step, 1, warps, unroll, kernel="vector")
    if name == "down" and shape.top_k > 1:  # Several slots at once make up for a short depth.
        slots = min(1 << (shape.top_k - 1).bit_length(), 8)
        short = min(max(depth & -depth, 64), per_warp)
        for warps, columns, step, unroll in (
            (2, 2, short, 1),
            (4, 4, short, 1),
            (4, 4, short, 3),
            (4, 2, 2 * per_warp, 1),
            (4, 2, per_warp, 2),
        ):
            if step < 2 * depth:
                yield Tile(slots, columns, step, 1, warps, unroll, kernel="vector")
