"""The tiles worth considering for a GEMM. The cost model orders them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from operator import mod

from moe.formats.base import WHOLE_ROW
from moe.formats.registry import FORMATS
from moe.tiles import blackwell
from moe.tiles.gpu import Gpu
from moe.tiles.limits import refusal
from moe.tiles.shape import FORWARD, WEIGHT_GRADIENTS, Shape
from moe.tiles.tile import CACHE_MODIFIERS, EVICTION_POLICIES, Tile

# The (M, N, K) of `hopper_swap` on fp8 activations, and the programs that share an SM.
_FP8_BLOCKS = (
    (8, 128, 256, 3), (8, 128, 256, 2), (16, 128, 128, 3), (16, 128, 256, 2), (16, 128, 256, 1),
    (32, 128, 128, 3), (32, 128, 128, 2), (32, 128, 256, 2), (64, 128, 128, 2), (64, 256, 128, 1),
    (64, 128, 256, 2), (128, 128, 128, 2), (128, 256, 128, 1),
)  # fmt: skip


@lru_cache(maxsize=256)
def candidates(name: str, shape: Shape, gpu: Gpu) -> tuple[Tile, ...]:
    """Every tile that can run the GEMM at some token count."""
    if name in WEIGHT_GRADIENTS:
        tiles = [*_weight_gradient(), *_hopper(name, 64)]
    else:
        tiles = [*_matrix(name, shape, gpu), *_hopper_swap(name, shape, gpu), *_vector(name, shape)]
        tiles += _hopper_vector(name, shape)
    tiles += blackwell.tiles(name, shape, gpu)
    return tuple(tile for tile in dict.fromkeys(tiles) if not refusal(name, tile, shape, 1, gpu))


def hint_variants(tile: Tile) -> list[Tile]:
    """The tile under each legal cache hint. Many compile to the tile's own binary."""
    if tile.kind.warp_specialized or tile.tma:  # Descriptor loads take no hints.
        return []
    plain = replace(tile, cache_modifier="", eviction_policy="")
    variants = [replace(plain, cache_modifier=modifier) for modifier in CACHE_MODIFIERS[1:]]
    return variants + [replace(plain, eviction_policy=policy) for policy in EVICTION_POLICIES[1:]]


def _matrix(name: str, shape: Shape, gpu: Gpu) -> list[Tile]:
    """The tiles of the kernels that use the matrix units. A step is 128 or 256 bytes deep."""
    format, tma = FORMATS[shape.format], gpu.has_tma and shape.standard_layout
    if format.bits == 32:
        return [Tile(m, 64, 32, num_stages=2) for m in (16, 64)]
    if format.bits == 16 or name not in FORWARD:
        tiles = [*_few_rows(name, (64, 128), tma), *_many_rows(64, tma), *_hopper(name, 64)]
        tiles += [Tile(m, 64, 128, swap=True) for m in (16, 64)]
        return [*tiles, Tile(128, 256, 64, 8, 8, 4, tma=tma)]
    widening = _widening(name, tma) if format.packing is None else _packed()
    widened = [replace(tile, widen=format.fp8 is not None) for tile in widening]
    scaled = shape.scale_block(name)[1]
    group = format.activation_group(scaled) if gpu.has_fp8 else 0
    if not group:
        return widened
    depth = 128 if group == WHOLE_ROW else group
    if format.bits == 4:
        return [*widened, *_unpacked_to_fp8(depth)]
    if format.bits < 8:
        return [*(tile for tile in widened if not tile.sorts), *_unpacked_to_fp8(depth)]
    tiles = [*_few_rows(name, (depth, 2 * depth), tma), *_many_rows(depth, tma)]
    tiles.append(Tile(16, 64, depth, 1, 4, 5, "direct", swap=True, tma=tma))
    # These two save the launch that quantises.
    tiles.append(Tile(8, 64, 256, 1, 4, 4, "direct", swap=True, widen=True))
    if name == "down":
        tiles.append(Tile(8, 64, 128, 1, 2, 4, "direct", swap=True, widen=True))
    if not scaled:  # No partial sums are kept, which leaves registers for a wider tile.
        return [*tiles, Tile(128, 256, depth, 8, 8, 4, tma=tma)]
    return [*tiles, *_hopper(name, depth)]


