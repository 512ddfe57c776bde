"""A GEMM's operands as kernels see them, and the pieces that formats build their steps from.

A format supplies these device functions:

    load(w, expert, rows, present, k, TILE) -> unscaled values [len(rows), TILE.block_k]; but
        see `scaled.are_e4m3`
    step(acc, a, w, block, k, TILE) -> acc plus the product over depth k .. k + TILE.block_k
    widen(stored, zeros, w, DTYPE) -> a quantised format's unscaled values, exact in a 16-bit DTYPE

`acc` is [block_m, block_n], or its transpose under `TILE.swap`.

Device code passes these tuples on and never assigns one: Triton 3.6 would turn its constants into
tensors. No field may be called `values` or `type`, which Triton's tuples use themselves.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

_ONE = tl.constexpr(1)


class Rows(NamedTuple):
    """Contiguous activations [rows, depth]; if fp8, with `scales` [rows, depth / group]."""

    data: Any
    scales: Any = None
    group: Any = None  # This and the following field are constants.
    per_token: Any = None  # It is true if one scale covers a row, and is applied after the loop.


class Matrix(NamedTuple):
    """Weights [E, parts * columns, depth], with any strides."""

    data: Any
    scales: Any
    bias: Any
    stride_expert: Any
    stride_row: Any
    stride_depth: Any
    columns: Any
    depth: Any
    # The rest are constants.
    parts: Any  # 2: a tile takes half its rows from the gate part and half from the up part
    transposed: Any  # The weights are stored as [E, K, columns].
    block_rows: Any  # The rows under one scale.
    block_depth: Any  # The K under one scale, or 0 for the whole row.
    even_columns: Any  # the tile divides `columns`, so that no mask is needed
    even_depth: Any
    load: Any
    step: Any
    # Only a step that unpacks weights gets these. `packing`, `fnuz` and `ptx` are constants.
    widen: Any = None
    zeros: Any = None  # laid out as the scales
    stored_depth: Any = None  # A row's elements. `depth / packing` would hide their alignment.
    groups: Any = None  # The number of scales in a row.
    packing: Any = _ONE  # The number of weights in an element of `data`.
    fnuz: Any = None  # fp8 is AMD's variant; `data` holds bytes where the GPU lacks the type
    ptx: Any = None  # on NVIDIA's GPUs, how many 8-bit weights a thread holds in a row; else 0
    global_scales: Any = None
    global_rows: Any = None  # a constant: how many rows lie under each of them
    has_e4m3: Any = None  # a constant: whether the GPU has instructions for e4m3fn


class Block(NamedTuple):
    """The piece of the output that a program is working on."""

    a_descriptor: Any  # Triton 3.6 cannot launch with a descriptor inside a tuple, so these two
    w_descriptor: Any  # reach the kernel apart from `a` and `w`.
    expert: Any
    first_row: Any
    rows: Any  # The rows of the output.
    sources: Any  # The row of `a` behind each of them.
    present: Any  # Which of them exist.
    column: Any  # The first column of the output.


@triton.jit
def weight_rows(w: Matrix, column: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The weight rows behind the output columns from `column` on, and which of them exist."""
    WIDTH: tl.constexpr = TILE.block_n // w.parts
    lanes = tl.arange(0, TILE.block_n)
    if w.parts == 1:
        columns = column + lanes
        rows = columns
    else:
        columns = column + lanes % WIDTH
        rows = lanes // WIDTH * w.columns + columns
    if w.even_columns:
        present = tl.full([TILE.block_n], True, tl.int1)
    else:
        present = columns < w.columns
    return rows, present


