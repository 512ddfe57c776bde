"""Keeps memory busy between a pass's kernels.

Under dependent launch, a GEMM's first programs start while the kernel before is still ending. Its
results are not there yet, but the weights are, so the programs ask L2 for them and only then wait.
These are hints: a wrong one changes no result.
"""

import math

import triton
import triton.language as tl

from moe.formats.device.operands import Matrix
from moe.kernels.schedule import PassContext, Schedule, split_tile
from moe.tiles.counts import expected_blocks
from moe.tiles.gpu import Gpu
from moe.tiles.tile import Tile

_SECTOR = tl.constexpr(32)  # bytes
_BETWEEN_GEMMS_US = 1.5  # for which memory would idle
_EARLY_PROGRAMS = 3  # about how many on a multiprocessor start before the previous kernel ends


def prefetch_sizes(
    w: Matrix, context: PassContext, tile: Tile, gathers: bool
) -> tuple[int, int, int]:
    """The row blocks expected, how many programs prefetch, and how many sectors of each row."""
    (tokens, top_k), shape, gap_us = context.plan.ids.shape, context.shape, _BETWEEN_GEMMS_US
    if gathers:  # The sort's time, if a guessed expert is likely to have rows.
        likely = expected_blocks(shape, tokens, tokens) > 0.9 * shape.num_experts
        gap_us = min(2 + tokens * top_k / 512, 6) * likely
    programs = context.gpu.multiprocessors * (1 if tile.kind.warp_specialized else _EARLY_PROGRAMS)
    if tile.kind.swapped:
        name = "up" if gathers else "down"
        programs *= tile.kind.resident(name, tile, shape, context.gpu)
    early, sectors = _lead(w, gap_us, tile.block_n, programs, context.gpu)
    if not tile.sorts:  # Some of its programs have no weights.
        early = early * shape.total_experts // shape.num_experts
    return round(expected_blocks(shape, tokens, tile.block_m)), early, sectors


def vector_prefetch_sizes(w: Matrix, context: PassContext, tile: Tile) -> tuple[int, int]:
    """The same for the `vector` down kernel, whose first programs ask for all of their weights."""
    rows = math.ceil(context.shape.local_rows(1) * tile.block_n)
    return _lead(w, _BETWEEN_GEMMS_US, rows, 1, context.gpu)


def _lead(w: Matrix, gap_us: float, rows: int, programs: int, gpu: Gpu) -> tuple[int, int]:
    """How many programs prefetch, and how many sectors of each of their weight `rows`.

    It is about `programs` of them, or more if the rows are too short to fill the gap.
    """
    whole = w.data.shape[2] * w.data.element_size() // _SECTOR.value
    wanted = int(gap_us * gpu.tb_per_s * 1e6) // _SECTOR.value // rows
    sectors = min(max(wanted // programs // 4 * 4, 4), whole)
    return (wanted // sectors, sectors) if sectors and w.data.stride(2) == 1 else (0, 0)


@triton.jit
def _prefetch_rows(
    w: Matrix,
    expert: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    sectors: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """The start of `count` weight rows. It is written on scalars, so that Gluon can call it too."""
    # Triton takes this for one value, and never needs it to be.
    thread = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1)
    weights = w.data + expert.to(tl.int64) * w.stride_expert
    for start in range(0, count * sectors, 32 * TILE.num_warps):
        index = tl.minimum(start + thread, count * sectors - 1)
        row = weights + (first + index // sectors).to(tl.int64) * w.stride_row
        address = row.to(tl.int64) + index % sectors * _SECTOR
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, False, 1)


@triton.jit
def prefetch_tile(
    w: Matrix, expert: tl.tensor, column: tl.tensor, sectors: tl.tensor, TILE: tl.constexpr
) -> None:
    """The start of the weights behind the output columns from `column` on."""
    count = tl.minimum(TILE.block_n // w.parts, w.columns - column)
    for part in tl.static_range(w.parts):
        _prefetch_rows(w, expert, part * w.columns + column, count, sectors, TILE)


@triton.jit
def prefetch_sorted(
    w: Matrix,
    schedule: Schedule,
    expected: tl.tensor,
    group_m: tl.tensor,
    sectors: tl.tensor,
    TILE: tl.constexpr,
    run: tl.tensor = 1,
) -> None:
    """Prefetch for this program's first tile, which starts a `run` of them.

    A GEMM that gathers follows the sort, so it guesses that the experts have equal shares of the
    `expected` row blocks.
    """
    WIDTH: tl.constexpr = TILE.block_n // w.parts
    column_blocks = ((w.columns + WIDTH - 1) // WIDTH + run - 1) // run
    if schedule.gathers:
        row_blocks = expected
    else:
        row_blocks = tl.load(schedule.blocks)
    if tl.program_id(0) < row_blocks * column_blocks:
        index, column = split_tile(tl.program_id(0), row_blocks, column_blocks, group_m)
        if schedule.gathers:
            expert = index * schedule.experts // tl.maximum(expected, schedule.experts)
        else:
            expert = tl.load(schedule.blocks + 4 * (1 + index))
        prefetch_tile(w, expert, column * run * WIDTH, sectors, TILE)
