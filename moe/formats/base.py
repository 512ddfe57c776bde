"""What a weight format provides, and one GEMM's weights in such a format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    """How weights [E, rows, depth] are stored, and how a kernel multiplies by them.

    A quantised weight is `values` times `scales`, with one scale for each block of rows by depth.
    The device functions' signatures are in `moe.formats.operands`.
    """

    name: str
    bits: int  # per stored weight
    dtypes: tuple[torch.dtype, ...]  # that `values` may have
    load: Any  # device function: unscaled values, for the vector kernels
    step: Any  # device function: one step of the main loop, on unquantised activations
    fp8_step: Any = None  # the same on fp8 activations, if the format has such a path
    block: tuple[int, int] | None = None  # (rows, depth) under one scale; 0 stands for all
    quantize: Callable[[Tensor], tuple[Tensor, ...]] | None = None  # -> values, scales

    def __str__(self) -> str:
        return self.name


class Projection(NamedTuple):
    """One GEMM's weights and bias. A plain format has no scales."""

    format: Format
    values: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None  # [E, rows]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The logical [E, rows, depth], however the values are packed."""
        experts, rows, stored = self.values.shape
        return experts, rows, stored * self.values.element_size() * 8 // self.format.bits

    @property
    def block(self) -> tuple[int, int]:
        """(rows, depth) under one scale, as the scales' shape implies."""
        if self.scales is None or self.format.block is None:
            return 0, 0
        _, rows, depth = self.shape
        return (
            block_size(rows, self.scales.shape[1], self.format.block[0]),
            block_size(depth, self.scales.shape[2], self.format.block[1]),
        )

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.values.to(dtype)
        _, rows, depth = self.shape
        block_rows, block_depth = self.block
        out = self.values.new_empty(self.shape, dtype=dtype)
        for expert, scales in enumerate(self.scales):  # One at a time bounds the fp32 copies.
            scales = scales.repeat_interleave(block_rows or rows, 0)[:rows]
            scales = scales.repeat_interleave(block_depth or depth, 1)[:, :depth]
            out[expert] = self.values[expert].float() * scales
        return out

    def transposed(self) -> "Projection":
        """A view of plain weights as [E, depth, rows], for the backward pass."""
        return Projection(self.format, self.values.transpose(1, 2))


def block_size(length: int, count: int, largest: int) -> int:
    """The power of two, at most `largest`, that cuts `length` into `count` blocks; else 0."""
    while largest and -(-length // largest) != count:
        largest //= 2
    return largest
