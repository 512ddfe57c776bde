"""The router's GEMM for a few tokens, split along H so that every SM reads some of the weight.

Each program leaves fp32 partial sums. The kernel that picks the experts adds them in order, so the
split costs no launch and the result repeats bit for bit. A single token is a matrix-vector
product, which is quicker without the tensor cores.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.kernels.overlap import await_inputs
from moe.runtime.launch import cdiv, launch, power_of_two
from moe.tiles.gpu import Gpu

FEW_TOKENS = 128  # The partial sums grow with the tokens, so more are left to cuBLAS.
TOKEN_COUNTS = (1, 2)  # Between them, these counts reach every kernel here.
_BLOCK = 16  # A program takes this many experts, and this many tokens.
_SPLITS = 8
_LEAST_BLOCK_K = 128
_MOST_BYTES = 1024  # A program reads at most this much of a row...
_MOST_VECTOR_K = 4096  # ...or, for a single token, this many of its elements.


class Partials(NamedTuple):
    """The terms of the logits, as kernel arguments."""

    sums: Any = None  # fp32 [T, splits * E]; None if the logits are already whole
    splits: Any = None  # a constant
    bias: Any = None  # [E], or None
    softcap: Any = None  # a constant; 0 for none


@triton.jit
def _prefetch(rows, start: tl.tensor, H: tl.constexpr, BLOCK_K: tl.constexpr) -> None:
    """Ask L2 for BLOCK_K columns of the weight's `rows`.

    The previous kernel may be writing the weight, so a hint is all that is safe before the wait.
    """
    STEP: tl.constexpr = 256 // rows.dtype.element_ty.primitive_bitwidth  # a sector
    addresses = rows + tl.minimum(start + STEP * tl.arange(0, BLOCK_K // STEP), H - 1)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1];", "=r,l", [addresses.to(tl.int64)], tl.int32, False, 1
    )


@triton.jit
def _one_token_kernel(
    x, weight, sums, E: tl.constexpr, H: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """Each program multiplies the token by one expert's row, in fp32."""
    expert, start = tl.program_id(0), tl.program_id(1) * BLOCK_K
    if OVERLAP:
        _prefetch(weight + expert * H, start, H, BLOCK_K)
    await_inputs(OVERLAP)
    ks = start + tl.arange(0, BLOCK_K)
    row = tl.load(weight + expert * H + ks, ks < H, 0.0).to(tl.float32)
    token = tl.load(x + ks, ks < H, 0.0).to(tl.float32)
    tl.store(sums + tl.program_id(1) * E + expert, tl.sum(row * token, 0))


@triton.jit(do_not_specialize=["tokens"])
def _partials_kernel(
    x,
    weight,
    sums,
    tokens: int,
    E: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    experts = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    start = tl.program_id(1) * BLOCK_K
    if OVERLAP:
        _prefetch(weight + tl.minimum(experts, E - 1) * H, start, H, BLOCK_K)
    await_inputs(OVERLAP)
    ks = start + tl.arange(0, BLOCK_K)
    rows = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    left = tl.load(weight + experts * H + ks[None, :], (experts < E) & (ks < H)[None, :], 0.0)
    right = tl.load(x + rows * H + ks[:, None], (rows < tokens) & (ks < H)[:, None], 0.0)
    if left.dtype == right.dtype and left.dtype != tl.float32:
        products = tl.dot(left, right)
    else:
        products = tl.dot(left.to(tl.float32), right.to(tl.float32), input_precision=PRECISION)
    places = (rows * tl.num_programs(1) + tl.program_id(1)) * E + experts
    tl.store(sums + places, products, (experts < E) & (rows < tokens))


@triton.jit
def add_partials(
    partials: Partials, experts: tl.tensor, present: tl.tensor, E: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The logits of this program's token, rounded to DTYPE wherever PyTorch would round them."""
    row = partials.sums + tl.program_id(0) * partials.splits * E + experts
    total = tl.load(row, present, 0.0)
    for split in tl.static_range(1, partials.splits):
        total += tl.load(row + split * E, present, 0.0)
    if partials.bias is not None:
        total += tl.load(partials.bias + experts, present, 0.0).to(tl.float32)
    logits = total.to(DTYPE)
    if partials.softcap != 0:
        ratio = (logits.to(tl.float32) / partials.softcap).to(DTYPE)
        logits = (_tanh(ratio.to(tl.float32)).to(DTYPE).to(tl.float32) * partials.softcap).to(DTYPE)
    return logits


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the exponentials cancel, so the series takes over."""
    decay, square = tl.exp(-2.0 * tl.abs(x)), x * x
    far = tl.where(x < 0, -1.0, 1.0) * (1.0 - decay) / (1.0 + decay)
    return tl.where(square < 0.01, x + x * square * (square * (2 / 15) - 1 / 3), far)


def partial_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None, softcap: float, gpu: Gpu
) -> Partials:
    """Contiguous [T, H] by [E, H]. Unless both have one 16-bit dtype, it multiplies in fp32."""
    tokens, (experts, width) = len(x), weight.shape
    element_size = x.element_size() if x.dtype == weight.dtype else 4
    parts, most = (1, _MOST_VECTOR_K) if tokens == 1 else (_SPLITS, _MOST_BYTES // element_size)
    block_k = min(max(power_of_two(cdiv(width, parts)), _LEAST_BLOCK_K), most)
    splits = cdiv(width, block_k)
    sums = x.new_empty(tokens, splits * experts, dtype=torch.float32)
    if tokens == 1:
        launch(_one_token_kernel, (experts, splits), gpu, x, weight, sums, experts, width, block_k)
    else:
        # Three TF32 products are as exact as one in fp32, and run on the tensor cores.
        precision = "tf32x3" if gpu.capability else "ieee"
        grid = cdiv(experts, _BLOCK), splits, cdiv(tokens, _BLOCK)
        sizes = experts, width, _BLOCK, block_k
        launch(_partials_kernel, grid, gpu, x, weight, sums, tokens, *sizes, precision)
    return Partials(sums, tl.constexpr(splits), bias, tl.constexpr(softcap))
