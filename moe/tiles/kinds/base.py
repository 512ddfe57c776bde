"""What the rest of the library needs to know about a kind of GEMM kernel."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from moe.formats.registry import FORMATS
from moe.tiles.counts import expected_blocks, multiplies_fp8, operand_bytes
from moe.tiles.gpu import Gpu
from moe.tiles.shape import FORWARD, Shape

if TYPE_CHECKING:
    from moe.tiles.tile import Tile

BARRIER_BYTES = 1024
_SECTOR_BYTES = 32
_LEAST_FP8_DEPTH = 32  # The fp8 matrix instruction has this K.
_REGISTERS, _THREADS, _PROGRAMS = 65536, 2048, 32  # the most on one SM


class Tiling(NamedTuple):
    tiles: float  # The tiles that have rows to multiply.
    idle: float  # The programs that start and find nothing to do.
    steps: float  # The steps of one tile's main loop.
    filled: float = 1  # the share of a tile's rows that is multiplied


class KernelKind(ABC):
    """Its methods take the GEMM's `name`, and judge a tile without compiling it."""

    name: str
    sorts = True  # It works on rows sorted by expert. Both GEMMs of a pass must agree.
    combines = False  # Its down kernel also sums each token's rows.
    matrix_units = True
    gluon = False  # It is written in Gluon, which a new Triton may fail to build.
    warp_specialized = False  # Its programs stay on their SMs, and draw tiles from a queue.
    swapped = False  # Such a kernel has the weights on the register side, whatever its tile.

    def refusal(self, name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> str | None:
        """Why the tile cannot run the GEMM. These are the limits of the matrix units."""
        least_rows = 8 if tile.swap and gpu.capability else 16
        if min(tile.block_n, tile.block_k) < 16 or tile.block_m < least_rows:
            return f"a matrix instruction needs a block of at least {least_rows} x 16 x 16"
        if tile.tma and max(tile.block_m, tile.block_n, tile.block_k) > 256:
            return "a descriptor's block is at most 256 long"
        if name in FORWARD and multiplies_fp8(tile, shape):
            if not gpu.has_fp8 and gpu.arch != "cpu":
                return f"{gpu.name} has no fp8 units"
            group = shape.scale_block(name)[1]
            if not FORMATS[shape.format].activation_group(group):
                return f"{shape.format} in groups of {group} takes 16-bit activations: set widen"
            if reason := self.fp8_refusal(name, tile, shape):
                return reason
        if (needed := self.shared_memory(name, tile, shape, gpu)) > gpu.shared_memory:
            return (
                f"it needs {needed} bytes of shared memory, and {gpu.name} has {gpu.shared_memory}"
            )
        return None

    def fp8_refusal(self, name: str, tile: Tile, shape: Shape) -> str | None:
        """Why the tile's step does not suit fp8 activations, whose scales apply once a step."""
        format = FORMATS[shape.format]
        group = format.activation_group(shape.scale_block(name)[1])
        if format.bits == 4 and tile.block_k != group:
            return f"BLOCK_SIZE_K={tile.block_k}: {format} needs {group}"
        if tile.block_k < _LEAST_FP8_DEPTH or 0 < group < tile.block_k:
            most = f"to {group}, so that a step lies under one scale" if group > 0 else "or more"
            return f"BLOCK_SIZE_K={tile.block_k}: fp8 needs {_LEAST_FP8_DEPTH} {most}"
        return None

    @abstractmethod
    def shared_memory(self, name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
        """An upper estimate of one program's shared memory, in bytes."""

    @abstractmethod
    def tiling(self, name: str, tile: Tile, shape: Shape, tokens: int) -> Tiling:
        """How the GEMM is cut up, under even routing."""

    def resident(self, name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
        """How many programs share an SM."""
        threads = 32 * tile.num_warps
        registers = min(self.registers(name, tile, shape) / threads + 48, 255)
        return max(
            1,
            min(
                (gpu.shared_memory + 1024) // (self.shared_memory(name, tile, shape, gpu) + 1024),
                int(_REGISTERS / threads / registers),
                _THREADS // threads,
                tile.persistent or _PROGRAMS,
            ),
        )

    def registers(self, name: str, tile: Tile, shape: Shape) -> float:
        """The registers that a program's sums take. Scaled formats also hold a partial sum."""
        scaled = name in FORWARD and shape.scale_block(name)[1]
        return tile.block_m * tile.block_n * (2 if scaled else 1)

    def warps(self, tile: Tile) -> int:
        """The number of warps that issue MMAs."""
        return tile.num_warps

    def segment_bytes(self, name: str, tile: Tile, shape: Shape) -> float:
        """How much of a weight row is read in one piece."""
        if FORMATS[shape.format].packing and self.matrix_units and not self.warp_specialized:
            return _SECTOR_BYTES
        return min(tile.block_k, shape.gemm(name).depth) * operand_bytes(name, tile, shape)[1]

    def rescaled(self, name: str, tile: Tile, shape: Shape, rows: float) -> float:
        """The numbers that a step multiplies by scales of their own."""
        return rows * tile.block_n

    def threaded(self, tile: Tile, shape: Shape) -> bool:
        """Whether threads, and not TMA, copy the operands to shared memory."""
        return not tile.tma and not self.warp_specialized

    def cost_class(self, tile: Tile, shape: Shape) -> str:
        """Tiles of one class share their constants in the cost model."""
        return self.name


def stage_bytes(name: str, tile: Tile, shape: Shape) -> float:
    """Both operands of one step."""
    activation, weight = operand_bytes(name, tile, shape)
    return (tile.block_m * activation + tile.block_n * weight) * tile.block_k


def columns_and_steps(name: str, tile: Tile, shape: Shape) -> tuple[int, int]:
    """The column blocks of a row block, and the steps of each."""
    gemm = shape.gemm(name)
    return math.ceil(gemm.columns / tile.block_n), math.ceil(gemm.depth / tile.block_k)


def gradient_tiling(height: int, width: int, tile: Tile, shape: Shape, tokens: int) -> Tiling:
    """For a weight gradient whose `height` is cut by block_m."""
    each = math.ceil(height / tile.block_m) * math.ceil(width / tile.block_n)
    steps = max(expected_blocks(shape, tokens, tile.block_k) / shape.num_experts, 1)
    return Tiling(shape.num_experts * each, 0, steps)
