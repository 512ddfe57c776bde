"""The cost model: what a tile should take, in microseconds.

A GEMM is bound by memory, by its SMs' throughput, or by the latency of each program's
steps. The constants of each kind of kernel are fitted to timings by `python -m tuner.calibrate`.
"""

import json
import math
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from moe.formats.registry import FORMATS
from moe.tiles.counts import multiplies_fp8
from moe.tiles.gpu import Gpu
from moe.tiles.shape import Shape
from moe.tiles.tile import Tile, Tiles
from moe.tiles.work import Work, count_work

CALIBRATION = Path(__file__).with_name("calibration.json")

_SMALL_KERNEL_US = 1.7  # One more launch in a CUDA graph costs this much.
_SORT_US = 2.5
_MIXED_US = 5.0  # A pass takes this much longer if it pairs `direct` with a vector kernel.
# The constants are fitted to each GEMM alone, but `hopper_vector`'s down kernel starts during the
# up kernel. These corrections are from timings of whole passes.
_IN_A_PASS = {16: 1.03, 12: 1.04, 8: 0.96, 7: 1.04, 4: 1.0}  # factors, by the bits of a weight
_HEAD_START_US = 2.0  # A down kernel that fits the GPU in one wave loads its first weights early.
_ROUND_US = {"up": 0.1, "down": 0.5}  # In a single wave, each round of loads takes this much more.
# The fit is from an H200. An H100 has the same SMs and slower memory, which hides more of their
# work, even with 4-bit weights. These corrections are from whole passes on an H100.
_SLOW_MEMORY_GB_PER_S = 30.0  # for each SM
_IN_A_SLOW_PASS = {16: 0.97, 12: 0.97, 8: 0.89, 7: 0.97, 4: 0.87}  # in place of `_IN_A_PASS`
_SHORT_READS = 1.05  # An up tile that `_reads_short_pieces` takes this many times as long.
_LONG_PIECE = 512  # weights


class Constants(NamedTuple):
    """The defaults are where a fit starts. Unless they are factors, they are in microseconds."""

    launch: float = 1.5
    read: float = 1.08  # This and the next four are factors on the datasheet's times.
    scatter: float = 0.03
    reread: float = 0.5
    write: float = 1.1
    matrix: float = 1.3
    fetch: float = 0.01  # Fetching 1 kB from L2 takes this long.
    threaded: float = 0.002  # It takes this much more if threads copy it.
    widen: float = 0.01  # A thousand instructions that dequantise take this long.
    rescale: float = 0.005  # Scaling a thousand partial sums takes this long.
    step: float = 0.01
    output: float = 0.02  # Writing a thousand outputs takes this long.
    tile: float = 0.1
    idle: float = 0.05
    latency: float = 0.6  # One load from memory takes this long.
    alone: float = 1.0  # factor on a step's time when a program cannot hide behind others
    restart: float = 1.5
    tail: float = 0.5  # the share of a tile's time that passes with others already done
    drain: float = 0.1  # the share of a tile's time that no bound hides
    blend: float = 4.0  # the higher, the better the three bounds overlap


def time_us(work: Work, c: Constants) -> Any:
    """The predicted time. It uses only arithmetic, so that the fit can pass tensors."""
    memory = (c.read + c.scatter * work.scattered) * work.read_us
    memory += c.reread * work.reread_us + c.write * work.write_us
    fetch = c.fetch * (work.weight_kb + work.activation_kb)
    compute = c.matrix * work.matrix_us + c.widen * work.widened + c.rescale * work.rescaled
    compute += c.step + c.threaded * work.threaded * work.weight_kb
    step = _largest(4, fetch, compute)
    ending = c.tile + c.output * work.outputs
    each = work.tiles / work.multiprocessors
    throughput = (work.steps * step + ending) * _largest(8, each + c.tail * each / (each + 1), 1)
    throughput += c.idle * work.idle / work.multiprocessors
    serial = work.steps * _largest(4, c.latency / work.ahead, c.alone * step * 4 / work.warps)
    serial += c.restart * work.restarts + ending
    waves = each / work.resident
    latency = serial * _largest(8, waves + c.tail * waves / (waves + 1), 1)
    return c.launch + c.drain * serial + _largest(c.blend, memory, throughput, latency)


