"""What a tile has to do, counted from the shape alone. `cost` turns the counts into time."""

import math
from functools import lru_cache
from typing import NamedTuple

from moe.formats.registry import FORMATS
from moe.tiles.gpu import Gpu
from moe.tiles.limits import multiplies_fp8, operand_bytes, shared_memory
from moe.tiles.shape import FORWARD, WEIGHT_GRADIENTS, Shape
from moe.tiles.tile import Tile

_REGISTERS, _THREADS, _PROGRAMS = 65536, 2048, 32  # the most on one multiprocessor


class Work(NamedTuple):
    """Times are in microseconds at the GPU's datasheet rates."""

    tiles: float  # that have rows
    idle: float  # programs that start and find nothing to do
    multiprocessors: float
    resident: float  # programs on each
    steps: float  # of a tile's main loop
    ahead: float  # steps whose loads are in flight
    warps: float
    read_us: float  # of the whole GEMM, from memory
    reread_us: float  # of what the order of the tiles makes it read more than once
    scattered: float  # 128 over the bytes that a step reads of each weight row
    write_us: float
    matrix_us: float  # of one step, on one multiprocessor
    weight_kb: float  # that one step brings from L2
    activation_kb: float
    widened: float  # thousands of instructions that one step spends on single weights
    rescaled: float  # thousands of partial sums scaled in one step
    outputs: float  # thousands, of one tile
    threaded: float  # 1 if threads copy the weights, 0 if TMA does
    restarts: float  # 1 if the pipeline drains between tiles


def kind_of(tile: Tile) -> str:
    """Tiles of one kind share their constants in the cost model."""
    if tile.kernel != "vector" and tile.num_warps < 4:
        return "synchronous"
    return "swapped" if tile.kernel == "grouped" and tile.swap else tile.kernel


