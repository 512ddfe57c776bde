"""Descriptors and the launch."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from moe.formats.base import Format, Pairs
from moe.formats.device.operands import Matrix, Rows
from moe.formats.registry import FORMATS
from moe.kernels.hopper.descriptors import by_part, ragged
from moe.kernels.hopper.swapped.matmul import swapped_kernel
from moe.kernels.hopper.swapped.stages import PIECE, SLAB, Storage, Table
from moe.kernels.prefetch import prefetch_sizes
from moe.kernels.schedule import PassContext, schedule_of
from moe.runtime.launch import cdiv, constants, launch
from moe.tiles.counts import chains_scales, expected_blocks
from moe.tiles.kinds import hopper_swap
from moe.tiles.tile import Tile

_WHOLE_ROW = 2**30  # This group size stands for a whole row.
_RUN_DEPTH = 2048  # The tiles of a run have this much K together, to hide drawing the next.
_LEAST_DRAWS = 6  # Each program draws this many runs, so that all end at about one time.
_TYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.uint8: tl.uint8,
    torch.int8: tl.int8,
}


def multiply(
    a: Rows,
    w: Matrix,
    out: Tensor,
    saved: tuple[Tensor | None, Tensor | None],
    activate: Any,
    context: PassContext,
    tile: Tile,
) -> None:
    """The up GEMM, which gathers, if there is a function to `activate` with; else the down GEMM."""
    gathers, (plan, shape, gpu) = activate is not None, context
    name, format = "up" if gathers else "down", FORMATS[shape.format]
    budget = hopper_swap.budget(name, tile, shape, gpu)
    programs = gpu.multiprocessors * tile.kind.resident(name, tile, shape, gpu)
    column_blocks = cdiv(int(w.columns), tile.block_n // w.parts.value)
    tiles = expected_blocks(shape, len(plan.ids), tile.block_m) * column_blocks
    longest = max(min(_RUN_DEPTH // int(w.depth), int(tiles / programs / _LEAST_DRAWS)), 1)
    piece, storage = (tile.block_m, SLAB.value), _storage(a, w, format, tile, gathers, budget.roomy)
    launch(
        swapped_kernel,
        (programs,),
        gpu,
        a,
        w,
        storage,
        None if gathers else ragged(a.data, tile.block_m, tile.block_k),
        *_slabs(w, storage, tile),
        schedule_of(context, tile, gathers),
        ragged(out, *piece),
        *(half if half is None else ragged(half, *piece) for half in saved),
        tile.group_m,
        cdiv(column_blocks, cdiv(column_blocks, longest)),
        *prefetch_sizes(w, context, tile, gathers),
        activate,
        budget.buffers,
        hopper_swap.heights(tile.block_m),
        budget.consumer_registers,
        budget.producer_registers,
        constants(tile),
        maxnreg=budget.registers,
    )


def _slabs(w: Matrix, storage: Storage, tile: Tile) -> tuple[Any, Any]:
    """Descriptors for a step's first power of two of words, and for the rest if there is any.

    Seven bits a weight would need three, so such a step also loads the start of the next one.
    """
    parts, bits = w.parts.value, storage.bits.value
    if storage.widen is None:
        return by_part(w.data, parts, tile.block_n, tile.block_k), None
    words, step = w.data.view(torch.int32), tile.block_k * (bits + bits % 2) // 32
    first = 1 << step.bit_length() - 1
    rest = by_part(words, parts, tile.block_n, step - first) if step > first else None
    return by_part(words, parts, tile.block_n, first), rest


def _storage(a: Rows, w: Matrix, format: Format, tile: Tile, gathers: bool, early: bool) -> Storage:
    group, piece = w.block_depth.value or _WHOLE_ROW, PIECE.value
    unpack, gain, by_lane = format.pairs or Pairs(None, 1.0)
    if a.scales is not None:
        assert format.fp8 is not None and format.fp8.quads is not None
        unpack, by_lane, piece = format.fp8.quads.unpack, format.fp8.quads.by_lane, a.group.value
    # A piece of zeros costs little unless the weights are quantised.
    last_depth = cdiv(int(w.depth), piece) * piece % tile.block_k * (format.bits < 16)
    slab_shares = hopper_swap.slab_shares_scale(w.block_rows.value, int(w.columns))

    def table(tensor: Tensor | None) -> Table | None:
        if tensor is None:
            return None
        words = hopper_swap.table_words(tile, group, tensor.shape[2], tensor.element_size())
        fixed = _TYPES[tensor.dtype], SLAB.value if slab_shares else 1, *words
        return Table(tensor.view(-1).view(torch.int32), *map(tl.constexpr, fixed))

    scales = table(w.scales if w.block_depth.value else None)
    by_quad = (
        scales is not None
        and a.data.dtype == torch.bfloat16
        and scales.capacity == 4
        and scales.taken >= 2
        and PIECE.value <= 4 * group <= min(tile.block_k, 2 * PIECE.value)
    )
    return Storage(
        scales,
        table(w.zeros),
        tl.constexpr(group),
        tl.constexpr(format.bits),
        unpack,
        tl.constexpr(gain),
        tl.constexpr(by_lane),
        tl.constexpr(bool(by_quad)),
        tl.constexpr(early),
        tl.constexpr(piece),
        tl.constexpr(chains_scales(tile, format)),
        tl.constexpr(last_depth),
        tl.constexpr(gathers or any(it is not None for it in (a.scales, scales, w.zeros))),
    )
