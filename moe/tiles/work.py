"""What a tile has to do, counted from the shape alone. `cost` turns the counts into time."""

import math
from typing import NamedTuple

from moe.formats.registry import FORMATS
from moe.tiles.counts import expected_blocks, multiplies_fp8, operand_bytes
from moe.tiles.gpu import Gpu
from moe.tiles.shape import FORWARD, WEIGHT_GRADIENTS, Shape
from moe.tiles.tile import Tile


class Work(NamedTuple):
    """Times are in microseconds at the GPU's datasheet rates."""

    tiles: float  # The tiles that have rows to multiply.
    idle: float  # The programs that start and find nothing to do.
    multiprocessors: float
    resident: float  # The programs that share an SM.
    steps: float  # The steps of one tile's main loop.
    ahead: float  # The steps whose loads are in flight.
    warps: float
    read_us: float  # Reading the whole GEMM's operands from memory once.
    reread_us: float  # Reading again what the order of the tiles lets fall out of L2.
    scattered: float  # 128 over the bytes that a load reads of each weight row
    write_us: float
    matrix_us: float  # One step's products, on one SM.
    weight_kb: float  # The weights that one step brings from L2.
    activation_kb: float
    widened: float  # The thousands of instructions that one step spends on dequantising.
    rescaled: float  # The thousands of partial sums that one step scales.
    outputs: float  # The thousands of outputs of one tile.
    threaded: float  # 1 if threads copy an operand to shared memory, 0 if TMA does or none is
    restarts: float  # 1 if the pipeline drains between tiles


def count_work(name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> Work:
    gemm, rows, kind = shape.gemm(name), shape.local_rows(tokens), tile.kind
    activation, weight = operand_bytes(name, tile, shape)
    forward, fp8 = name in FORWARD, name in FORWARD and multiplies_fp8(tile, shape)
    tiles, idle, steps, filled = kind.tiling(name, tile, shape, tokens)
    weights = expected_blocks(shape, tokens, tokens) * gemm.columns * gemm.depth * weight
    inputs = (min(rows, tokens) if gemm.gathers else rows) * gemm.depth * activation
    outputs = rows * gemm.columns / gemm.parts * 2
    if name in WEIGHT_GRADIENTS:
        weights, outputs = 2 * rows * (gemm.columns + gemm.depth), weights
    resident = kind.resident(name, tile, shape, gpu)
    reread = _reread(name, tile, shape, tokens, gpu.multiprocessors * resident)
    height = tile.block_m * filled
    width = tile.block_n * (1 if kind.matrix_units else height)
    rate = gpu.tflops * (1 + fp8) * 1e6 / gpu.multiprocessors
    instructions = _unpacking_cost(tile, shape) if forward else 0.0
    instructions += not kind.matrix_units  # for the product
    scaled = forward and shape.scale_block(name)[1] > 0
    return Work(
        tiles=tiles,
        idle=idle,
        multiprocessors=gpu.multiprocessors,
        resident=resident,
        steps=steps,
        ahead=max(tile.num_stages - kind.matrix_units, 1),
        warps=kind.warps(tile),
        read_us=(weights + inputs) / gpu.tb_per_s / 1e6,
        reread_us=reread / gpu.tb_per_s / 1e6,
        scattered=128 / kind.segment_bytes(name, tile, shape) * (gemm.depth > tile.block_k),
        write_us=outputs / gpu.tb_per_s / 1e6,
        matrix_us=2 * height * tile.block_n * tile.block_k / rate * kind.matrix_units,
        weight_kb=width * tile.block_k * weight / 1e3,
        activation_kb=height * tile.block_k * activation / 1e3,
        widened=width * tile.block_k / 1e3 * instructions,
        rescaled=kind.rescaled(name, tile, shape, height) / 1e3 * scaled,
        outputs=height * tile.block_n / 1e3,
        threaded=kind.threaded(tile, shape),
        restarts=not tile.flatten and not kind.warp_specialized,
    )


def _unpacking_cost(tile: Tile, shape: Shape) -> float:
    """The machine instructions that turn one stored weight into an operand."""
    format = FORMATS[shape.format]
    if format.fp8 is None or not tile.quantizes_activations:
        return format.widening_cost
    return format.fp8.quads.cost if format.fp8.quads and tile.kind.swapped else format.fp8.cost


def _reread(name: str, tile: Tile, shape: Shape, tokens: int, running: int) -> float:
    """Bytes that miss L2 if it serves only the tiles that run at the same time."""
    if name in WEIGHT_GRADIENTS:
        return 0.0
    gemm, blocks = shape.gemm(name), expected_blocks(shape, tokens, tile.block_m)
    activation, weight = operand_bytes(name, tile, shape)
    if not tile.sorts:  # A `vector` kernel reads an expert's weights again for each of its pairs.
        reads = blocks if tile.kind.matrix_units else shape.local_rows(tokens)
        return (reads - expected_blocks(shape, tokens, tokens)) * gemm.columns * gemm.depth * weight
    column_blocks = math.ceil(gemm.columns / tile.block_n)
    together = max(tile.group_m, running / column_blocks)  # row blocks
    extra = (blocks - expected_blocks(shape, tokens, tokens)) / together
    sweeps = max(column_blocks * tile.group_m / running - 1, 0)
    return gemm.depth * (
        extra * gemm.columns * weight + sweeps * shape.local_rows(tokens) * activation
    )
