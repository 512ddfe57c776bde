"""Which rows and columns a GEMM's program works on."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moe.kernels.sort import Plan
from moe.runtime.launch import size
from moe.tiles.gpu import Gpu
from moe.tiles.kinds.grouped import DIRECT_PAIRS
from moe.tiles.shape import Shape
from moe.tiles.tile import Tile

_DIRECT_PAIRS = tl.constexpr(DIRECT_PAIRS)


class PassContext(NamedTuple):
    """What all GEMMs of one pass share."""

    plan: Plan
    shape: Shape
    gpu: Gpu


class Schedule(NamedTuple):
    """Where a kernel finds its rows."""

    blocks: Any  # the plan's row blocks; None if the pairs are not sorted
    order: Any  # set if sorted rows are gathered from tokens
    ids: Any  # set if the pairs are not sorted
    pairs_per_source: Any  # a constant: k if the activations are tokens, else 1
    experts: Any
    gathers: Any  # a constant: this is the pass's first GEMM


@triton.jit
def split_tile(
    tile: tl.tensor, row_blocks: tl.tensor, column_blocks: tl.tensor, group_m: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row block and column block. `group_m` row blocks cross the columns together."""
    first = tile // (group_m * column_blocks) * group_m
    height = tl.minimum(row_blocks - first, group_m)
    within = tile - first * column_blocks
    return first + within % height, within // height


@triton.jit
def sorted_rows(schedule: Schedule, index: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    entry = schedule.blocks + 4 * (1 + index)
    expert, first = tl.load(entry), tl.load(entry + 1)
    rows = first + tl.arange(0, TILE.block_m)
    present = rows < tl.load(entry + 2)
    if schedule.order is None:
        sources = rows
    else:
        sources = tl.load(schedule.order + rows, present, 0) // schedule.pairs_per_source
    return expert, first, rows, sources, present


@triton.jit
def direct_rows(
    schedule: Schedule, pair: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The pairs that share `pair`'s expert, if it leads a block of them; else expert -1."""
    pairs = tl.arange(0, _DIRECT_PAIRS)
    expert = tl.load(schedule.ids + pair)
    same = tl.load(schedule.ids + pairs, pairs < count, -1) == expert
    before = tl.sum((same & (pairs < pair)).to(tl.int32))
    lanes = tl.cumsum(same.to(tl.int32), 0) - 1 - before
    mine = same[None, :] & (lanes[None, :] == tl.arange(0, TILE.block_m)[:, None])
    rows = tl.max(tl.where(mine, pairs[None, :], -1), 1)
    leads = (before % TILE.block_m == 0) & (expert >= 0) & (expert < schedule.experts)
    expert = tl.where(leads, expert, -1).to(tl.int32)
    return expert, pair, rows, rows // schedule.pairs_per_source, rows >= 0


def schedule_of(context: PassContext, tile: Tile, gathers: bool) -> Schedule:
    plan, first = context.plan, tl.constexpr(gathers)
    per_source = tl.constexpr(context.shape.top_k if gathers else 1)
    experts = size(context.shape.num_experts)
    if plan.blocks is None:
        return Schedule(None, None, plan.ids, per_source, experts, first)
    if gathers:
        return Schedule(plan.blocks[tile.block_m], plan.order, None, per_source, experts, first)
    return Schedule(plan.blocks[tile.block_m], None, None, per_source, None, first)
