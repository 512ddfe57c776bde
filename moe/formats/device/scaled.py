"""The steps that quantised formats share.

A scale that covers a whole row is left out of the main loop, and `scale_outputs` applies it after.
"""

from typing import Any

import triton
import triton.language as tl

from moe.formats.device.bits import paired
from moe.formats.device.operands import (
    Block,
    Matrix,
    Rows,
    dequantized_product,
    load_activation_scales,
    load_activations,
    load_global_scales,
    load_scales,
    load_values,
    load_weights,
    per_column,
    per_row,
    product,
    scale_value,
    weight_rows,
)

E4M3_SHORTFALL = tl.constexpr(2.0**7)


@triton.constexpr_function
def are_e4m3(scales: Any) -> bool:
    """Whether a `Matrix`'s scales, on the host or the device, are e4m3.

    Then `load` and `step` both apply them, and give weights too small by `E4M3_SHORTFALL`.
    """
    dtype = None if scales is None else getattr(scales.dtype, "element_ty", scales.dtype)
    return str(dtype) in ("int8", "torch.int8")


@triton.jit
def load_groups(
    table,
    w: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The scales or zero points of one step, [len(rows), groups in the step]."""
    row_blocks = (w.parts * w.columns + w.block_rows - 1) // w.block_rows
    first = table + expert.to(tl.int64) * row_blocks * w.groups
    first += (rows // w.block_rows * w.groups)[:, None]
    mask = present[:, None]
    if w.block_depth >= TILE.block_k:
        first += k // w.block_depth
    elif w.block_depth > 0:
        GROUPS: tl.constexpr = TILE.block_k // w.block_depth
        groups = k // TILE.block_k * GROUPS + tl.arange(0, GROUPS)[None, :]
        first += groups
        if not w.even_depth:
            mask = mask & (groups < w.groups)
    return tl.load(first, mask, 0)


@triton.jit
def by_group(weights: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """`weights` [n, depth], shaped to broadcast against `groups[:, :, None]`."""
    return weights.reshape(weights.shape[0], groups.shape[1], weights.shape[1] // groups.shape[1])


@triton.jit
def scale_groups(weights: tl.tensor, scales: tl.tensor, w: Matrix) -> tl.tensor:
    """16-bit `weights` [n, depth] times `scales` [n, groups], of the same type or fp32."""
    if scales.dtype == weights.dtype:
        scaled = paired(by_group(weights, scales), "mul", scales[:, :, None], w.ptx)
    else:
        scaled = (by_group(weights, scales) * scales[:, :, None]).to(weights.dtype)
    return scaled.reshape(weights.shape)


@triton.jit
def widen_stored(
    stored: tl.tensor,
    w: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    k: tl.tensor,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    if w.zeros is None:
        weights = w.widen(stored, None, w, DTYPE)
    else:
        zeros = load_groups(w.zeros, w, expert, rows, present, k, TILE)
        weights = w.widen(stored, zeros, w, DTYPE)
    return weights


@triton.jit
def load_widened(
    w: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`load` for quantised formats. fp8 that the GPU knows converts to fp32 fastest by itself."""
    weights = load_values(w, expert, rows, present, k, TILE)
    if weights.dtype.is_int():
        weights = widen_stored(weights, w, expert, rows, present, k, tl.float16, TILE)
    return weights


@triton.jit
def widening_step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """`step` for quantised weights, converted in registers to the activations' type."""
    rows, present = weight_rows(w, block.column, TILE)
    activations = load_activations(a, w, block, k, TILE)
    stored = load_weights(w, block, k, TILE)
    weights = widen_stored(stored, w, block.expert, rows, present, k, activations.dtype, TILE)
    return add_widened(acc, activations, weights, w, block, k, TILE)


@triton.jit
def add_widened(
    acc: tl.tensor,
    activations: tl.tensor,
    weights: tl.tensor,
    w: Matrix,
    block: Block,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`acc` plus a step's product with 16-bit `weights`, whose scales are yet to be applied."""
    rows, present = weight_rows(w, block.column, TILE)
    DTYPE: tl.constexpr = activations.dtype
    if w.block_depth == 0:
        acc = dequantized_product(activations, weights, acc, TILE)
    elif TILE.block_k <= w.block_depth and TILE.block_k > 2 * TILE.block_m:
        # The partial products are far fewer than the weights, so scale those.
        scales = load_scales(w, block.expert, rows, k, present)
        acc += dequantized_product(activations, weights, None, TILE) * per_column(scales, TILE)
    else:
        stored_scales = load_groups(w.scales, w, block.expert, rows, present, k, TILE)
        scales = scale_value(stored_scales)
        # fp16 would lose the digits of a small scale that is stored with a wider exponent.
        if tl.bfloat16 == DTYPE or stored_scales.dtype == DTYPE or stored_scales.dtype == tl.uint8:
            scales = scales.to(DTYPE)
        acc = dequantized_product(activations, scale_groups(weights, scales, w), acc, TILE)
    return acc


@triton.jit
def add_fp8_product(
    acc: tl.tensor,
    weights: tl.tensor,
    factors: tl.tensor,
    a: Rows,
    w: Matrix,
    block: Block,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`acc` plus a step's product on the fp8 units, times one of `factors` for each weight row.

    The activations' fp8 type must hold `weights` exactly.
    """
    activations = load_activations(a, w, block, k, TILE)
    partial = product(activations, weights.to(activations.dtype), None, TILE)
    token_scales = load_activation_scales(a, w, block, k)
    return acc + partial * (per_row(token_scales, TILE) * per_column(factors, TILE))


@triton.jit
def microscaled_step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """`step` for a `dot_scaled` tile, which swaps. The activations keep their 16 bits."""
    rows, present = weight_rows(w, block.column, TILE)
    activations = load_activations(a, w, block, k, TILE)
    weights = load_weights(w, block, k, TILE)
    scales = load_groups(w.scales, w, block.expert, rows, present, k, TILE)
    if weights.dtype == tl.int8:  # fp8, where the GPU lacks the type
        weights = weights.to(tl.uint8, bitcast=True)
    # Triton 3.6's interpreter takes no bare strings here.
    STORED: tl.constexpr = tl.constexpr("e2m1" if w.packing == 2 else "e4m3")
    GIVEN: tl.constexpr = tl.constexpr("bf16" if activations.dtype == tl.bfloat16 else "fp16")
    return tl.dot_scaled(weights, scales, STORED, activations.T, None, GIVEN, acc)


@triton.jit
def scale_outputs(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, TILE: tl.constexpr
) -> tl.tensor:
    """Apply the scales that the steps left out."""
    if w.scales is not None and w.block_depth == 0:
        rows, present = weight_rows(w, block.column, TILE)
        acc *= per_column(load_scales(w, block.expert, rows, 0, present), TILE)
        if a.per_token:
            acc *= per_row(tl.load(a.scales + block.sources, block.present, 0.0), TILE)
    if are_e4m3(w.scales):
        acc *= E4M3_SHORTFALL
    if w.global_scales is not None:
        rows, present = weight_rows(w, block.column, TILE)
        acc *= per_column(load_global_scales(w, block.expert, rows, present), TILE)
    if a.scales is not None and w.data.dtype.element_ty == tl.int8:
        acc *= 2.0  # The steps read e4m3fn as e4m3fnuz, which halves it.
    return acc
