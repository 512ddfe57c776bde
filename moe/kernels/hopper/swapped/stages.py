"""What a stage of the ring holds beside the activations, and the producer that fills it.

A consumer takes two slabs of 64 weight rows: gate and up, or two neighbours.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from moe.formats.device.operands import Matrix, Rows
from moe.kernels.hopper import pipeline
from moe.kernels.hopper.compat import copy_async, tma_load
from moe.kernels.hopper.descriptors import load_rows
from moe.kernels.hopper.matmul import row_sources
from moe.kernels.hopper.pipeline import Ring
from moe.kernels.schedule import Schedule, split_tile

SLAB = gl.constexpr(64)
PIECE = gl.constexpr(64)  # This much of K is dequantised at a time.


class Table(NamedTuple):
    """Scales or zero points by group. They are copied in aligned words, whatever their type."""

    words: Any
    # Constants.
    stored: Any  # The type of the scales or zero points.
    rows: Any  # The weight rows that share a line of the stage: SLAB, or 1.
    capacity: Any  # How many of them fill a word.
    taken: Any  # How many of them each copied word is sure to bring.
    copies: Any  # The words that are copied for each row and step.
    together: Any  # How many of those words one aligned instruction can copy.


class Storage(NamedTuple):
    """How the weights are stored. All but the tables are constants."""

    scales: Any  # a Table, or None if they cover whole rows
    zeros: Any
    group: Any  # The K under one scale or zero point.
    bits: Any
    widen: Any  # `Pairs.widen`, or `Quads.unpack` on fp8; None if `wgmma` reads them as stored
    gain: Any  # This and the following field also come from the format's `Pairs` or `Quads`.
    by_lane: Any
    by_quad: Any  # The lanes of a quad share the work of converting scales.
    early: Any  # Each piece is loaded before the other slab's product starts, to hide the wait.
    piece: Any  # the K that is unpacked at a time: PIECE, or the fp8 activations' group
    chained: Any  # The totals change units from piece to piece, as `chained.py` describes.
    last_depth: Any  # The K of a last step that is short by whole pieces; else 0.
    copies: Any  # The producer's threads copy something themselves, beside TMA.


class Extras(NamedTuple):
    """The ring's further buffers. `Ring.b` has a row's first power of two of words."""

    rest: Any  # The remaining words of each row.
    scales: Any
    zeros: Any
    token_scales: Any  # The fp8 activations' scales, in one line for each piece.


@gluon.jit
def weight_row(w: Matrix, column: gl.tensor, line: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """The weight row behind a `line` of a stage, which holds the gate rows first."""
    WIDTH: gl.constexpr = TILE.block_n // w.parts
    return column + line % WIDTH + line // WIDTH * w.columns


@gluon.constexpr_function
def _table_layout(copies: int, together: int) -> gl.BlockedLayout:
    """A row's words go to neighbouring threads, so that one request fetches their sector."""
    across = min(copies // together, 32)
    return gl.BlockedLayout([1, together], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def _copy_table(
    table: Table,
    buffer: gl.shared_memory_descriptor,
    w: Matrix,
    expert: gl.tensor,
    column: gl.tensor,
    group: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = _table_layout(table.copies, table.together)
    lines = gl.arange(0, buffer.shape[0], gl.SliceLayout(1, LAYOUT))[:, None] * table.rows
    places = gl.arange(0, table.copies, gl.SliceLayout(0, LAYOUT))[None, :] * table.taken
    rows = weight_row(w, column, lines, TILE)
    count = w.parts * w.columns
    if w.block_rows > 1:  # Each line gets a copy of its block's scale.
        rows //= w.block_rows
        count = (count + w.block_rows - 1) // w.block_rows
    words = table.words + expert.to(gl.int64) * (count * w.groups // table.capacity)
    if table.copies * table.taken % table.capacity == 0:  # Only a scalar changes with the step.
        words += group // table.capacity
        words += (rows * w.groups + places).to(gl.uint32) // table.capacity
    else:
        words += (rows * w.groups + places + group).to(gl.uint32) // table.capacity
    mask = rows < count
    if not w.even_depth:
        mask = gl.max_constancy(mask & (places < w.groups - group), [1, table.together])
    words = gl.multiple_of(words, [4, 4 * table.together])
    copy_async(buffer, gl.max_contiguous(words, [1, table.together]), mask)


@gluon.jit
def _copy_token_scales(
    a: Rows,
    w: Matrix,
    lines: gl.shared_memory_descriptor,
    stage: gl.tensor,
    sources: gl.tensor,
    k: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    PIECES: gl.constexpr = TILE.block_k // a.group
    groups = (w.depth + a.group - 1) // a.group
    for piece in gl.static_range(PIECES):
        group = k * PIECES + piece
        mask = (sources >= 0) & (group < groups)
        copy_async(lines.index(stage * PIECES + piece), a.scales + (sources * groups + group), mask)


@gluon.jit
def produce(
    a: Rows,
    w: Matrix,
    storage: Storage,
    a_descriptor: tma.tensor_descriptor,
    w_descriptor: tma.tensor_descriptor,
    rest_descriptor: tma.tensor_descriptor,
    schedule: Schedule,
    ring: Ring,
    extras: Extras,
    group_m: gl.tensor,
    run: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    """The queue's atomic is slow, so each draw from it takes a `run` of tiles on the same rows."""
    A_BITS: gl.constexpr = ring.a.dtype.primitive_bitwidth
    GATHER: gl.constexpr = pipeline.gather_layout(128, A_BITS)
    LINE: gl.constexpr = 128 * 8 // A_BITS  # The activations that are gathered together.
    COPIES: gl.constexpr = storage.copies
    WIDTH: gl.constexpr = TILE.block_n // w.parts
    BITS: gl.constexpr = TILE.block_n * (storage.bits + storage.bits % 2) + (
        0 if a_descriptor is None else TILE.block_m * A_BITS
    )
    STEP: gl.constexpr = TILE.block_k * storage.bits // w_descriptor.dtype.primitive_bitwidth
    row_blocks, runs = gl.load(schedule.blocks), gl.cdiv((w.columns + WIDTH - 1) // WIDTH, run)
    tile, step = gl.program_id(0), 0
    while tile < row_blocks * runs:
        index, start = split_tile(tile, row_blocks, runs, group_m)
        entry = schedule.blocks + 4 * (1 + index)
        expert, first, end = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        if a_descriptor is None:
            lanes = gl.arange(0, TILE.block_m, gl.SliceLayout(1, GATHER))
            stride = w.depth if a.scales is None else (w.depth + LINE - 1) // LINE * LINE
            starts = (row_sources(schedule, first, end, lanes) * stride)[:, None]
            depths = gl.arange(0, TILE.block_k, gl.SliceLayout(0, GATHER))[None, :]
            offsets, pieces = starts + depths % LINE, depths // LINE * LINE
            # Without this, LLVM takes the sum apart and works it out again for every copy.
            offsets = gl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=r,r", [offsets], gl.int32, True, 1
            )
            offsets = gl.max_contiguous(gl.multiple_of(offsets, [1, LINE // 8]), [1, LINE // 8])
        if a.scales is not None:
            scale_lanes = gl.arange(0, TILE.block_m, pipeline.line_layout(4))
            sources = row_sources(schedule, first, end, scale_lanes)
        start *= run * WIDTH
        for column in range(start, gl.minimum(start + run * WIDTH, w.columns), WIDTH):
            pipeline.post_job(ring, step, (expert, first, end, column))
            for k in range(0, (w.depth + TILE.block_k - 1) // TILE.block_k):
                stage = pipeline.await_empty(ring, step)
                arrived = ring.full.index(stage)
                mbarrier.expect(arrived, BITS * TILE.block_k // 8)
                tma_load(
                    w_descriptor, [expert * w.parts, column, k * STEP], arrived, ring.b.index(stage)
                )
                if rest_descriptor is not None:
                    corner = [expert * w.parts, column, k * STEP + ring.b.shape[3]]
                    tma_load(rest_descriptor, corner, arrived, extras.rest.index(stage))
                depth = k * TILE.block_k
                if a_descriptor is None:
                    mask = starts >= 0
                    if not w.even_depth:
                        mask = mask & (pieces < w.depth - depth)
                    copy_async(ring.a.index(stage), a.data + depth + offsets + pieces, mask)
                else:
                    load_rows(a_descriptor, first, end, depth, arrived, ring.a.index(stage))
                group = depth // storage.group
                if storage.scales is not None:
                    scales = extras.scales.index(stage)
                    _copy_table(storage.scales, scales, w, expert, column, group, TILE)
                if storage.zeros is not None:
                    zeros = extras.zeros.index(stage)
                    _copy_table(storage.zeros, zeros, w, expert, column, group, TILE)
                if a.scales is not None:
                    _copy_token_scales(a, w, extras.token_scales, stage, sources, k, TILE)
                if COPIES:
                    async_copy.mbarrier_arrive(arrived, increment_count=False)
                step += 1
        tile = pipeline.next_tile(schedule.blocks + 1, row_blocks * runs)
    pipeline.post_end(ring, step, COPIES)
