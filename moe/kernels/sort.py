"""A stable counting sort of the pairs by expert, and the row blocks that each GEMM will take."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.overlap import admit_next, await_inputs
from moe.kernels.quantize import Quantizing, job_sizes, quantize_groups
from moe.runtime.launch import cdiv, launch, power_of_two
from moe.tiles.gpu import Gpu

# The warps for each number of pairs at which every expert's program reads all the ids at once.
_SCAN_WARPS = {64: 4, 512: 4, 1024: 8, 2048: 8, 4096: 8}
# One warp takes up to this many pairs, experts and activations to quantise. It needs no barriers.
_WARP_PAIRS, _WARP_BINS, _WARP_ACTIVATIONS = 64, 128, 512
_CHUNK, _CHUNK_WARPS = 512, 8
_MAX_SPANS = 128  # Every program reads all the spans' counts, so their number is bounded.


class Plan(NamedTuple):
    """Where each pair's row lies. If the pairs are not sorted, row and pair are one number."""

    ids: Tensor  # [T, k]
    order: Tensor | None = None  # [T*k]: the pair in each row; unset past the last expert's rows
    position: Tensor | None = None  # [T*k]: each pair's row, or -1 if its expert is not here
    offsets: Tensor | None = None  # [E + 1]: each expert's first row
    # By block_m: entries of four numbers. First (how many blocks, 0 for a kernel's work queue),
    # then (expert, first row, end of the expert) for each row block.
    blocks: dict[int, Tensor] | None = None


class _Outputs(NamedTuple):
    order: Any
    position: Any
    offsets: Any
    first_blocks: Any
    second_blocks: Any


