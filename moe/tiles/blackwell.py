"""Candidates for sm_100 and sm_103, which only a tuning job on such a GPU can choose.

Each compiles to tcgen05 without spilling, on Triton 3.6 and 3.9. That is what keeps a specialised
tile that gathers short: its loading warp holds the number of every row.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from moe.formats.registry import FORMATS
from moe.tiles.gpu import Gpu
from moe.tiles.shape import FORWARD, WEIGHT_GRADIENTS, Shape
from moe.tiles.tile import Tile

_plain = partial(Tile, kernel="blackwell", tma=True)
_specialized = partial(_plain, specialize=True)
# One program on each SM writes a tile while it multiplies the next.
_overlapped = partial(_specialized, persistent=1, flatten=True)


def tiles(name: str, shape: Shape, gpu: Gpu) -> Iterator[Tile]:
    """Some may not fit the shape, which `limits.refusal` tells."""
    format, gathers = FORMATS[shape.format], shape.gemm(name).gathers
    if not gpu.has_tensor_memory or not shape.standard_layout:
        return
    if name in WEIGHT_GRADIENTS or format.bits == 32:
        return
    group = shape.scale_block(name)[1]
    if format.bits == 16 or name not in FORWARD:
        yield from _sixteen_bits(gathers)
    elif format.packing is not None:  # It loads through pointers, which no warp can take over.
        return
    elif format.fp8 is not None and format.bits == 8:
        yield from _fp8(group, gathers)
    else:
        yield from (replace(t, widen=format.fp8 is not None) for t in _widening(group, gathers))


def _sixteen_bits(gathers: bool) -> Iterator[Tile]:
    yield _specialized(128, 256, 64, 8, 8, 4)
    yield _plain(256, 128, 32, 8, 8, 6) if gathers else _plain(256, 128, 64, 8, 8, 4)
    yield _overlapped(64, 256, 64, 8, 8, 4, swap=True)
    yield _overlapped(32, 128, 128, 1, 4, 4, swap=True)
    if not gathers:
        yield _overlapped(128, 256, 64, 8, 8, 4)


def _fp8(group: int, gathers: bool) -> Iterator[Tile]:
    """Under block scales, some warps scale a step's sums while the next step is multiplied."""
    depth = group or 128
    yield _overlapped(64, 128, depth, 8, 8, 6, swap=True)
    yield _overlapped(16, 128, depth, 1, 4, 8, swap=True)
    yield _overlapped(64, 128, depth, 8, 4, 6) if gathers else _overlapped(128, 128, depth, 8, 8, 5)
    if not gathers and not group:
        yield _overlapped(64, 256, depth, 8, 8, 4, swap=True)


def _widening(group: int, gathers: bool) -> Iterator[Tile]:
    """The weights take the wide side, which is read from tensor memory."""
    if gathers:
        yield _specialized(64, 128, 128, 8, 8, 4, swap=True)
    elif group < 64:
        yield _specialized(128, 128, 64, 8, 8, 4, swap=True)
    else:  # Under one scale a step, the specialised tile spills on Triton 3.9.
        yield _plain(256, 128, 128, 8, 8, 2, swap=True)
    for rows, stages in ((16, 4), (128, 3), (256, 2)):
        yield _plain(rows, 128, 128, 8, 8, stages, swap=True, dot_scaled=True)