@triton.jit
def load_values(
    w: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The stored elements [len(rows), block_k / w.packing]: `load` for plain formats."""
    depths = tl.arange(0, TILE.block_k // w.packing)[None, :]
    mask = present[:, None]
    if not w.even_depth:
        mask = mask & (depths < (w.depth if w.packing == 1 else w.stored_depth) - k // w.packing)
    first = w.data + expert.to(tl.int64) * w.stride_expert
    first += rows[:, None].to(tl.int64) * w.stride_row + depths.to(tl.int64) * w.stride_depth
    return tl.load(
        first + tl.cast(k // w.packing, tl.int64) * w.stride_depth,
        mask,
        0.0,
        cache_modifier=TILE.cache_modifier,
        eviction_policy=TILE.eviction_policy,
    )


@triton.jit
def scale_value(stored: tl.tensor) -> tl.tensor:
    """A scale in fp32. An unsigned byte is an fp32 exponent; a signed one is an e4m3 number."""
    if stored.dtype == tl.int8:
        bits = (stored.to(tl.int32) << 20) & -0x78100000
        value = bits.to(tl.float32, bitcast=True) * 2.0**120
    elif stored.dtype == tl.uint8:
        value = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        value = stored.to(tl.float32)
    return value


@triton.jit
def load_scales(
    w: Matrix, expert: tl.tensor, rows: tl.tensor, depths: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The scale of the weight at each (row, depth); the arguments broadcast."""
    row_blocks = (w.parts * w.columns + w.block_rows - 1) // w.block_rows
    if w.block_depth == 0:
        pointers = w.scales + (expert.to(tl.int64) * row_blocks + rows // w.block_rows)
    else:
        column_blocks = (w.depth + w.block_depth - 1) // w.block_depth
        first = w.scales + (expert.to(tl.int64) * row_blocks + rows // w.block_rows) * column_blocks
        pointers = first + depths // w.block_depth
    return scale_value(tl.load(pointers, mask, 0.0))


@triton.jit
def load_global_scales(w: Matrix, expert: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tl.tensor:
    each = w.parts * w.columns // w.global_rows
    return tl.load(w.global_scales + (expert * each + rows // w.global_rows), mask, 0.0)


@triton.jit
def load_weights(w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The block's stored weights [block_n, block_k / w.packing]."""
    DEPTH: tl.constexpr = TILE.block_k // w.packing
    if block.w_descriptor is None:
        rows, present = weight_rows(w, block.column, TILE)
        values = load_values(w, block.expert, rows, present, k, TILE)
    elif w.transposed:
        values = block.w_descriptor.load([block.expert, k // w.packing, block.column])
        values = values.reshape(DEPTH, TILE.block_n).T
    else:
        values = block.w_descriptor.load([block.expert * w.parts, block.column, k // w.packing])
        values = values.reshape(TILE.block_n, DEPTH)
    return values


@triton.jit
def load_activations(
    a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The block's activations [block_m, block_k]. Rows that do not exist hold anything."""
    if block.a_descriptor is None:
        depths = tl.arange(0, TILE.block_k)[None, :]
        mask = block.present[:, None]
        if not w.even_depth:
            mask = mask & (depths < w.depth - k)
        first = a.data + block.sources[:, None].to(tl.int64) * w.depth + depths
        values = tl.load(first + k, mask, 0.0)
    elif block.a_descriptor.block_shape[0] == 1:
        values = block.a_descriptor.gather(block.sources, k)
    else:
        values = block.a_descriptor.load([block.first_row, k])
    return values


@triton.jit
def load_activation_scales(a: Rows, w: Matrix, block: Block, k: tl.tensor) -> tl.tensor:
    """The scale of each of the block's rows of fp8 activations, at depth `k`."""
    groups = (w.depth + a.group - 1) // a.group
    first = a.scales + block.sources.to(tl.int64) * groups
    return tl.load(first + k // a.group, block.present, 0.0)


@triton.jit
def product(
    activations: tl.tensor, weights: tl.tensor, acc: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """`acc` plus the two tiles' product. "ieee" keeps fp32 operands from being cut to tf32."""
    PRECISION: tl.constexpr = "ieee" if weights.dtype == tl.float32 else None
    if TILE.swap:
        acc = tl.dot(weights, activations.T, acc, input_precision=PRECISION)
    else:
        acc = tl.dot(activations, weights.T, acc, input_precision=PRECISION)
    return acc


@triton.jit
def dequantized_product(
    activations: tl.tensor, weights: tl.tensor, acc: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """`product`, for 16-bit weights that were made from bytes in registers.

    From Triton 3.8 on, a product of 8 rows on four warps takes `wgmma`, whose layout has each
    thread read those bytes from shared memory one by one. A batched product takes `mma.sync`.
    """
    WARPS: tl.constexpr = TILE.num_warps
    ROWS: tl.constexpr = TILE.block_n // WARPS
    if TILE.swap and TILE.block_m == 8 and WARPS >= 4 and ROWS >= 16:
        tokens = tl.broadcast_to(activations.T[None, :, :], (WARPS, TILE.block_k, 8))
        if acc is not None:
            acc = acc.reshape(WARPS, ROWS, 8)
        acc = tl.dot(weights.reshape(WARPS, ROWS, TILE.block_k), tokens, acc)
        acc = acc.reshape(TILE.block_n, 8)
    else:
        acc = product(activations, weights, acc, TILE)
    return acc


@triton.jit
def per_row(values: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """One value for each of the block's rows, shaped to broadcast against `acc`."""
    return tl.expand_dims(values, 0 if TILE.swap else 1)


@triton.jit
def per_column(values: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(values, 1 if TILE.swap else 0)
