"""Activations to fp8, with one scale for each row's group of channels."""

from typing import Any, NamedTuple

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

_ELEMENTS = 2048  # A program quantises this many activations.
# In a chain, a scale is at least this share of the largest in its row, so no total can overflow.
LEAST_RATIO = tl.constexpr(2.0**-30)
_LEAST_SHARING = tl.constexpr(2.0**-9)  # e4m3 has another 5 binades of normal numbers under it.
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


@triton.jit
def _to_chained_fp8(
    values: tl.tensor, ACROSS: tl.constexpr, PLACES: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `to_fp8`, for tokens of ACROSS groups that take PLACES rows of `values` each.

    In place of the scales it gives each one over its token's next, and the last one as it is.
    e4m3 is a floating-point type, so a group keeps its precision under a scale that is somewhat too
    large. Only those far under their token's largest therefore take a scale of their own, and
    all ratios of a token that has such a group are negated.
    """
    sizes = tl.max(tl.abs(values), 1).reshape(values.shape[0] // PLACES, PLACES)
    peak = tl.maximum(tl.max(sizes, 1, keep_dims=True), 1e-30)
    own = tl.maximum(sizes, tl.maximum(peak * LEAST_RATIO, 1e-30))
    shares = (sizes >= peak * _LEAST_SHARING) | (sizes == 0.0)
    scales = tl.where(shares, peak, own) * (1.0 / _largest(DTYPE))
    after = tl.arange(0, PLACES)[None, :].broadcast_to(scales.shape) + 1
    following = tl.where(after < ACROSS, tl.gather(scales, after % PLACES, 1), 1.0)
    signs = tl.min(tl.where(shares, 1.0, -1.0), 1, keep_dims=True)
    ratios = tl.where(scales == following, 1.0, scales / following) * signs
    codes = values * (1.0 / scales).reshape(values.shape[0], 1)
    return codes.to(DTYPE), ratios.reshape(values.shape[0])


class Quantizing(NamedTuple):
    """Rows to quantise, as kernel arguments. The fields after `out` are constants."""

    source: Any  # [rows, K]
    static_scale: Any
    out: Any  # Rows
    width: Any  # K
    groups: Any  # The groups that each program takes, with any padding.
    places: Any  # A row's groups, padded to a power of two if its scales are chained.
    static_factor: Any
    by_lane: Any
    chained: Any


@triton.jit
def quantize_groups(job: Quantizing, program: tl.tensor, count: tl.tensor) -> None:
    """One program's share of the job's `count` groups."""
    GROUP: tl.constexpr = job.out.group
    ACROSS: tl.constexpr = (job.width + GROUP - 1) // GROUP
    groups = program * job.groups + tl.arange(0, job.groups)
    rows, columns = groups // job.places, groups % job.places
    if job.places != ACROSS:
        groups = tl.where(columns < ACROSS, rows * ACROSS + columns, count)
    depths = (columns * GROUP)[:, None] + tl.arange(0, GROUP)[None, :]
    offsets = rows.to(tl.int64)[:, None] * job.width + depths
    mask = (groups < count)[:, None]
    if job.width % GROUP != 0:
        mask = mask & (depths < job.width)
    values = tl.load(job.source + offsets, mask, 0.0).to(tl.float32)
    DTYPE: tl.constexpr = job.out.data.dtype.element_ty
    if job.chained:
        values, scales = _to_chained_fp8(values, ACROSS, job.places, DTYPE)
    elif job.static_scale is None:
        values, scales = to_fp8(values, DTYPE)
    else:
        scale = tl.load(job.static_scale) * job.static_factor
        values, scales = _to_static_fp8(values, scale, DTYPE)
    if job.by_lane:
        places = groups.to(tl.int64)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        tl.store(job.out.data + places, in_lane_order(values), (groups < count)[:, None])
    else:
        tl.store(job.out.data + offsets, values, mask)
    tl.store(job.out.scales + groups, scales, groups < count)


@triton.jit(do_not_specialize=["count"])
def _quantize_kernel(job: Quantizing, count: int, OVERLAP: tl.constexpr) -> None:
    admit_next(OVERLAP)  # The GEMM that follows can prefetch during this kernel and the last.
    await_inputs(OVERLAP)
    quantize_groups(job, tl.program_id(0), count)


def fp8_rows(values: Tensor, group: int) -> Rows:
    """fp8 `values` [rows, depth] with room for their scales."""
    scales = values.new_empty(len(values), cdiv(values.shape[1], group), dtype=torch.float32)
    return Rows(values, scales, tl.constexpr(group))


def plan_quantizing(
    source: Tensor,
    group: int,
    dtype: torch.dtype,
    static_scale: Tensor | None = None,
    static_factor: int = 1,
    by_lane: bool = False,
    chained: bool = False,
) -> Quantizing:
    """Scales are measured, unless `static_scale` times `static_factor` stands in for them all.

    With `by_lane`, each group is stored `in_lane_order`, and zeros fill a row's last group. With
    `chained`, each scale but a row's last is stored divided by the next.
    """
    (rows, depth), per_token = source.shape, group == WHOLE_ROW
    group = power_of_two(depth) if per_token else group
    width = cdiv(depth, group) * group if by_lane else depth
    out = fp8_rows(source.new_empty(rows, width, dtype=dtype), group)
    if per_token:
        out = out._replace(per_token=tl.constexpr(True))
    places = power_of_two(cdiv(depth, group)) if chained else cdiv(depth, group)
    groups = max(cdiv(_ELEMENTS, group), places * chained)
    constants = depth, groups, places, static_factor, by_lane, chained
    return Quantizing(source, static_scale, out, *map(tl.constexpr, constants))


def job_sizes(job: Quantizing) -> tuple[int, int]:
    """Its number of groups, and of programs."""
    scales = job.out.scales
    return scales.numel(), cdiv(len(scales) * job.places.value, job.groups.value)


def quantize_rows(job: Quantizing, gpu: Gpu) -> Rows:
    """Run the job in a launch of its own."""
    count, programs = job_sizes(job)
    warps = 4 if job.out.group.value * job.groups.value <= 4096 else 16
    launch(_quantize_kernel, (programs,), gpu, job, count, num_warps=warps)
    return job.out
