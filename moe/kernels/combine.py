"""Sum each token's expert rows, in slot order, so that the result repeats bit for bit."""

import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.overlap import await_inputs
from moe.kernels.sort import Plan
from moe.runtime.launch import cdiv, launch, size
from moe.tiles.gpu import Gpu

_COLUMNS = 1024
_REGISTERS = 128  # Left alone, ptxas keeps to 32, and so waits for the rows in several turns.


@triton.jit
def _combine_kernel(
    rows,
    ids,
    position,
    topk_weights,
    out,
    width: tl.tensor,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    column_blocks = tl.cdiv(width, COLUMNS)
    # Last token first: its rows are the last that each expert wrote, and the likeliest in L2.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    token = program // column_blocks
    columns = program % column_blocks * COLUMNS + tl.arange(0, COLUMNS)
    # The routing and the plan were complete before the last GEMM let this kernel start.
    places, gates = (), ()
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        if position is None:
            expert = tl.load(ids + pair)
            row = tl.where((expert >= 0) & (expert < E), pair, -1)
        else:
            row = tl.load(position + pair)
        places += (row,)  # type: ignore[assignment]
        if topk_weights is not None:  # The weight of an absent expert may be anything, even NaN.
            gate = tl.load(topk_weights + pair).to(tl.float32)
            gates += (tl.where(row >= 0, gate, 0.0),)  # type: ignore[assignment]
    await_inputs(OVERLAP)
    total = tl.zeros([COLUMNS], tl.float32)
    for slot in tl.static_range(TOP_K):
        start = rows + places[slot].to(tl.int64) * width
        values = tl.load(start + columns, (columns < width) & (places[slot] >= 0), 0.0)
        if topk_weights is None:
            total += values.to(tl.float32)
        else:
            total += values.to(tl.float32) * gates[slot]
    tl.store(out + token.to(tl.int64) * width + columns, total, columns < width)


def combine(
    rows: Tensor,
    topk_weights: Tensor | None,
    plan: Plan,
    experts: int,
    gpu: Gpu,
    out: Tensor | None = None,
) -> Tensor:
    """[T*k, H] -> [T, H], weighted by `topk_weights` [T, k] if given."""
    (tokens, top_k), width = plan.ids.shape, rows.shape[1]
    out = rows.new_empty(tokens, width) if out is None else out
    args = (rows, plan.ids, plan.position, topk_weights, out, size(width), experts, top_k, _COLUMNS)
    options = {"maxnreg": _REGISTERS} if gpu.capability else {}
    launch(_combine_kernel, (tokens * cdiv(width, _COLUMNS),), gpu, *args, **options)
    return out
