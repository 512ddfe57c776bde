"""Turns tensors into the operands that a tile's kernel takes."""

from functools import cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from moe.formats.base import Projection
from moe.formats.device.operands import Matrix, Rows
from moe.formats.fp8 import DTYPES as FP8_DTYPES
from moe.kernels.quantize import Quantizing, plan_quantizing, quantize_rows
from moe.runtime.launch import size
from moe.tiles.counts import chains_scales, reorders_activations
from moe.tiles.gpu import Gpu
from moe.tiles.tile import Tile

_constant = cache(tl.constexpr)  # Only for integers: the cache takes True for 1.
_FLAGS = tl.constexpr(False), tl.constexpr(True)


def fp8_group(weights: Projection, tile: Tile) -> int:
    """How many activations share a scale under this tile; 0 if they are not quantised."""
    return weights.format.activation_group(weights.block[1]) if tile.quantizes_activations else 0


def handed_group(weights: Projection, tile: Tile) -> int:
    """The same, if an earlier kernel may quantise the tile's activations in the usual form."""
    special = reorders_activations(tile, weights.format) or chains_scales(tile, weights.format)
    return 0 if special else fp8_group(weights, tile)


def prepare(a: Rows, weights: Projection, parts: int, tile: Tile, gpu: Gpu) -> tuple[Rows, Matrix]:
    """Quantise `a` if the tile needs it so and it is not yet, and describe the weights."""
    format, values, scales, bias = weights[:4]
    group = fp8_group(weights, tile)
    if group and a.scales is None:
        a = quantize_rows(quantizing_for(a.data, weights, tile, gpu), gpu)
    if values.dtype in FP8_DTYPES:
        if values.dtype != gpu.fp8_dtype or not (group or gpu.has_fp8):
            values = values.view(torch.int8)  # Triton refuses a pointer to a type the GPU lacks.
    if scales is not None and scales.dtype in FP8_DTYPES:
        scales = scales.view(torch.int8)
    _, rows, depth = weights.shape
    stride_expert, stride_row, stride_depth = values.stride()
    block_rows, block_depth = weights.block
    # The portable kernel hands fp8 weights to the matrix units as they are.
    as_stored = group and format.bits == 8 and not tile.kind.swapped
    return a, Matrix(
        values,
        None if scales is None else scales.contiguous(),
        None if bias is None else bias.contiguous(),
        size(stride_expert),
        size(stride_row),
        size(stride_depth),
        size(rows // parts),
        size(depth),
        _constant(parts),
        _FLAGS[stride_row == 1 and stride_depth != 1],
        _constant(0 if scales is None else block_rows or rows // scales.shape[1]),
        _constant(block_depth),
        _FLAGS[rows % tile.block_n == 0],
        _FLAGS[depth % tile.block_k == 0],
        format.load,
        format.fp8.step if format.fp8 and group else format.step,
        *(() if scales is None or as_stored else _widening(weights, scales, tile, gpu)),
    )


def quantizing_for(source: Tensor, weights: Projection, tile: Tile, gpu: Gpu) -> Quantizing:
    """The job that gives a tile with an `fp8_group` its activations."""
    stored, dtype = weights.values.dtype, gpu.fp8_dtype
    if stored == torch.float8_e4m3fnuz and dtype != stored:
        raise ValueError(
            f"the weights are {stored}, which {gpu.name} does not multiply: pass {dtype} weights"
        )
    # A static scale is meant for the weights' type, and e4m3fnuz has half the range of e4m3fn.
    static = weights.input_scale, 1 + (stored != dtype)
    form = reorders_activations(tile, weights.format), chains_scales(tile, weights.format)
    return plan_quantizing(source, fp8_group(weights, tile), dtype, *static, *form)


def _widening(weights: Projection, scales: Tensor, tile: Tile, gpu: Gpu) -> tuple[Any, ...]:
    """`Matrix`'s fields from `widen` on."""
    values, zeros, overall = weights.values, weights.zeros, weights.global_scales
    # Hopper's warp-group instruction takes its operand in pairs. Any width gives the same numbers.
    grouped = tile.block_m >= 16 and tile.block_n >= 64 and tile.num_warps >= 4
    pairs = gpu.capability == 90 and tile.swap and grouped
    return (
        weights.format.widen,
        None if zeros is None else zeros.contiguous(),
        size(values.shape[2]),
        size(scales.shape[2]),
        _constant(max(8 // weights.format.bits, 1)),
        _FLAGS[values.dtype == torch.float8_e4m3fnuz],
        _constant(0 if gpu.capability == 0 else 2 if pairs else 4),
        None if overall is None else overall.contiguous(),
        None if overall is None else _constant(values.shape[1] // overall.shape[1]),
        _FLAGS[gpu.has_fp8 and gpu.fp8_dtype == torch.float8_e4m3fn],
    )
