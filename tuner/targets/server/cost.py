"""Predicts a tile's time on the servers' Triton kernels, which have the same design.

An SM is limited by its matrix units, its loads, or the latency that its resident
programs fail to hide; the GPU as a whole also by its memory. Tiles are scored all at once.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe.formats.registry import FORMATS
from moe.tables.server_names import SERVERS
from moe.tiles.counts import expected_blocks
from moe.tiles.gpu import Gpu
from moe.tiles.shape import FORWARD, Shape
from moe.tiles.tile import Tile
from tuner.peers.common import ServerTile, settings
from tuner.peers.formats import SERVER_FORMATS

_REGISTERS = 65536  # in each SM
_THREAD_REGISTERS = 255
_WARPS = 64  # the most that an SM can hold
_WIDE_SIDE = 64  # the rows of one asynchronous matrix instruction


class ServerConstants(NamedTuple):
    """Fitted to an H100 by `python -m tuner.calibrate servers`. Times are in microseconds."""

    memory_share: Any = 0.82  # of the peak bandwidth
    wide_share: Any = 1.37  # of the peak matrix rate, before loads: with asynchronous instructions
    narrow_share: Any = 0.451  # the same, without asynchronous instructions
    load: Any = 0.0104  # for each KiB that a program loads
    step: Any = 0.0065  # for each warp and step of the main loop
    rescale: Any = 0.0128  # for each 1024 sums that a step multiplies by block scales
    store: Any = 0.0086  # for each 1024 outputs
    start: Any = 3.15  # the time until a program's first step
    latency: Any = 0.477  # the latency of one load
    stall: Any = 1.26  # the slowdown of an SM that holds a single warp
    tail: Any = 0.264  # the share of one program's time for which the GPU is not full
    spill: Any = 4.33  # the slowdown when a thread needs twice its registers
    scatter: Any = 0.0315  # bandwidth lost when a step reads only 128 bytes of each weight row
    grouping: Any = 0.0056  # the share of time that grouping row blocks costs
    sharing: Any = 0.018  # the share that it gains when they belong to one expert
    blend: Any = 1.96  # the norm that joins an SM's limits
    overlap: Any = 4.0  # the norm that joins those with the memory's limit


class _Blocks(NamedTuple):
    """Many tiles, as one vector for each setting."""

    m: Tensor
    n: Tensor
    k: Tensor
    group: Tensor
    warps: Tensor
    stages: Tensor

    @classmethod
    def of(cls, tiles: Sequence[Tile]) -> "_Blocks":
        rows = [settings(tile) for tile in tiles]
        return cls(*torch.tensor(rows, dtype=torch.float64, device="cpu").T)


@lru_cache(maxsize=32)
def candidates(shape: Shape, gpu: Gpu) -> tuple[Tile, ...]:
    """The grid of vLLM's own tuner, less what cannot fit or would give wrong numbers."""
    depths = SERVER_FORMATS[shape.format].step_depths(shape)
    stages = (1, 2) if gpu.is_amd else (2, 3, 4, 5)
    grid = product((16, 32, 64, 128, 256), (32, 64, 128, 256), depths, (1, 16), (4, 8), stages)
    tiles = [ServerTile(*values) for values in grid]
    blocks = _Blocks.of(tiles)
    fits = _shared_memory(blocks, shape, gpu) <= gpu.shared_memory
    fits &= _sums(blocks, shape) <= 128 * 32 * blocks.warps  # They must stay in registers.
    fits &= (blocks.m < 256) | (blocks.warps > 4)  # Such tiles crash Triton 3.6's compiler.
    return tuple(tile for tile, fit in zip(tiles, fits.tolist(), strict=True) if fit)


def ranked(shape: Shape, tokens: int, gpu: Gpu, package: str = "vllm") -> list[Tile]:
    """The candidates for one rank's experts under a server, best first."""
    shape = SERVERS[package].served(shape)
    tiles = candidates(shape, gpu)
    return [tiles[i] for i in predict_us(tiles, shape, tokens, gpu).argsort(stable=True).tolist()]


def predict_us(
    tiles: Sequence[Tile], shape: Shape, tokens: int, gpu: Gpu, fit: ServerConstants | None = None
) -> Tensor:
    """The time of a whole call with each tile."""
    fit, blocks = fit or ServerConstants(), _Blocks.of(tiles)
    # The outputs of the first GEMM and of the second are read again, to activate and to sum them.
    width = shape.hidden_size + shape.intermediate_size * (2 + shape.gated)
    others = 8.0 + 2 * tokens * shape.top_k * width / gpu.tb_per_s / 1e6
    up, down = (_gemm_us(name, blocks, shape, tokens, gpu, fit) for name in FORWARD)
    return others + up + down


