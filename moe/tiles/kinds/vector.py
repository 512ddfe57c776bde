"""Matrix-vector products, one pair at a time."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from moe.formats.registry import FORMATS
from moe.tiles.gpu import Gpu
from moe.tiles.kinds.base import (
    KernelKind,
    Tiling,
    columns_and_steps,
)
from moe.tiles.shape import Shape

if TYPE_CHECKING:
    from moe.tiles.tile import Tile


class Vector(KernelKind):
    name = "vector"
    sorts = False
    combines = True
    matrix_units = False

    def refusal(self, name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> str | None:
        gemm = shape.gemm(name)
        if not shape.standard_layout or gemm.depth % FORMATS[shape.format].chunk:
            return "the vector kernel needs contiguous weight rows of a multiple of 16 bytes"
        if tile.block_n < gemm.parts or tile.block_k < 32:
            return "the vector kernel needs a whole column and a depth of at least 32"
        return None

    def shared_memory(self, name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
        return 4 * tile.block_k

    def tiling(self, name: str, tile: Tile, shape: Shape, tokens: int) -> Tiling:
        (columns, steps), rows = columns_and_steps(name, tile, shape), shape.local_rows(tokens)
        if name == "up":
            return Tiling(rows * columns, (tokens * shape.top_k - rows) * columns, steps)
        turns = rows / tokens if tile.block_m == 1 else math.ceil(shape.top_k / tile.block_m)
        return Tiling(tokens * columns, 0, turns * steps)

    def registers(self, name: str, tile: Tile, shape: Shape) -> float:
        weights = tile.block_m * tile.block_n * tile.block_k * tile.num_stages
        return weights * FORMATS[shape.format].bits / 32

    def threaded(self, tile: Tile, shape: Shape) -> bool:
        return not tile.by_chunk

    def cost_class(self, tile: Tile, shape: Shape) -> str:
        """Weights that are unpacked bit by bit keep a thread far busier."""
        format = FORMATS[shape.format]
        converts = format.bits >= 16 or (format.bits == 8 and format.fp8 is not None)
        return self.name if converts else "vector_packed"
