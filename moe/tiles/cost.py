"""The cost model: what a tile should take, in microseconds."""

import math

from moe.formats.registry import FORMATS
from moe.tiles.gpu import Gpu
from moe.tiles.limits import multiplies_fp8, operand_bytes
from moe.tiles.shape import Shape
from moe.tiles.tile import Tile, Tiles


def predict_us(tiles: Tiles, shape: Shape, tokens: int, gpu: Gpu) -> float:
    """The predicted time of a whole pass."""
    sort = 4.0 * any(tile.sorts for tile in tiles.values())
    return sort + sum(gemm_us(name, tile, shape, tokens, gpu) for name, tile in tiles.items())


def gemm_us(name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> float:
    gemm, rows = shape.gemm(name), shape.local_rows(tokens)
    touched = shape.num_experts * (1 - (1 - shape.top_k / shape.total_experts) ** tokens)
    blocks = max(touched, rows / tile.block_m + touched / 2)
    columns = math.ceil(gemm.columns / tile.block_n) * tile.block_n
    activation, weight = operand_bytes(name, tile, shape)
    memory = touched * gemm.columns * gemm.depth * weight / gpu.tb_per_s / 1e6
    rate = (
        gpu.tflops * (1 + multiplies_fp8(tile, shape)) * (0.7 if tile.kernel == "hopper" else 0.6)
    )
    matrix = 2 * blocks * tile.block_m * columns * gemm.depth / rate / 1e6
    feed = blocks * columns * gemm.depth * (weight + activation * tile.block_m / tile.block_n)
    return (memory**4 + matrix**4 + (feed / gpu.tb_per_s / 2.5e6) ** 4) ** 0.25


def floor_us(
    shape: Shape, tokens: int, touched: float, rows: float, tb_per_s: float, tflops: float
) -> float:
    """The least time of a forward pass that gives `rows` pairs to `touched` experts."""
    weights = shape.hidden_size * shape.intermediate_size * (2 + shape.gated)
    moved = touched * weights * FORMATS[shape.format].bits / 8 + 4 * tokens * shape.hidden_size
    return max(moved / tb_per_s, 2 * rows * weights / tflops) / 1e6
