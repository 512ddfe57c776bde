"""The portable expert GEMM: one main loop for every format, ended by the caller's epilogue.

An epilogue is a named tuple of kernel arguments whose `write` field is a device function
`write(epilogue, acc, w, block, TILE)`, with `acc` [block_m, block_n] in fp32.
"""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe.formats.device.operands import Block, Matrix, Rows, weight_rows
from moe.formats.device.scaled import scale_outputs
from moe.formats.registry import FORMATS
from moe.kernels.overlap import await_inputs
from moe.kernels.prefetch import prefetch_sizes, prefetch_sorted, prefetch_tile
from moe.kernels.schedule import (
    PassContext,
    Schedule,
    direct_rows,
    schedule_of,
    sorted_rows,
    split_tile,
)
from moe.kernels.sort import most_blocks
from moe.runtime.launch import cdiv, constants, launch
from moe.tiles.gpu import INTERPRETER
from moe.tiles.tile import Tile


@triton.jit
def add_bias(
    values: tl.tensor, w: Matrix, expert: tl.tensor, rows: tl.tensor, present: tl.tensor
) -> tl.tensor:
    """Add the bias of weight `rows`, which broadcast against `values`."""
    if w.bias is not None:
        bias = w.bias + expert.to(tl.int64) * w.parts * w.columns
        values += tl.load(bias + rows, present, 0.0).to(tl.float32)
    return values


@triton.jit
def _compute(a: Rows, w: Matrix, block: Block, epilogue: tl.tuple, TILE: tl.constexpr) -> None:
    if TILE.swap:
        acc = tl.zeros([TILE.block_n, TILE.block_m], tl.float32)
    else:
        acc = tl.zeros([TILE.block_m, TILE.block_n], tl.float32)
    # A flattened tile is specialised from its outer loop, so that its epilogue overlaps too.
    SPECIALIZE: tl.constexpr = TILE.specialize and not TILE.flatten
    for k in tl.range(0, w.depth, TILE.block_k, warp_specialize=SPECIALIZE):
        acc = w.step(acc, a, w, block, k, TILE)
    acc = scale_outputs(acc, a, w, block, TILE)
    if TILE.swap:
        acc = acc.T
    rows, present = weight_rows(w, block.column, TILE)
    acc = add_bias(acc, w, block.expert, rows[None, :], present[None, :])
    epilogue.write(epilogue, acc, w, block, TILE)


