"""The portable GEMM with what only sm_100 and sm_103 compile. It has never run on them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from moe.tiles.counts import multiplies_fp8, operand_bytes
from moe.tiles.gpu import Gpu
from moe.tiles.kinds.base import BARRIER_BYTES, stage_bytes
from moe.tiles.kinds.grouped import Grouped
from moe.tiles.shape import FORWARD, WEIGHT_GRADIENTS, Shape

if TYPE_CHECKING:
    from moe.tiles.tile import Tile

# nvfp4 is absent: Triton takes its e4m3 scales only if the activations are 4-bit too.
_DOT_SCALED_FORMATS, _DOT_SCALED_GROUP = ("mxfp4", "mxfp4_a8", "mxfp8"), 32
_LANES, _COLUMNS = 128, 512  # of tensor memory, in 32-bit cells
_STAGING_BYTES = 32768  # the most that outputs take on their way from tensor memory


class Blackwell(Grouped):
    name = "blackwell"

    def refusal(self, name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> str | None:
        if not gpu.has_tensor_memory:
            return f"the blackwell kernel runs on sm_100 and sm_103, not {gpu.arch}"
        if name in WEIGHT_GRADIENTS:
            return "the blackwell kernel computes no weight gradient"
        if tile.num_warps not in (4, 8) or (tile.block_n if tile.swap else tile.block_m) < 64:
            return "tcgen05 needs 4 or 8 warps, and 64 rows on its wide side"
        if (columns := _tensor_memory_columns(name, tile, shape)) > _COLUMNS:
            return f"it needs {columns} columns of tensor memory, and there are {_COLUMNS}"
        if tile.specialize and not (tile.tma and tile.num_stages > 1 and tile.block_k >= 32):
            return "specialize needs USE_TMA, at least 2 stages and a depth of at least 32"
        if tile.dot_scaled and not (
            shape.format in _DOT_SCALED_FORMATS
            and shape.scale_block(name)[1] == _DOT_SCALED_GROUP <= tile.block_k
            and tile.swap
            and not multiplies_fp8(tile, shape)
        ):
            return "dot_scaled needs swap, and mxfp4 or mxfp8 weights in whole groups of 32"
        return super().refusal(name, tile, shape, tokens, gpu)

    def shared_memory(self, name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
        if not tile.specialize:
            return super().shared_memory(name, tile, shape, gpu)
        activation, weight = operand_bytes(name, tile, shape)
        staging = _STAGING_BYTES if tile.flatten or weight < activation else 0
        return int(stage_bytes(name, tile, shape) * tile.num_stages) + staging + 2 * BARRIER_BYTES

    def stores_widened(self, tile: Tile, shape: Shape, gpu: Gpu) -> bool:
        return True

    def resident(self, name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
        """A specialised program takes all registers, to share them out among its warps."""
        return 1 if tile.specialize else super().resident(name, tile, shape, gpu)

    def cost_class(self, tile: Tile, shape: Shape) -> str:
        """No timings exist to fit, so it borrows from the kernel that is most alike."""
        return "hopper" if tile.specialize else "swapped" if tile.swap else "grouped"


def _tensor_memory_columns(name: str, tile: Tile, shape: Shape) -> int:
    """The sums, twice if they are read while the next ones form, and any widened weights."""
    wide, narrow = (tile.block_n, tile.block_m) if tile.swap else (tile.block_m, tile.block_n)
    activation, weight = operand_bytes(name, tile, shape)
    rescales = name in FORWARD and multiplies_fp8(tile, shape) and shape.scale_block(name)[1] > 0
    sums = narrow * (2 if tile.specialize and (tile.flatten or rescales) else 1)
    widened = tile.block_k // 2 if tile.swap and weight < activation else 0
    return -(-wide // _LANES) * (sums + widened)
