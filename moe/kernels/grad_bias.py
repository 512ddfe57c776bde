"""A bias's gradient: the sum of each expert's rows."""

import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.launch import await_inputs, cdiv, launch, size
from moe.kernels.schedule import Call

_ROWS, _COLUMNS = 64, 64


@triton.jit
def _grad_bias_kernel(
    source,
    gates,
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
        if gates is not None:
            pairs = tl.load(order + rows, present, 0)
            rows = pairs // TOP_K
        mask = present[:, None] & (columns < width)[None, :]
        values = tl.load(source + rows[:, None].to(tl.int64) * width + columns[None, :], mask, 0.0)
        values = values.to(tl.float32)
        if gates is not None:
            values *= tl.load(gates + pairs, present, 0.0).to(tl.float32)[:, None]
        total += values
    tl.store(out + expert.to(tl.int64) * width + columns, tl.sum(total, 0), columns < width)


def bias_gradient(source: Tensor, gates: Tensor | None, bias: Tensor, call: Call) -> Tensor:
    """Sum sorted rows [T*k, N], or tokens [T, N] times their `gates`, into [E, N]."""
    out, plan = bias.new_empty(bias.shape), call.plan
    args = (source, gates, plan.order, plan.offsets, out, size(out.shape[1]), call.shape.top_k)
    grid = (cdiv(out.shape[1], _COLUMNS), len(out))
    launch(_grad_bias_kernel, grid, call.gpu, *args, _ROWS, _COLUMNS)
    return out