def gemm_us(name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> float:
    """One GEMM, with the small kernels that come with it."""
    work = count_work(name, tile, shape, tokens, gpu)
    us = time_us(work, _constants()[tile.kind.cost_class(tile, shape)])
    bits, slow_memory = FORMATS[shape.format].bits, _has_slow_memory(gpu)
    if tile.kernel == "hopper_vector":
        if work.tiles < work.multiprocessors * work.resident:
            us += _ROUND_US[name] * math.ceil(work.steps / tile.num_stages)
            us -= _HEAD_START_US * (name == "down")
        us *= (_IN_A_SLOW_PASS if slow_memory else _IN_A_PASS)[bits]
    if name == "up" and bits == 4 and slow_memory and _reads_short_pieces(tile, shape):
        us *= _SHORT_READS
    return us + extra_us(name, tile, shape, tokens, gpu)


def extra_us(name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> float:
    """Quantising, combining, and differentiating the activation."""
    rows = shape.local_rows(tokens)
    moved: list[float] = []
    if name == "up" and multiplies_fp8(tile, shape):
        moved.append(3 * tokens * shape.hidden_size)
    # With sorted fp8 weights both GEMMs quantise, so the hidden rows count with the up tile.
    decides = name == ("up" if tile.sorts and FORMATS[shape.format].bits > 4 else "down")
    if decides and multiplies_fp8(tile, shape) and not _quantizes_hidden(tile, shape):
        moved.append(3 * tokens * shape.top_k * shape.intermediate_size)
    if name == "grad_hidden":
        moved.append(4 * rows * (shape.intermediate_size + shape.gemm("up").columns))
    if name in ("down", "grad_input") and not tile.kind.combines:
        moved.append(2 * (rows + tokens) * shape.hidden_size)
    return sum(_SMALL_KERNEL_US + 1.1 * size / gpu.tb_per_s / 1e6 for size in moved)


def predict_us(tiles: Tiles, shape: Shape, tokens: int, gpu: Gpu) -> float:
    """The predicted time of a whole pass."""
    us = sum(gemm_us(name, tile, shape, tokens, gpu) for name, tile in tiles.items())
    if any(tile.sorts for tile in tiles.values()):
        us += _SORT_US * (1 + tokens * shape.top_k / 2048) ** 0.5
    elif tiles["up"].kind.matrix_units != tiles["down"].kind.matrix_units:
        us += _MIXED_US
    return us


def floor_us(
    shape: Shape, tokens: int, touched: float, rows: float, tb_per_s: float, tflops: float
) -> float:
    """The least time of a forward pass that gives `rows` pairs to `touched` experts."""
    weights = shape.hidden_size * shape.intermediate_size * (2 + shape.gated)
    moved = touched * weights * FORMATS[shape.format].bits / 8 + 4 * tokens * shape.hidden_size
    return max(moved / tb_per_s, 2 * rows * weights / tflops) / 1e6


def _has_slow_memory(gpu: Gpu) -> bool:
    return gpu.tb_per_s * 1e3 / gpu.multiprocessors < _SLOW_MEMORY_GB_PER_S


def _reads_short_pieces(tile: Tile, shape: Shape) -> bool:
    """Whether it spreads its loads over more weight rows than its closest rival does.

    The rival of `hopper_vector` with 8 rows has 4. That of `hopper_swap` with 8 tokens is a deep
    `grouped` tile, which gains only if its steps divide the rows.
    """
    if tile.kernel == "hopper_vector":
        return tile.block_n == 8
    return tile.kind.swapped and tile.block_m == 8 and shape.hidden_size % _LONG_PIECE == 0


def _quantizes_hidden(tile: Tile, shape: Shape) -> bool:
    fuses = tile.sorts and not tile.kind.swapped and FORMATS[shape.format].bits > 4
    return fuses and tile.block_n // (1 + shape.gated) == shape.down_block[1]


def _largest(sharpness: Any, *values: Any) -> Any:
    """A smooth maximum: bounds that are close to each other hinder each other."""
    total = sum(values)
    return total * sum((value / total) ** sharpness for value in values) ** (1 / sharpness)


@cache
def _constants() -> dict[str, Constants]:
    return {
        kind: Constants(**c) for kind, c in json.loads(CALIBRATION.read_text())["kinds"].items()
    }