def count_work(name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> Work:
    gemm, rows = shape.gemm(name), shape.local_rows(tokens)
    activation, weight = operand_bytes(name, tile, shape)
    forward, fp8 = name in FORWARD, name in FORWARD and multiplies_fp8(tile, shape)
    tiles, idle, steps, filled = _tiling(name, tile, shape, tokens)
    weights = row_blocks(shape, tokens, tokens) * gemm.columns * gemm.depth * weight
    inputs = (min(rows, tokens) if gemm.gathers else rows) * gemm.depth * activation
    outputs = rows * gemm.columns / gemm.parts * 2
    if name in WEIGHT_GRADIENTS:
        weights, outputs = 2 * rows * (gemm.columns + gemm.depth), weights
    resident = _resident(name, tile, shape, gpu)
    reread = _reread(name, tile, shape, tokens, gpu.multiprocessors * resident)
    height = tile.block_m * filled
    width = tile.block_n * (height if tile.kernel == "vector" else 1)
    rate = gpu.tflops * (1 + fp8) * 1e6 / gpu.multiprocessors
    instructions = FORMATS[shape.format].widening_cost * (weight < activation)
    instructions += tile.kernel == "vector"  # It multiplies without the matrix units.
    scaled = forward and shape.scale_block(name)[1] > 0
    return Work(
        tiles=tiles,
        idle=idle,
        multiprocessors=gpu.multiprocessors,
        resident=resident,
        steps=steps,
        ahead=tile.num_stages if tile.kernel == "vector" else max(tile.num_stages - 1, 1),
        warps=tile.num_warps,
        read_us=(weights + inputs) / gpu.tb_per_s / 1e6,
        reread_us=reread / gpu.tb_per_s / 1e6,
        scattered=128 / (min(tile.block_k, gemm.depth) * weight) * (gemm.depth > tile.block_k),
        write_us=outputs / gpu.tb_per_s / 1e6,
        matrix_us=2 * height * tile.block_n * tile.block_k / rate * (tile.kernel != "vector"),
        weight_kb=width * tile.block_k * weight / 1e3,
        activation_kb=height * tile.block_k * activation / 1e3,
        widened=width * tile.block_k / 1e3 * instructions,
        rescaled=height * tile.block_n / 1e3 * scaled,
        outputs=height * tile.block_n / 1e3,
        threaded=not tile.tma and tile.kernel != "hopper",
        restarts=not tile.flatten and tile.kernel != "hopper",
    )


@lru_cache(maxsize=4096)
def row_blocks(shape: Shape, tokens: int, height: int) -> float:
    """The expected number of blocks of `height` rows over this rank's experts, evenly routed."""
    share = min(shape.top_k / shape.total_experts, 1.0)
    mean, deviation = tokens * share, math.sqrt(2 * tokens * share * (1 - share)) + 1e-9
    blocks = 1 - (1 - share) ** tokens
    # An expert needs one more block for each multiple of `height` that its rows pass.
    certain = max(int((mean - 4 * deviation) // height), 0)
    edge = (certain + 1) * height
    while edge < min(mean + 4 * deviation, tokens):
        blocks += math.erfc((edge + 0.5 - mean) / deviation) / 2
        edge += height
    return shape.num_experts * (blocks + min(certain, (tokens - 1) // height))


def _tiling(name: str, tile: Tile, shape: Shape, tokens: int) -> tuple[float, float, float, float]:
    """(tiles, idle programs, steps a tile, the share of a tile's rows that is multiplied)."""
    gemm, rows, pairs = shape.gemm(name), shape.local_rows(tokens), tokens * shape.top_k
    across, steps = math.ceil(gemm.columns / tile.block_n), math.ceil(gemm.depth / tile.block_k)
    if name in WEIGHT_GRADIENTS:
        height, width = gemm.columns, gemm.depth
        if tile.kernel != "hopper":  # The portable kernel's block_m always cuts the hidden size.
            height, width = shape.hidden_size, gemm.columns * gemm.depth // shape.hidden_size
        each = math.ceil(height / tile.block_m) * math.ceil(width / tile.block_n)
        steps_each = max(row_blocks(shape, tokens, tile.block_k) / shape.num_experts, 1)
        return shape.num_experts * each, 0, steps_each, 1
    if tile.kernel == "vector" and name == "up":
        return rows * across, (pairs - rows) * across, steps, 1
    if tile.kernel == "vector":
        turns = rows / tokens if tile.block_m == 1 else math.ceil(shape.top_k / tile.block_m)
        return tokens * across, 0, turns * steps, 1
    blocks = row_blocks(shape, tokens, tile.block_m)
    if tile.kernel == "hopper":  # A warp group skips a half that has no rows.
        return blocks * across, 0, steps, row_blocks(shape, tokens, tile.block_m // 2) / blocks / 2
    started = (
        pairs if tile.kernel == "direct" else min(pairs, rows / tile.block_m + shape.num_experts)
    )
    return blocks * across, max(started - blocks, 0) * across * (not tile.persistent), steps, 1


def _resident(name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
    if tile.kernel == "hopper":
        return 1
    threads, elements = 32 * tile.num_warps, tile.block_m * tile.block_n
    if tile.kernel == "vector":
        held = elements * tile.block_k * tile.num_stages * FORMATS[shape.format].bits / 32
    else:  # A scaled format holds a partial sum beside the total.
        held = elements * (2 if name in FORWARD and shape.scale_block(name)[1] else 1)
    registers = min(held / threads + 48, 255)
    return max(
        1,
        min(
            (gpu.shared_memory + 1024) // (shared_memory(name, tile, shape, gpu) + 1024),
            int(_REGISTERS / threads / registers),
            _THREADS // threads,
            tile.persistent or _PROGRAMS,
        ),
    )


def _reread(name: str, tile: Tile, shape: Shape, tokens: int, running: int) -> float:
    """Bytes that miss L2 if it serves only the tiles that run at the same time."""
    if name in WEIGHT_GRADIENTS:
        return 0.0
    gemm, blocks = shape.gemm(name), row_blocks(shape, tokens, tile.block_m)
    activation, weight = operand_bytes(name, tile, shape)
    if not tile.sorts:  # A `vector` kernel reads an expert's weights again for each of its pairs.
        reads = shape.local_rows(tokens) if tile.kernel == "vector" else blocks
        return (reads - row_blocks(shape, tokens, tokens)) * gemm.columns * gemm.depth * weight
    across = math.ceil(gemm.columns / tile.block_n)
    together = max(tile.group_m, running / across)  # row blocks
    extra = (blocks - row_blocks(shape, tokens, tokens)) / together
    sweeps = max(across * tile.group_m / running - 1, 0)
    return gemm.depth * (
        extra * gemm.columns * weight + sweeps * shape.local_rows(tokens) * activation
    )