@triton.jit
def _load_ids(ids, pairs: tl.tensor, end: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The pairs' experts; E for one that is held elsewhere or lies past `end`."""
    experts = tl.load(ids + pairs, pairs < end, -1)
    return tl.where((experts >= 0) & (experts < E), experts, E).to(tl.int32)


@triton.jit
def _histogram(experts: tl.tensor, E: tl.constexpr, BINS: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.where(experts < E, experts, 0), BINS, mask=experts < E)


@triton.jit
def _write_blocks(
    blocks,
    block_m: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    totals: tl.tensor,
    E: tl.constexpr,
) -> None:
    earlier = tl.arange(0, totals.shape[0]) < expert
    before = tl.sum(tl.where(earlier, tl.cdiv(totals, block_m), 0))
    count = tl.cdiv(end - first, block_m)
    if expert == E - 1:
        tl.store(blocks, before + count)
        tl.store(blocks + 1, 0)
    for start in range(0, count, 128):
        index = start + tl.arange(0, 128)
        entries = blocks + 4 * (1 + before + index)
        tl.store(entries, expert, index < count)
        tl.store(entries + 1, first + index * block_m, index < count)
        tl.store(entries + 2, end, index < count)


@triton.jit
def _describe_expert(
    out: _Outputs,
    first_m: tl.tensor,
    second_m: tl.tensor,
    expert: tl.tensor,
    totals: tl.tensor,
    E: tl.constexpr,
) -> tl.tensor:
    """Write the expert's offset and row blocks, from all experts' counts; return its first row."""
    bins = tl.arange(0, totals.shape[0])
    first = tl.sum(tl.where(bins < expert, totals, 0))
    end = tl.sum(tl.where(bins <= expert, totals, 0))
    tl.store(out.offsets + expert, first)
    if expert == E - 1:
        tl.store(out.offsets + E, end)
    _write_blocks(out.first_blocks, first_m, expert, first, end, totals, E)
    if second_m != first_m:
        _write_blocks(out.second_blocks, second_m, expert, first, end, totals, E)
    return first


@triton.jit(do_not_specialize=["count", "first_m", "second_m", "groups"])
def _scan_kernel(
    ids,
    out: _Outputs,
    count: int,
    first_m: int,
    second_m: int,
    job: Quantizing,
    groups: tl.tensor,
    E: tl.constexpr,
    BINS: tl.constexpr,
    SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program for each expert, one for the pairs that have none, and then those of the `job`."""
    admit_next(OVERLAP)  # The up GEMM prefetches while the router and this kernel run.
    await_inputs(OVERLAP)
    expert = tl.program_id(0)
    if groups is not None:  # Triton 3.6 cannot compare a tuple with None.
        if expert > E:
            quantize_groups(job, expert - E - 1, groups)
            return
    pairs = tl.arange(0, SIZE)
    experts = _load_ids(ids, pairs, count, E)
    if expert == E:
        tl.store(out.position + pairs, -1, (experts == E) & (pairs < count))
    else:
        first = _describe_expert(out, first_m, second_m, expert, _histogram(experts, E, BINS), E)
        mine = experts == expert
        rows = first + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(out.order + rows, pairs, mine)
        tl.store(out.position + pairs, rows, mine)


@triton.jit(do_not_specialize=["count", "span"])
def _count_kernel(
    ids,
    counts,
    count: int,
    span: int,
    E: tl.constexpr,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    begin = tl.program_id(0) * span
    totals = tl.zeros([BINS], tl.int32)
    for start in range(begin, tl.minimum(begin + span, count), CHUNK):
        totals += _histogram(_load_ids(ids, start + tl.arange(0, CHUNK), count, E), E, BINS)
    tl.store(counts + tl.program_id(0) * BINS + tl.arange(0, BINS), totals)


@triton.jit(do_not_specialize=["count", "span", "first_m", "second_m"])
def _place_kernel(
    ids,
    counts,
    out: _Outputs,
    count: int,
    span: int,
    first_m: int,
    second_m: int,
    E: tl.constexpr,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The first programs each place one span of pairs; the other E each describe one expert."""
    await_inputs(OVERLAP)
    program, spans = tl.program_id(0), tl.num_programs(0) - E
    STEP: tl.constexpr = (8192 + BINS - 1) // BINS
    everywhere = tl.zeros([STEP, BINS], tl.int32)
    earlier = tl.zeros([STEP, BINS], tl.int32)
    for first_span in range(0, spans, STEP):
        index = first_span + tl.arange(0, STEP)[:, None]
        found = tl.load(counts + index * BINS + tl.arange(0, BINS)[None, :], index < spans, 0)
        everywhere += found
        earlier += tl.where(index < program, found, 0)
    totals = tl.sum(everywhere, 0)
    if program >= spans:
        _describe_expert(out, first_m, second_m, program - spans, totals, E)
    else:
        free = tl.cumsum(totals, 0) - totals + tl.sum(earlier, 0)  # each expert's next row
        lanes = tl.arange(0, CHUNK)
        for start in range(program * span, tl.minimum(program * span + span, count), CHUNK):
            experts = _load_ids(ids, start + lanes, count, E)
            here = _histogram(experts, E, BINS)
            keys = tl.sort(experts * CHUNK + lanes)
            experts, pairs = keys // CHUNK, start + keys % CHUNK
            shift = free - (tl.cumsum(here, 0) - here)
            rows = lanes + tl.gather(shift, tl.minimum(experts, E - 1), 0)
            tl.store(out.order + rows, pairs, experts < E)
            tl.store(out.position + pairs, tl.where(experts < E, rows, -1), pairs < count)
            free += here


def most_blocks(pairs: int, experts: int, block_m: int) -> int:
    """The number of row blocks that no routing can pass."""
    return min(pairs, pairs // block_m + experts)


def sorts_in_one_launch(ids: Tensor) -> bool:
    return ids.numel() <= max(_SCAN_WARPS)


def sort_by_expert(
    ids: Tensor, experts: int, first_m: int, second_m: int, gpu: Gpu, job: Quantizing | None = None
) -> Plan:
    """Plan two GEMMs over contiguous `ids` [T, k], with blocks of `first_m` and `second_m` rows.

    If it `sorts_in_one_launch`, that launch can also run a quantising `job`.
    """
    count = ids.numel()
    lengths = [4 * (1 + most_blocks(count, experts, block_m)) for block_m in (first_m, second_m)]
    lengths = [4 * cdiv(length, 4) for length in (count, count, experts + 1)] + lengths
    out = _Outputs(*ids.new_empty(sum(lengths), dtype=torch.int32).split_with_sizes(lengths))
    bins = max(power_of_two(experts), 32)
    if sorts_in_one_launch(ids):
        scanned = next(size for size in _SCAN_WARPS if size >= count)
        warps, job = _fit_scan(scanned, bins, job)
        groups, programs = (None, 0) if job is None else job_sizes(job)
        args = (ids, out, count, first_m, second_m, job, groups, experts, bins, scanned)
        launch(_scan_kernel, (experts + 1 + programs,), gpu, *args, num_warps=warps)
    else:
        span = _CHUNK * cdiv(count, _CHUNK * _MAX_SPANS)
        spans = cdiv(count, span)
        counts = ids.new_empty(spans, bins, dtype=torch.int32)
        sizes = (experts, bins, _CHUNK)
        launch(
            _count_kernel, (spans,), gpu, ids, counts, count, span, *sizes, num_warps=_CHUNK_WARPS
        )
        placing = (ids, counts, out, count, span, first_m, second_m, *sizes)
        launch(_place_kernel, (spans + experts,), gpu, *placing, num_warps=_CHUNK_WARPS)
    blocks = {second_m: out.second_blocks, first_m: out.first_blocks}
    return Plan(ids, out.order, out.position, out.offsets, blocks)


def _fit_scan(pairs: int, bins: int, job: Quantizing | None) -> tuple[int, Quantizing | None]:
    """The scanning kernel's warps, and the job in shares that suit them."""
    group = 1 if job is None else job.out.group.value
    if pairs > _WARP_PAIRS or bins > _WARP_BINS or group > _WARP_ACTIVATIONS:
        return _SCAN_WARPS[pairs], job
    return 1, job and job._replace(groups=tl.constexpr(_WARP_ACTIVATIONS // group))


def sort_thresholds(top_k: int) -> list[int]:
    """Token counts that between them reach every kernel of the sort."""
    return [1] + [size // top_k + 1 for size in _SCAN_WARPS]