def _unpacked_to_fp8(depth: int) -> Iterator[Tile]:
    """Portable tiles for weights that are unpacked to fp8 in registers, so all of them swap."""
    for m, n, warps, stages in ((16, 64, 4, 4), (32, 64, 4, 4), (64, 64, 4, 3), (128, 128, 8, 3)):
        yield Tile(m, n, depth, 8 if m >= 64 else 1, warps, stages, swap=True)
    yield Tile(16, 64, depth, 1, 4, 4, "direct", swap=True)


def _few_rows(name: str, depths: tuple[int, int], tma: bool) -> Iterator[Tile]:
    """The weights take the wide side, and stream through a deep pipeline."""
    for m, n, k in product((16, 32), (64, 128), depths):
        tile = Tile(m, n, k, num_stages=4, swap=True)
        yield tile
        yield replace(tile, tma=tma, num_stages=3 if (n, k) == (128, depths[1]) else 5)
        if m == 16:
            yield replace(tile, kernel="direct")
    for m in (16, 32) if name == "down" else ():
        yield Tile(m, 128, depths[0], swap=True, tma=tma, persistent=3, flatten=True)
    yield Tile(64, 128, depths[0], num_stages=4, swap=True, tma=tma)
    yield Tile(16, 64, depths[0], num_stages=2)  # fits any GPU


def _many_rows(depth: int, tma: bool) -> Iterator[Tile]:
    yield Tile(64, 64, depth, 8, 4, 3, tma=tma)
    yield Tile(64, 128, depth, 8, 4, 3, tma=tma)
    yield Tile(64, 128, depth, 8, 4, 3, tma=tma, persistent=3)
    yield Tile(128, 128, depth, 8, 8, 3, tma=tma, persistent=2)
    yield Tile(128, 128, depth, 8, 8, 4, tma=tma)


def _widening(name: str, tma: bool) -> Iterator[Tile]:
    """Only the wide side of the matrix instruction comes from registers, so all of these swap.

    Two warps select the synchronous instruction, whose operands unpack in fewer steps.
    """
    for m, n, k in product((8, 16, 32), (64, 128), (128, 256)):
        tile = Tile(m, n, k, num_warps=2, num_stages=4 if n * k < 128 * 256 else 3, swap=True)
        yield tile
        if m == 8:
            yield replace(tile, kernel="direct")
        if k == 128:
            yield replace(tile, tma=tma, num_warps=4)
    for n, k, warps, stages in ((64, 512, 4, 3), (32, 512, 2, 3), (64, 256, 4, 4), (64, 128, 2, 3)):
        yield Tile(8, n, k, 1, warps, stages, swap=True)
    yield Tile(8, 32, 256, num_warps=2, num_stages=6, swap=True, kernel="direct")
    yield Tile(8, 64, 256, num_stages=4, swap=True, kernel="direct")
    yield Tile(16, 64, 64, num_stages=2, swap=True)  # fits any GPU
    # A tall tile spreads the cost of converting.
    for m, n, k, warps, stages in (
        (64, 64, 128, 4, 4),
        (64, 128, 128, 4, 3),
        (128, 128, 64, 4, 3),
        (128, 128, 128, 8, 3),
        (256, 128, 64, 8, 4),
    ):
        yield Tile(m, n, k, 8, warps, stages, swap=True, tma=tma)


def _packed() -> Iterator[Tile]:
    """The same for bf12 and fp7, whose steps no descriptor's block fits."""
    for m, n, k, warps, stages in (
        (8, 32, 256, 2, 4),
        (16, 32, 256, 2, 4),
        (16, 64, 128, 2, 4),
        (32, 64, 256, 2, 3),
        (32, 64, 128, 2, 4),
        (64, 64, 128, 4, 4),
    ):
        yield Tile(m, n, k, 1, warps, stages, swap=True)
        if m == 8:
            yield Tile(m, n, k, 1, warps, stages, "direct", swap=True)
    yield Tile(16, 64, 64, num_stages=2, swap=True)  # fits any GPU
    yield Tile(128, 128, 64, 8, 4, 3, swap=True)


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


