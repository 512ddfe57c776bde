"""The warp-specialised GEMM for sm_90 that has the weights on the register side."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from moe.formats.device.quads import SPAN
from moe.formats.registry import FORMATS
from moe.tiles.counts import chains_scales, expected_blocks, expected_blocks_over, multiplies_fp8
from moe.tiles.gpu import Gpu
from moe.tiles.kinds.base import BARRIER_BYTES, KernelKind, Tiling, columns_and_steps, stage_bytes
from moe.tiles.kinds.hopper import hopper_layout_refusal
from moe.tiles.shape import FORWARD, Shape

if TYPE_CHECKING:
    from moe.tiles.tile import Tile

_CONSUMER_ROWS = 128  # The weight rows that one consumer takes.
# A producer's thread needs the first number of registers, or the second if it gathers many rows.
_PRODUCER_REGISTERS = (40, 56)
# Beside its sums, a consumer's thread needs the first number, and can load ahead with the second.
_SPARE_REGISTERS = (72, 88)
_LEAST_GROUP = 8


class Budget(NamedTuple):
    programs: int  # How many programs fit one SM.
    registers: int  # The registers of each thread at the launch.
    consumer_registers: int
    producer_registers: int
    buffers: int  # The buffers in which a consumer stages its outputs.
    roomy: bool  # A consumer has the registers to load a piece ahead.


def heights(block_m: int) -> tuple[int, ...]:
    """0, then the numbers of rows that a block is rounded up to."""
    if block_m < 64:
        return (0, 16, 32) if block_m == 32 else (0, block_m)
    return 0, block_m // 4, block_m // 2, block_m * 3 // 4, block_m


def table_words(tile: Tile, group: int, groups: int, item_bytes: int) -> tuple[int, int, int, int]:
    """How a row of `groups` scales or zero points is copied: the counts of the kernel's `Table`."""
    capacity, each_step = 4 // item_bytes, -(-tile.block_k // group)
    taken = math.gcd(capacity, each_step, groups)
    copies = each_step // taken
    return capacity, taken, copies, math.gcd(4, copies, groups // taken) if taken == capacity else 1


def slab_shares_scale(block_rows: int, columns: int) -> bool:
    """Whether each 64 weight rows lie under one scale, which a stage then holds only once."""
    return block_rows >= _CONSUMER_ROWS // 2 and columns % (_CONSUMER_ROWS // 2) == 0


def budget(name: str, tile: Tile, shape: Shape, gpu: Gpu) -> Budget:
    consumers, needed = (
        tile.block_n // _CONSUMER_ROWS,
        tile.kind.shared_memory(name, tile, shape, gpu),
    )
    producer = _PRODUCER_REGISTERS[shape.gemm(name).gathers and tile.block_m > 16]
    sums = tile.block_m
    if chains_scales(tile, FORMATS[shape.format]):
        sums += 8  # The weight rows' scales are carried from step to step.
    elif multiplies_fp8(tile, shape):
        sums += tile.block_m // 2  # One slab's partial sums are held beside the totals.
    wanted = consumers * (sums + _SPARE_REGISTERS[0]) + producer
    each = -(-wanted // (consumers + 1) // 8) * 8
    room = gpu.shared_memory + 1024
    programs = max(min(512 // (each * (consumers + 1)), room // (needed + 1024)), 1)
    registers = min(512 // programs // (consumers + 1) // 8 * 8, 168 if consumers > 1 else 136)
    total = registers * (consumers + 1)
    producer = min(max(total - consumers * (sums + _SPARE_REGISTERS[1]), producer), 72)
    consumer = (total - producer) // consumers // 8 * 8
    # With a buffer for each slab, a consumer need not wait for the first to leave.
    spare = room // programs - needed - 1024
    two = shape.gemm(name).parts == 1 and spare >= tile.block_m * tile.block_n
    roomy = consumer - sums >= _SPARE_REGISTERS[1]
    return Budget(programs, registers, consumer, total - consumers * consumer, 1 + two, roomy)


class HopperSwap(KernelKind):
    name = "hopper_swap"
    gluon = True
    warp_specialized = True
    swapped = True

    def refusal(self, name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> str | None:
        format, gemm = FORMATS[shape.format], shape.gemm(name)
        if gpu.arch != "sm_90" or name not in FORWARD:
            return f"the {self.name} kernel runs the forward pass on sm_90"
        if format.pairs is None and format.bits != 16 and not multiplies_fp8(tile, shape):
            return f"the {self.name} kernel cannot multiply {format} by 16-bit activations"
        if reason := hopper_layout_refusal(self.name, shape):
            return reason
        if gemm.depth % format.chunk:
            return f"K={gemm.depth}: the {self.name} kernel needs a multiple of {format.chunk}"
        if 0 < (group := shape.scale_block(name)[1]) < _LEAST_GROUP:
            return f"groups of {group}: the {self.name} kernel needs {_LEAST_GROUP} or more"
        if (
            not 8 <= tile.block_m <= 128
            or tile.block_n not in (128, 256)
            or not 64 <= tile.block_k <= 256
        ):
            return f"the {self.name} kernel's blocks are 8..128 x 128 or 256 x 64..256"
        if tile.num_stages < 2 or tile.num_warps != 4 or not tile.swap:
            return f"the {self.name} kernel needs swap, num_warps=4 and at least 2 stages"
        if gemm.gathers and tokens * shape.hidden_size >= 2**31:
            return f"the {self.name} kernel gathers from fewer than 2^31 elements"
        return super().refusal(name, tile, shape, tokens, gpu)

    def fp8_refusal(self, name: str, tile: Tile, shape: Shape) -> str | None:
        format, gemm = FORMATS[shape.format], shape.gemm(name)
        if format.fp8 is None or format.fp8.quads is None:
            return f"the {self.name} kernel does not take {format}"
        if tile.block_k < SPAN:
            return (
                f"BLOCK_SIZE_K={tile.block_k}: on fp8, the {self.name} kernel needs {SPAN} or more"
            )
        if chains_scales(tile, format) and format.bits == 8:
            return f"on {format}, blocks of 128 rows are the hopper kernel's, which sums in fp32"
        if format.fp8.quads.by_lane:  # Its activations are padded to whole spans.
            return None
        if (group := shape.scale_block(name)[1]) < SPAN // 2:
            return f"blocks of K={group}: on fp8, the {self.name} kernel needs {SPAN // 2} or more"
        if gemm.gathers and gemm.depth % SPAN:
            return f"H={gemm.depth}: on {format}, the {self.name} kernel needs a multiple of {SPAN}"
        return None

    def shared_memory(self, name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
        """With one staging buffer, and the widest scales that the format takes."""
        format, gemm, (rows, group) = (
            FORMATS[shape.format],
            shape.gemm(name),
            shape.scale_block(name),
        )
        scaling, words = format.scaling, 0
        if (
            scaling is not None
            and group
            and not slab_shares_scale(rows, gemm.columns // gemm.parts)
        ):
            groups = -(-gemm.depth // group)
            widest = max(dtype.itemsize for dtype in scaling.dtypes)
            words = table_words(tile, group, groups, widest)[2]
        if scaling is not None and "zeros" in scaling.optional:
            words += max(words, 1)
        stage = stage_bytes(name, tile, shape) + 4 * words * tile.block_n
        if multiplies_fp8(tile, shape):  # A stage has the tokens' scales, and room for whole bytes.
            stage += 4 * tile.block_m * tile.block_k // (format.activation_group(group) or SPAN)
            stage += tile.block_n * tile.block_k * (format.bits % 2) / 8
        return int(stage * tile.num_stages) + tile.block_m * tile.block_n + BARRIER_BYTES

    def tiling(self, name: str, tile: Tile, shape: Shape, tokens: int) -> Tiling:
        columns, steps = columns_and_steps(name, tile, shape)
        blocks, edges = expected_blocks(shape, tokens, tile.block_m), heights(tile.block_m)
        rows = sum(
            (high - low) * expected_blocks_over(shape, tokens, tile.block_m, low)
            for low, high in pairwise(edges)
        )
        return Tiling(blocks * columns, 0, steps, rows / blocks / tile.block_m)

    def resident(self, name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
        programs = budget(name, tile, shape, gpu).programs
        return min(programs, tile.persistent or programs)

    def warps(self, tile: Tile) -> int:
        return 4 * tile.block_n // _CONSUMER_ROWS

    def rescaled(self, name: str, tile: Tile, shape: Shape, rows: float) -> float:
        """On 16-bit activations it is the scales that take work, in each of a row's 4 threads."""
        if multiplies_fp8(tile, shape):
            group = FORMATS[shape.format].activation_group(shape.scale_block(name)[1])
            return rows * tile.block_n * tile.block_k / group
        return 4 * tile.block_n * max(tile.block_k // (shape.scale_block(name)[1] or 1), 1)

    def cost_class(self, tile: Tile, shape: Shape) -> str:
        """Memory and latency bound the low tiles, and the matrix units the tall ones."""
        if chains_scales(tile, FORMATS[shape.format]):
            return f"{self.name}_chained"
        if FORMATS[shape.format].bits == 16:  # The matrix units read these from shared memory.
            return f"{self.name}_plain"
        name = self.name + "_fp8" * multiplies_fp8(tile, shape)
        return name if tile.block_m > 32 else f"{name}_low"
