"""Activations to fp8, with one scale for each row's group of channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.base import WHOLE_ROW
from moe.formats.device.operands import Rows
from moe.formats.device.quads import in_lane_order
from moe.formats.scale_checks import LARGEST_INPUT_SCALE, LEAST_INPUT_SCALE
from moe.kernels.overlap import admit_next, await_inputs
from moe.runtime.launch import cdiv, launch, power_of_two
from moe.tiles.gpu import Gpu

_ELEMENTS = 2048  # a program
_LEAST_STATIC, _LARGEST_STATIC = tl.constexpr(LEAST_INPUT_SCALE), tl.constexpr(LARGEST_INPUT_SCALE)


@triton.constexpr_function
def _largest(dtype: tl.dtype) -> float:
    return 448.0 if dtype == tl.float8e4nv else 240.0


@triton.jit
def to_fp8(values: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Quantise each row of fp32 `values`; return the fp8 values and the rows' scales."""
    scales = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) * (1.0 / _largest(DTYPE))
    return (values * (1.0 / scales)[:, None]).to(DTYPE), scales


@triton.jit
def _to_static_fp8(
    values: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `to_fp8`, under one `scale`. If calibration left that unset, each row gets its own."""
    if (scale > _LEAST_STATIC) & (scale < _LARGEST_STATIC):
        scaled = values * (1.0 / scale)
        # The clamp would turn NaN and infinity into a bound. Their product with 0 is NaN.
        codes = (tl.clamp(scaled, -_largest(DTYPE), _largest(DTYPE)) + scaled * 0.0).to(DTYPE)
        scales = tl.zeros((values.shape[0],), tl.float32) + scale
    else:
        codes, scales = to_fp8(values, DTYPE)
    return codes, scales


@triton.jit(do_not_specialize=["count"])
def _quantize_kernel(
    source,
    static_scale,
    out: Rows,
    count: int,
    DEPTH: tl.constexpr,
    GROUPS: tl.constexpr,
    STATIC_FACTOR: tl.constexpr,
    BY_LANE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    admit_next(OVERLAP)  # The GEMM that follows can prefetch during this kernel and the last.
    await_inputs(OVERLAP)
    ACROSS: tl.constexpr = (DEPTH + out.group - 1) // out.group
    groups = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    depths = (groups % ACROSS * out.group)[:, None] + tl.arange(0, out.group)[None, :]
    offsets = (groups // ACROSS).to(tl.int64)[:, None] * DEPTH + depths
    mask = (groups < count)[:, None]
    if DEPTH % out.group != 0:
        mask = mask & (depths < DEPTH)
    values = tl.load(source + offsets, mask, 0.0).to(tl.float32)
    DTYPE: tl.constexpr = out.data.dtype.element_ty
    if static_scale is None:
        values, scales = to_fp8(values, DTYPE)
    else:
        values, scales = _to_static_fp8(values, tl.load(static_scale) * STATIC_FACTOR, DTYPE)
    if BY_LANE:
        places = groups.to(tl.int64)[:, None] * out.group + tl.arange(0, out.group)[None, :]
        tl.store(out.data + places, in_lane_order(values), (groups < count)[:, None])
    else:
        tl.store(out.data + offsets, values, mask)
    tl.store(out.scales + groups, scales, groups < count)


def fp8_rows(values: Tensor, group: int) -> Rows:
    """fp8 `values` [rows, depth] with room for their scales."""
    scales = values.new_empty(len(values), cdiv(values.shape[1], group), dtype=torch.float32)
    return Rows(values, scales, tl.constexpr(group))


def quantize_rows(
    source: Tensor,
    group: int,
    dtype: torch.dtype,
    gpu: Gpu,
    static_scale: Tensor | None = None,
    static_factor: int = 1,
    by_lane: bool = False,
) -> Rows:
    """Scales are measured, unless `static_scale` times `static_factor` stands in for them all.

    With `by_lane`, each group is stored `in_lane_order`, and zeros fill a row's last group.
    """
    (rows, depth), per_token = source.shape, group == WHOLE_ROW
    group = power_of_two(depth) if per_token else group
    width = cdiv(depth, group) * group if by_lane else depth
    out = fp8_rows(source.new_empty(rows, width, dtype=dtype), group)
    if per_token:
        out = out._replace(per_token=tl.constexpr(True))
    count, groups = out.scales.numel(), cdiv(_ELEMENTS, group)
    args = (source, static_scale, out, count, depth, groups, static_factor, by_lane)
    launch(
        _quantize_kernel, (cdiv(count, groups),), gpu, *args, num_warps=4 if group <= 4096 else 16
    )
    return out
