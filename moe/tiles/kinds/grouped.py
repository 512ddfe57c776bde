"""The portable GEMM, on sorted rows or straight from the ids."""

from __future__ import annotations

from typing import TYPE_CHECKING

from moe.formats.registry import FORMATS
from moe.tiles.counts import expected_blocks, operand_bytes
from moe.tiles.gpu import Gpu
from moe.tiles.kinds.base import (
    BARRIER_BYTES,
    KernelKind,
    Tiling,
    columns_and_steps,
    gradient_tiling,
    stage_bytes,
)
from moe.tiles.shape import WEIGHT_GRADIENTS, Shape

if TYPE_CHECKING:
    from moe.tiles.tile import Tile

DIRECT_PAIRS = 128  # The most (token, slot) pairs that the `direct` kernel scans for itself.


class Grouped(KernelKind):
    name = "grouped"

    def shared_memory(self, name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
        activation, weight = operand_bytes(name, tile, shape)
        # Asynchronous matrix instructions read one buffer more.
        wide = tile.block_n if tile.swap else tile.block_m
        asynchronous = gpu.capability in range(90, 120) and wide >= 64 and tile.num_warps >= 4
        pipeline = stage_bytes(name, tile, shape) * max(tile.num_stages - (not asynchronous), 1)
        if weight < activation:
            pipeline += _scale_bytes(name, tile, shape, gpu)
            if self.stores_widened(tile, shape, gpu):
                pipeline += tile.block_n * tile.block_k * activation
        epilogue = tile.block_m * tile.block_n * 2
        total = pipeline + epilogue if tile.flatten else max(pipeline, epilogue // 2)
        return int(total) + BARRIER_BYTES * asynchronous

    def stores_widened(self, tile: Tile, shape: Shape, gpu: Gpu) -> bool:
        """Whether widened weights may pass through shared memory."""
        if FORMATS[shape.format].packing is None:
            return not tile.swap
        whole = shape.hidden_size % 64 == shape.intermediate_size % 64 == 0
        return not (tile.swap and whole) or gpu.is_amd or gpu.has_tensor_memory

    def tiling(self, name: str, tile: Tile, shape: Shape, tokens: int) -> Tiling:
        if name in WEIGHT_GRADIENTS:  # block_m always cuts the hidden size.
            gemm, hidden = shape.gemm(name), shape.hidden_size
            return gradient_tiling(hidden, gemm.columns * gemm.depth // hidden, tile, shape, tokens)
        columns, steps = columns_and_steps(name, tile, shape)
        blocks, started = expected_blocks(shape, tokens, tile.block_m), float(tokens * shape.top_k)
        if self.sorts:
            started = min(started, shape.local_rows(tokens) / tile.block_m + shape.num_experts)
        idle = max(started - blocks, 0) * columns * (not tile.persistent)
        return Tiling(blocks * columns, idle, steps)

    def cost_class(self, tile: Tile, shape: Shape) -> str:
        if tile.num_warps < 4:
            return "synchronous"
        return "swapped" if tile.swap and self.sorts else self.name


def _scale_bytes(name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
    """What several scales a step take. On AMD, the codes change their layout to meet them."""
    scaling, group = FORMATS[shape.format].scaling, shape.scale_block(name)[1]
    if scaling is None or not 0 < group < tile.block_k:
        return 0
    if gpu.is_amd:
        return tile.block_n * tile.block_k
    each = max(dtype.itemsize for dtype in scaling.dtypes)
    return tile.block_n * (tile.block_k // group) * each * max(tile.num_stages - 1, 1)


class Direct(Grouped):
    name = "direct"
    sorts = False

    def refusal(self, name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> str | None:
        if tokens * shape.top_k > DIRECT_PAIRS:
            return f"the direct kernel takes at most {DIRECT_PAIRS} (token, slot) pairs"
        return super().refusal(name, tile, shape, tokens, gpu)
