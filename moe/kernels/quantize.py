"""Activations to fp8, with one scale for each row's group of channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.operands import Rows
from moe.kernels.launch import await_inputs, cdiv, launch
from moe.tiles.gpu import Gpu

_ELEMENTS = 2048  # a program


@triton.jit
def to_fp8(values: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Quantise each row of fp32 `values`; return the fp8 values and the rows' scales."""
    LARGEST: tl.constexpr = 448.0 if tl.float8e4nv == DTYPE else 240.0
    scales = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) * (1.0 / LARGEST)
    return (values * (1.0 / scales)[:, None]).to(DTYPE), scales


@triton.jit(do_not_specialize=["count"])
def _quantize_kernel(
    source,
    out: Rows,
    count: int,
    DEPTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    ACROSS: tl.constexpr = (DEPTH + out.group - 1) // out.group
    groups = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    depths = (groups % ACROSS * out.group)[:, None] + tl.arange(0, out.group)[None, :]
    offsets = (groups // ACROSS).to(tl.int64)[:, None] * DEPTH + depths
    mask = (groups < count)[:, None]
    if DEPTH % out.group != 0:
        mask = mask & (depths < DEPTH)
    values = tl.load(source + offsets, mask, 0.0).to(tl.float32)
    values, scales = to_fp8(values, out.data.dtype.element_ty)
    tl.store(out.data + offsets, values, mask)
    tl.store(out.scales + groups, scales, groups < count)


def fp8_rows(values: Tensor, group: int) -> Rows:
    """fp8 `values` [rows, depth] with room for their scales."""
    scales = values.new_empty(len(values), cdiv(values.shape[1], group), dtype=torch.float32)
    return Rows(values, scales, tl.constexpr(group))


def quantize_rows(source: Tensor, group: int, dtype: torch.dtype, gpu: Gpu) -> Rows:
    out = fp8_rows(torch.empty_like(source, dtype=dtype), group)
    count, groups = out.scales.numel(), _ELEMENTS // group
    args = (source, out, count, source.shape[1], groups)
    launch(_quantize_kernel, (cdiv(count, groups),), gpu, *args)
    return out
