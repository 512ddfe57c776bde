"""Candidates in the cost model's order, and the untuned choice among them."""

from functools import lru_cache, partial
from itertools import product
from statistics import geometric_mean

from moe.formats.registry import FORMATS
from moe.tiles.candidates import candidates
from moe.tiles.cost import gemm_us, predict_us
from moe.tiles.gpu import Gpu
from moe.tiles.kinds import WARP_SPECIALIZED, WITHOUT_MATRIX_UNITS
from moe.tiles.limits import refusal
from moe.tiles.shape import FORWARD, PASSES, Shape
from moe.tiles.tile import Tile, Tiles

# vLLM's 18 sizes, then two for long prompts.
BATCH_SIZES = (
    1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 8192, 16384
)  # fmt: skip
# The untuned choice changes only at these counts, so that the kernels to compile are few and known.
BUCKETS = tuple(sorted((*BATCH_SIZES, 12, 192, 384, 768, 6144, 32768)))
_FEW_ROWS = 24  # With this many on average, few experts get more than 32.
# With more tokens, the vector kernels lost on every timed shape, in the mean of both routings.
_MOST_VECTOR_TOKENS = 12

RankedTiles = dict[
    str, tuple[Tile, ...]
]  # for each GEMM, best first; any one of each runs together


def is_proven(tile: Tile, gpu: Gpu) -> bool:
    """Whether the tile may run on `gpu` unchecked. The others wait for a tuning job there."""
    return tile.kernel != "blackwell"


def is_too_tall(name: str, tile: Tile, shape: Shape, tokens: int) -> bool:
    """Whether nearly all of its rows would be empty. The cost model is not fitted to such tiles."""
    rows = tokens * shape.top_k / shape.total_experts
    # `hopper_swap` copies its empty rows too, which soon outweigh 4-bit weights.
    narrow = tile.kind.swapped and FORMATS[shape.format].bits == 4
    if narrow and tile.block_m >= 64 and rows <= _FEW_ROWS:
        return True
    return name in FORWARD and tile.block_m > 16 * max(rows, 1)


@lru_cache(maxsize=1024)
def families(
    shape: Shape,
    tokens: int,
    gpu: Gpu,
    pass_name: str = "forward",
    without: frozenset[str] = frozenset(),
    unproven: bool = False,
) -> tuple[RankedTiles, ...]:
    """The tiles that sort and those that do not, the more promising kind first.

    `without` names kernels to leave out. `unproven` is for a caller that will check the tiles on
    the device: it adds those that have never run on a GPU.
    """

    def place(name: str, tile: Tile) -> tuple[bool, float]:
        return is_too_tall(name, tile, shape, tokens), gemm_us(name, tile, shape, tokens, gpu)

    def ranked(name: str, sorts: bool) -> tuple[Tile, ...]:
        usable = [
            tile
            for tile in candidates(name, shape, gpu)
            if tile.sorts == sorts
            and tile.kernel not in without
            and (unproven or is_proven(tile, gpu))
            and not refusal(name, tile, shape, tokens, gpu)
        ]
        if any(tile.kernel == "hopper_vector" for tile in usable):
            # `vector` is rarely faster, and its speed varies with the compiler.
            usable = [tile for tile in usable if tile.kernel != "vector"]
        return tuple(sorted(usable, key=partial(place, name)))

    found = [{name: ranked(name, sorts) for name in PASSES[pass_name]} for sorts in (True, False)]
    found = [_paired(family, shape, tokens, gpu) for family in found if all(family.values())]
    return tuple(sorted(found, key=lambda family: predict_us(best(family), shape, tokens, gpu)))


def _paired(family: RankedTiles, shape: Shape, tokens: int, gpu: Gpu) -> RankedTiles:
    """Put first the tiles that are best together, since unsorted kernels hinder each other."""
    if any(tile.sorts for tile in best(family).values()):
        return family
    of_each_kind = ({t.kernel: t for t in reversed(tiles)}.values() for tiles in family.values())
    pairs = (dict(zip(family, tiles, strict=True)) for tiles in product(*of_each_kind))
    head = min(pairs, key=lambda tiles: predict_us(tiles, shape, tokens, gpu))
    return {name: tuple(dict.fromkeys((head[name], *tiles))) for name, tiles in family.items()}


def best(family: RankedTiles) -> Tiles:
    return {name: tiles[0] for name, tiles in family.items()}


def bucket(tokens: int) -> int:
    """The least bucket that holds `tokens`, or the largest."""
    return next((size for size in BUCKETS if size >= tokens), BUCKETS[-1])


def default_tiles(
    shape: Shape,
    tokens: int,
    gpu: Gpu,
    pass_name: str = "forward",
    without: frozenset[str] = frozenset(),
) -> Tiles:
    """What the layer runs when no table covers the call."""
    if tokens * shape.hidden_size >= 2**31:
        without |= WARP_SPECIALIZED
    size = bucket(tokens)
    if size > _MOST_VECTOR_TOKENS:
        without |= WITHOUT_MATRIX_UNITS
    first = best(families(shape, size, gpu, pass_name, without)[0])
    if all(tile.kind.matrix_units for tile in first.values()):
        return first
    # The vector kernels read an expert again for each of its tokens, so uneven routing costs them.
    rivals = map(best, families(shape, size, gpu, pass_name, without | WITHOUT_MATRIX_UNITS)[:1])
    return min([first, *rivals], key=lambda tiles: _hedged_us(tiles, shape, size, gpu))


def _hedged_us(tiles: Tiles, shape: Shape, tokens: int, gpu: Gpu) -> float:
    """The geometric mean of the predictions under even and uneven routing."""
    return geometric_mean(predict_us(tiles, it, tokens, gpu) for it in (shape, shape.crowded()))
