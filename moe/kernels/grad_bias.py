"""A bias's gradient: the sum of each expert's rows."""

import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.overlap import await_inputs
from moe.kernels.schedule import PassContext
from moe.runtime.launch import cdiv, launch, size

_ROWS, _COLUMNS = 64, 64


@triton.jit
def _grad_bias_kernel(
    source,
    topk_weights,
    order,
    offsets,
    out,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    expert = tl.program_id(1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    end = tl.load(offsets + expert + 1)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(tl.load(offsets + expert), end, ROWS):
        rows = start + tl.arange(0, ROWS)
        present = rows < end
        if topk_weights is not None:
            pairs = tl.load(order + rows, present, 0)
            rows = pairs // TOP_K
        mask = present[:, None] & (columns < width)[None, :]
        values = tl.load(source + rows[:, None].to(tl.int64) * width + columns[None, :], mask, 0.0)
        values = values.to(tl.float32)
        if topk_weights is not None:
            values *= tl.load(topk_weights + pairs, present, 0.0).to(tl.float32)[:, None]
        total += values
    tl.store(out + expert.to(tl.int64) * width + columns, tl.sum(total, 0), columns < width)


def bias_gradient(
    source: Tensor, topk_weights: Tensor | None, bias: Tensor, context: PassContext
) -> Tensor:
    """Sum sorted rows [T*k, N], or tokens [T, N] times their `topk_weights`, into [E, N]."""
    out, plan = bias.new_empty(bias.shape), context.plan
    args = (
        source,
        topk_weights,
        plan.order,
        plan.offsets,
        out,
        size(out.shape[1]),
        context.shape.top_k,
    )
    grid = (cdiv(out.shape[1], _COLUMNS), len(out))
    launch(_grad_bias_kernel, grid, context.gpu, *args, _ROWS, _COLUMNS)
    return out