def _gemm_us(
    name: str, t: _Blocks, shape: Shape, tokens: int, gpu: Gpu, fit: ServerConstants
) -> Tensor:
    gemm, (activation, weight) = shape.gemm(name), _operand_bytes(shape)
    touched, row_blocks = _row_blocks(t.m, shape, tokens)
    column_blocks, steps = (gemm.columns / t.n).ceil(), (gemm.depth / t.k).ceil()
    programs = row_blocks * column_blocks / gpu.multiprocessors

    wide, scaled = _is_wide(t, shape, gpu), SERVER_FORMATS[shape.format].block_scaled
    share = (
        torch.where(wide, fit.wide_share, fit.narrow_share) if _has_wide(gpu) else fit.wide_share
    )
    rate = gpu.tflops * 1e6 * 2 / max(activation, 1) / gpu.multiprocessors * share
    matrix = 2 * t.m * t.n * t.k / rate + scaled * fit.rescale * t.m * t.n / 1024
    loads = fit.load * (t.m * activation + t.n * weight) * t.k / 1024 + fit.step * t.warps
    registers = _registers(t, shape, wide)
    spilling = 1 + fit.spill * (registers / _THREAD_REGISTERS - 1).clamp_min(0)
    step = _norm(fit.blend, matrix, loads) * spilling
    store = fit.store * t.m * t.n / 1024

    resident = torch.minimum(
        gpu.shared_memory // _shared_memory(t, shape, gpu),
        _REGISTERS // (32 * t.warps * registers.clamp_max(_THREAD_REGISTERS)),
    ).minimum(_WARPS / t.warps).clamp_min(1)  # fmt: skip
    # With two stages, a load and the step that hides it take turns.
    waiting = fit.latency / (t.stages - 1).clamp_min(0.5) + step * (t.stages <= 2)
    alone = fit.start + steps * _norm(fit.blend, step, waiting) + 2 * store
    busy = programs * (steps * step + store) * (1 + fit.stall / (resident * t.warps))
    working = _norm(fit.overlap, busy, alone * (programs / resident).clamp_min(1))

    # An expert's weights are read once for all of its row blocks that run together, or that the
    # cache bridges.
    weights = gemm.columns * gemm.depth * weight
    together = torch.maximum(t.group, resident * gpu.multiprocessors / column_blocks)
    reads = touched + (row_blocks - touched) / together * min(weights / gpu.cache_bytes, 1)
    moved = reads * weights + 2 * shape.local_rows(tokens) * gemm.columns
    memory = moved / (gpu.tb_per_s * 1e6 * fit.memory_share)
    memory = memory * (1 + fit.scatter * 128 / (t.k * weight))
    order = 1 + (t.group > 1) * (fit.grouping - fit.sharing * (1 - touched / row_blocks))
    return (_norm(fit.overlap, working, memory) + fit.tail * alone) * order


def _row_blocks(block_m: Tensor, shape: Shape, tokens: int) -> tuple[float, Tensor]:
    """How many experts get a row, and how many blocks their rows fill, under even routing."""
    chance = shape.top_k / shape.total_experts
    touched = expected_blocks(shape, tokens, tokens)
    mean, spread = tokens * chance, (tokens * chance * (1 - chance)) ** 0.5 + 1e-9
    sizes, which = block_m.unique(return_inverse=True)
    edges = sizes[:, None] * torch.arange(1, tokens // 8 + 2, device="cpu")
    further = torch.special.ndtr((mean - edges - 0.5) / spread).sum(1)
    return touched, touched + shape.num_experts * further[which]


def _operand_bytes(shape: Shape) -> tuple[float, float]:
    weight = FORMATS[shape.format].bits / 8
    return 1 if SERVER_FORMATS[shape.format].fp8 else max(weight, 2), weight


def _has_wide(gpu: Gpu) -> bool:
    return gpu.capability in range(90, 120)


def _is_wide(t: _Blocks, shape: Shape, gpu: Gpu) -> Tensor:
    """Whether a tile uses asynchronous matrix instructions. On Hopper, fp8 swaps sides for them."""
    swaps = gpu.capability == 90 and _operand_bytes(shape)[0] == 1
    return ((t.m >= _WIDE_SIDE) | ((t.n >= _WIDE_SIDE) & swaps)) & _has_wide(gpu)


def _shared_memory(t: _Blocks, shape: Shape, gpu: Gpu) -> Tensor:
    activation, weight = _operand_bytes(shape)
    buffers = (t.stages - 1 + _is_wide(t, shape, gpu).double()).clamp_min(1)
    return (t.m * activation + t.n * weight) * t.k * buffers


def _sums(t: _Blocks, shape: Shape) -> Tensor:
    """Block fp8 holds each step's product beside the running sum."""
    return t.m * t.n * (2 if SERVER_FORMATS[shape.format].block_scaled else 1)


def _registers(t: _Blocks, shape: Shape, wide: Tensor) -> Tensor:
    """One thread's registers: its sums, addresses and, for narrow instructions, operands."""
    activation, weight = _operand_bytes(shape)
    loaded = (t.m * activation + t.n * weight) * t.k / 16
    return 32 + (_sums(t, shape) + loaded * torch.where(wide, 2.5, 5.0)) / (32 * t.warps)


def _norm(power: Any, first: Tensor, second: Tensor) -> Tensor:
    """A soft maximum: limits overlap, but never perfectly."""
    return (first**power + second**power) ** (1 / power)