def _hopper_swap(name: str, shape: Shape, gpu: Gpu) -> Iterator[Tile]:
    format = FORMATS[shape.format]
    if format.fp8 is not None:
        yield from _deepest(name, shape, gpu, _FP8_BLOCKS, widen=False)
    if format.fp8 is not None and format.bits > 4:  # On 16-bit activations these never won.
        return
    bits = format.bits
    blocks = [(64, 128, 128, 2), (128, 128, 64, 2), (128, 256, 64, 1), (128, 256, 128, 1)]
    if bits < 16:  # The portable kernel streams plain weights better.
        many = 3 if bits == 4 else 2  # Unpacking four bits needs the warps; else fewer read better.
        blocks += [(m, 128, k, n) for m in (16, 32) for k, n in ((128, many), (256, many - 1))]
        blocks += [(8, 128, 256, many), (128, 128, 128, 2)]
        if bits == 4:
            blocks += [(8, 128, 256, 4), (8, 128, 256, 2), (32, 128, 256, 3), (64, 128, 256, 2)]
        else:
            blocks.append((16, 128, 256, 2))
    yield from _deepest(name, shape, gpu, blocks, widen=format.fp8 is not None)


def _deepest(
    name: str, shape: Shape, gpu: Gpu, blocks: Sequence[tuple[int, int, int, int]], widen: bool
) -> Iterator[Tile]:
    """For each (M, N, K, programs), the most stages that let so many programs share an SM."""
    for m, n, k, programs in blocks:
        for stages in (5, 4, 3, 2):
            tile = Tile(m, n, k, 1, 4, stages, "hopper_swap", swap=True, widen=widen)
            fits = not refusal(name, tile, shape, 1, gpu)
            if fits and tile.kind.resident(name, tile, shape, gpu) >= programs:
                yield tile
                if m == 128:
                    yield replace(tile, group_m=8)
                break


def _hopper_vector(name: str, shape: Shape) -> Iterator[Tile]:
    """The steps that are loaded together cover K in even parts, with few idle threads."""
    chunk, depth = FORMATS[shape.format].chunk, shape.gemm(name).depth
    most_slots = 1 if name == "up" else min(1 << (shape.top_k - 1).bit_length(), 8)
    # More rows spare a thread loads of activations, which matters only beside narrow weights.
    narrow = FORMATS[shape.format].bits <= (4 if name == "up" else 8)
    for slots, warps, rows in product({1, most_slots}, (1, 2, 4, 8), (4, 8) if narrow else (4,)):
        step = 32 * warps * chunk // slots
        steps = -(-depth // step)
        if (steps * step > 1.2 * depth and warps > 1) or (slots == 1 < most_slots and step > depth):
            continue
        together = min((4, 3, 2, 1), key=partial(mod, -steps))
        for stages in {1, together} if steps <= 8 else {together}:
            yield Tile(slots, rows, step, 1, warps, stages, kernel="hopper_vector")


def _vector(name: str, shape: Shape) -> Iterator[Tile]:
    per_warp, depth = 32 * FORMATS[shape.format].chunk, shape.gemm(name).depth
    settings = [(1, 4, 2), (2, 4, 1), (4, 2, 2), (4, 4, 2), (2, 4, 2)]  # warps, rows, unrolling
    if name == "up":
        settings += [(1, 8, 1), (2, 2, 2), (2, 8, 1), (4, 4, 1), (4, 8, 1), (8, 2, 1)]
    else:
        settings += [(1, 4, 4), (4, 2, 4)]
    for warps, rows, unroll in settings:
        if (step := warps * per_warp) < 2 * depth or warps == 1:
            yield Tile(1, rows, step, 1, warps, unroll, kernel="vector")
    if per_warp > 256:  # A thread's weights need more than one load of activations.
        for warps, rows, unroll in ((1, 2, 1), (1, 2, 3), (1, 4, 3), (2, 2, 1), (4, 4, 1)):
            if (step := warps * per_warp) < 2 * depth:
                yield Tile(1, rows, step, 1, warps, unroll, kernel="vector", by_chunk=True)
        yield Tile(1, 2, per_warp, 1, 4, 1, kernel="vector")
    if name == "down" and shape.top_k > 1:  # Several slots at once make up for a short depth.
        slots = min(1 << (shape.top_k - 1).bit_length(), 8)
        step = min(max(depth & -depth, 64), per_warp)
        for warps, columns, unroll in ((1, 2, 1), (2, 2, 1), (2, 2, 3), (4, 8, 1), (8, 8, 3)):
            yield Tile(slots, columns, step, 1, warps, unroll, kernel="vector")
        for warps, by_chunk in ((2, True), (4, False), (1, False)) if per_warp > 256 else ():
            yield Tile(slots, 4, step, 1, warps, 3, kernel="vector", by_chunk=by_chunk)
