"""Matrix-vector products on sm_90's tensor cores, one (token, slot) pair at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from moe.formats.registry import FORMATS
from moe.tiles.gpu import Gpu
from moe.tiles.kinds.vector import Vector
from moe.tiles.shape import Shape

if TYPE_CHECKING:
    from moe.tiles.tile import Tile

_LEAST_GROUP = 16
_MOST_WORDS = 176  # That a thread loads before it uses any. More would spill.


class HopperVector(Vector):
    name = "hopper_vector"
    gluon = True

    def refusal(self, name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> str | None:
        format, slots = FORMATS[shape.format], tile.block_m if name == "down" else 1
        if gpu.arch != "sm_90":
            return f"the {self.name} kernel runs on sm_90, not {gpu.arch}"
        if format.bits > 16:
            return f"the {self.name} kernel does not take {format}"
        if 0 < (group := shape.scale_block(name)[1]) < _LEAST_GROUP:
            return f"groups of {group}: the {self.name} kernel needs {_LEAST_GROUP} or more"
        if (gemm := shape.gemm(name)).columns * gemm.depth >= 2**31 or gemm.columns >= 2**17:
            return f"an expert of {gemm.columns} x {gemm.depth} is too large for {self.name}"
        if tile.block_m != slots or slots * tile.block_k != 32 * tile.num_warps * format.chunk:
            return f"the {self.name} kernel gives each thread {format.chunk} weights of a row"
        if tile.block_n < 2 or tile.block_k < 4 * format.chunk:
            return f"the {self.name} kernel needs 2 rows and a K of {4 * format.chunk} or more"
        if (words := self._words(tile, shape)) > _MOST_WORDS:
            return f"a thread would hold {words} words, and has room for {_MOST_WORDS}"
        return super().refusal(name, tile, shape, tokens, gpu)

    def shared_memory(self, name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
        return 4 * tile.block_n * tile.num_warps

    def registers(self, name: str, tile: Tile, shape: Shape) -> float:
        return self._words(tile, shape) * 32 * tile.num_warps

    def threaded(self, tile: Tile, shape: Shape) -> bool:
        return False

    def cost_class(self, tile: Tile, shape: Shape) -> str:
        return self.name

    def _words(self, tile: Tile, shape: Shape) -> int:
        """The weights, scales and activations that one thread has in flight."""
        format = FORMATS[shape.format]
        each_row = -(-format.chunk * format.bits // 128) * 4 + (format.bits < 12)
        return tile.num_stages * (tile.block_n * each_row + format.chunk // 2)
