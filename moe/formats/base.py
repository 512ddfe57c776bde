"""What a weight format provides, and one GEMM's weights in such a format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# (rows, depth) under one scale. 0 stands for all, or for a half if gate and up have a scale each.
Extent = tuple[int, int]


def _times(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    return values.float() * scales


class Scaling(NamedTuple):
    """Which scales [E, row_blocks, column_blocks] a format takes."""

    # (rows, depth, row_blocks, column_blocks) -> the block that such scales imply, or None
    block: Callable[[int, int, int, int], Extent | None]
    shapes: str  # the same in words, for errors
    dtypes: tuple[torch.dtype, ...] = (torch.float32,)
    optional: tuple[str, ...] = ()  # which of "zeros" and "input_scale" may come with them


@dataclass(frozen=True)
class Format:
    """How weights [E, rows, depth] are stored, and how a kernel multiplies by them.

    A quantised weight is `values` times `scales`, with one scale for each block of rows by depth.
    The device functions' signatures are in `moe.formats.device.operands`.
    """

    name: str
    bits: int  # per stored weight
    dtypes: tuple[torch.dtype, ...]  # that `values` may have
    load: Any  # device function: unscaled values, for the vector kernels
    step: Any  # device function: one step of the main loop, on unquantised activations
    fp8_step: Any = None  # the same on fp8 activations, if the format has such a path
    widen: Any = None  # device function: stored values to 16-bit floats, for `scaled`'s steps
    # Machine instructions that widening a weight takes, without the main loop's own.
    widening_cost: float = 0.0
    block: Extent | None = None  # what `quantize` gives by default
    scaling: Scaling | None = None
    # (one expert's weight [rows, depth], **options) -> its tensors, by `Projection`'s field names
    quantize: Callable[..., dict[str, Tensor]] | None = None
    # (one expert's values, then a scale and a zero point for each weight) -> fp32 [rows, depth]
    dequantize: Callable[[Tensor, Tensor, Tensor | None], Tensor] = _times

    @property
    def tolerance(self) -> float:
        """The relative error that a pass may show against fp32 maths on the same weights."""
        return 0.008 if self.fp8_step is None else 0.06

    def __str__(self) -> str:
        return self.name


class Projection(NamedTuple):
    """One GEMM's weights and bias. A plain format has no scales."""

    format: Format
    values: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None  # [E, rows]
    zeros: Tensor | None = None  # shaped as the scales
    input_scale: Tensor | None = None  # one element: the activations' scale, if it is static

    @property
    def shape(self) -> tuple[int, int, int]:
        """The logical [E, rows, depth], however the values are packed."""
        experts, rows, stored = self.values.shape
        return experts, rows, stored * 2 if self.format.bits == 4 else stored

    @property
    def block(self) -> Extent:
        """(rows, depth) under one scale, as the scales' shape implies."""
        if self.scales is None or self.format.scaling is None:
            return 0, 0
        (_, rows, depth), (_, row_blocks, column_blocks) = self.shape, self.scales.shape
        return self.format.scaling.block(rows, depth, row_blocks, column_blocks) or (0, 0)

    def by_expert(self) -> list["Projection"]:
        """Views with E = 1. Indexing instead would give each a gradient as large as all of them."""
        columns = ([None] * len(self.values) if t is None else t.split(1) for t in self[1:-1])
        return [
            Projection(self.format, *tensors, self.input_scale)  # type: ignore[call-arg]
            for tensors in zip(*columns, strict=True)
        ]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.values.to(dtype)
        (_, rows, depth), block = self.shape, self.block
        out = self.values.new_empty(self.shape, dtype=dtype)
        for expert, values in enumerate(self.values):  # One at a time bounds the fp32 copies.
            scales = spread(self.scales[expert], block, rows, depth)
            zeros = None if self.zeros is None else spread(self.zeros[expert], block, rows, depth)
            out[expert] = self.format.dequantize(values, scales, zeros)
        return out

    def transposed(self) -> "Projection":
        """A view of plain weights as [E, depth, rows], for the backward pass."""
        return Projection(self.format, self.values.transpose(1, 2))


def block_size(length: int, count: int, largest: int) -> int:
    """The power of two, at most `largest`, that cuts `length` into `count` blocks; else 0."""
    while largest and -(-length // largest) != count:
        largest //= 2
    return largest


def spread(scales: Tensor, block: Extent, rows: int, depth: int) -> Tensor:
    """One value a block -> one a weight, [rows, depth]."""
    scales = scales.repeat_interleave(block[0] or rows // len(scales), 0)[:rows]
    return scales.repeat_interleave(block[1] or depth, 1)[:, :depth]