@triton.jit(do_not_specialize=["count", "group_m", "expected", "early", "sectors"])
def _grouped_kernel(
    a: Rows,
    w: Matrix,
    a_descriptor: tl.tensor_descriptor,
    w_descriptor: tl.tensor_descriptor,
    schedule: Schedule,
    epilogue: tl.tuple,
    count: int,
    group_m: int,
    expected: int,
    early: int,
    sectors: int,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = TILE.block_n // w.parts
    column_blocks = (w.columns + WIDTH - 1) // WIDTH
    if schedule.blocks is None:
        if schedule.gathers:
            await_inputs(OVERLAP)
        tile = tl.program_id(0)
        expert, first, rows, sources, present = direct_rows(
            schedule, tile // column_blocks, count, TILE
        )
        column = tile % column_blocks * WIDTH
        if not schedule.gathers:
            if OVERLAP:
                if (expert >= 0) & (tile < early):
                    prefetch_tile(w, expert, column, sectors, TILE)
            await_inputs(OVERLAP)
        if expert >= 0:
            block = Block(a_descriptor, w_descriptor, expert, first, rows, sources, present, column)
            _compute(a, w, block, epilogue, TILE)
    else:
        SPECIALIZE: tl.constexpr = TILE.specialize and TILE.flatten
        if OVERLAP and not SPECIALIZE:  # There the prefetch's values would be spilled.
            if tl.program_id(0) < early:
                prefetch_sorted(w, schedule, expected, group_m, sectors, TILE)
        await_inputs(OVERLAP)
        row_blocks = tl.load(schedule.blocks)
        programs = tl.num_programs(0)
        for tile in tl.range(
            tl.program_id(0),
            row_blocks * column_blocks,
            programs,
            flatten=TILE.flatten,
            warp_specialize=SPECIALIZE,
        ):
            index, column = split_tile(tile, row_blocks, column_blocks, group_m)
            expert, first, rows, sources, present = sorted_rows(schedule, index, TILE)
            column *= WIDTH
            block = Block(a_descriptor, w_descriptor, expert, first, rows, sources, present, column)
            _compute(a, w, block, epilogue, TILE)


@triton.jit
def store_block(
    out, values: tl.tensor, block: Block, columns: tl.tensor, width: tl.tensor, stride: tl.tensor
) -> None:
    """Write `values` to the block's rows of `out`, in the `columns` below `width`."""
    mask = block.present[:, None] & (columns < width)[None, :]
    tl.store(out + block.rows[:, None].to(tl.int64) * stride + columns[None, :], values, mask)


def grouped_matmul(
    a: Rows, w: Matrix, epilogue: Any, context: PassContext, tile: Tile, gathers: bool
) -> None:
    """Multiply each expert's rows of `a`, or its tokens if `gathers`, by its weights."""
    count, shape = context.plan.ids.numel(), context.shape
    column_blocks = cdiv(int(w.columns), tile.block_n // w.parts.value)
    if not tile.sorts:
        programs = count * column_blocks
    elif tile.persistent:
        programs = context.gpu.multiprocessors * tile.persistent
    else:  # Enough for the share of the pairs that is expected here; programs loop over any more.
        expected = min(count, count * shape.num_experts * 5 // (shape.total_experts * 4) + 8)
        programs = most_blocks(expected, shape.num_experts, tile.block_m) * column_blocks
    a_descriptor, w_descriptor = _descriptors(a, w, context, tile, gathers)
    if tile.specialize and (a_descriptor is None or w_descriptor is None):
        return grouped_matmul(a, w, epilogue, context, replace(tile, specialize=False), gathers)
    if tile.specialize and tile.flatten:  # The multiplying warp has no register to spare for sizes.
        w = w._replace(columns=tl.constexpr(int(w.columns)), depth=tl.constexpr(int(w.depth)))
    args = (a, w, a_descriptor, w_descriptor, schedule_of(context, tile, gathers), epilogue)
    launch(
        _grouped_kernel,
        (programs,),
        context.gpu,
        *args,
        count,
        tile.group_m,
        *prefetch_sizes(w, context, tile, gathers),
        constants(tile),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


def _descriptors(
    a: Rows, w: Matrix, context: PassContext, tile: Tile, gathers: bool
) -> tuple[TensorDescriptor | None, TensorDescriptor | None]:
    """Of the activations and of the weights, where the tile wants them and they can be had."""
    gpu, rows, weights = context.gpu, None, None
    if not tile.tma or not gpu.has_tma:
        return None, None
    if tile.specialize:  # Its loading warp takes descriptor loads only, so TMA also gathers.
        wanted = gpu.has_tensor_memory or gpu == INTERPRETER
    else:
        wanted = tile.sorts and not gathers and not tile.swap
    if wanted and _rows_are_aligned(a.data):
        rows = TensorDescriptor.from_tensor(a.data, [1 if gathers else tile.block_m, tile.block_k])
    if FORMATS[context.shape.format].packing is None:
        weights = _weight_descriptor(w, tile)
    return rows, weights


def _rows_are_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0 and tensor.shape[-1] * tensor.element_size() % 16 == 0


def _weight_descriptor(w: Matrix, tile: Tile) -> TensorDescriptor | None:
    """None where the layout allows no descriptor; pointers then give the same numbers."""
    stored = w.data.transpose(1, 2) if w.transposed.value else w.data
    if not stored.is_contiguous() or not _rows_are_aligned(stored):
        return None
    (experts, rows, depth), parts = stored.shape, w.parts.value
    if w.transposed.value and parts == 2:
        return None
    step = tile.block_k // w.packing.value
    if step * stored.element_size() < 16:
        return None
    block = [1, step, tile.block_n] if w.transposed.value else [parts, tile.block_n // parts, step]
    shape = [experts * parts, rows // parts, depth]
    return TensorDescriptor(stored, shape, [rows // parts * depth, depth, 1], block)
