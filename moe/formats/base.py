"""What a weight format provides, and one GEMM's weights in such a format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# The (rows, K) under one scale. 0 stands for all, or for a half if gate and up have a scale each.
Extent = tuple[int, int]
WHOLE_ROW = -1  # As a group size, this gives each row of activations one scale.


def _times(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    return values.float() * scales


class Scaling(NamedTuple):
    """Which scales [E, row_blocks, column_blocks] a format takes."""

    # (rows, depth, row_blocks, column_blocks) -> the block that such scales imply, or None
    block: Callable[[int, int, int, int], Extent | None]
    shapes: str  # It describes the allowed shapes, for error messages.
    dtypes: tuple[torch.dtype, ...] = (torch.float32,)
    optional: tuple[str, ...] = ()  # `Projection`'s further fields that may come with them


class Pairs(NamedTuple):
    """How the Hopper kernels dequantise a format. See `moe.formats.device.pairs`."""

    widen: Any
    gain: float  # The outputs are multiplied by it if the activations are bf16.
    # The format stores each thread's words apart, in three planes. `widen(*planes, PTX)` takes a
    # word of each, and gives four exact bf16 pairs, which lie 8 weights apart in the row.
    by_lane: bool = False


class Quads(NamedTuple):
    """How the `hopper_swap` kernel reads a format as e4m3. See `moe.formats.device.quads`."""

    unpack: Any  # This is None if the weights are stored as e4m3.
    cost: float = 0.0  # The machine instructions that unpacking one weight takes.
    # Each lane of a quad unpacks 32 neighbouring weights, and the activations are ordered so.
    by_lane: bool = False
    # For `hopper_vector`, if the format has no `Pairs`. Lane l of a quad has loaded runs l and
    # 4 + l of a span, which are 16 bytes each: (those eight words, l) -> the runs' e4m3 weights.
    unpack_runs: Any = None


class Fp8Activations(NamedTuple):
    """The statement that a format is multiplied with fp8 activations (W8A8, W4A8), and how.

    A `vector` tile, or one that says `widen`, still leaves the activations in 16 bits.
    """

    step: Any  # The device function for one step of the portable main loop.
    cost: float = 0.0  # The machine instructions that this step spends on one weight.
    group: int = 0  # The activations under one scale; 0 follows the weights' scales along K.
    least_group: int = 32  # Weights in smaller groups along K run with 16-bit activations.
    quads: Quads | None = None


class MadeFrom(NamedTuple):
    """The quantised format that another one can be made from without going back to floats."""

    name: str
    # (values, scales) -> the same in the new format; None if the tensors stay as they are
    convert: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None


class Packing(NamedTuple):
    """For a format whose stored rows cannot simply be sliced."""

    pack: Callable[[Tensor], Tensor]  # one code a weight, [rows, depth] -> one expert's values
    unpack: Callable[[Tensor], Tensor]
    # By the values' dtype: a number, and the remainders by it that a stored row's length may leave.
    lengths: dict[torch.dtype, tuple[int, tuple[int, ...]]]
    # values -> the weights in a row, if that does not follow from the format's bits
    depth: Callable[[Tensor], int] | None = None


@dataclass(frozen=True)
class Format:
    """How weights [E, rows, depth] are stored, and how a kernel multiplies by them.

    `depth` is the GEMM's K, and to `widen` is to dequantise to a 16-bit float in registers. A
    quantised weight is `values` times `scales`, with one scale for each block of rows by depth.
    The device functions' signatures are in `moe.formats.device.operands`.
    """

    name: str
    bits: int  # per stored weight
    dtypes: tuple[torch.dtype, ...]  # The types that `values` may have.
    load: Any  # The device function that gives the `vector` kernels unscaled weights.
    step: Any  # The device function for one step of the main loop, on 16-bit activations.
    fp8: Fp8Activations | None = None  # Without it, the activations are never quantised.
    widen: Any = None  # The device function that turns stored values into 16-bit floats.
    pairs: Pairs | None = None
    # The machine instructions that dequantising one weight takes.
    widening_cost: float = 0.0
    block: Extent | None = None  # The weights under one scale, as `quantize` gives by default.
    scaling: Scaling | None = None
    # (one expert's weight [rows, depth], **options) -> its tensors, by `Projection`'s field names
    quantize: Callable[..., dict[str, Tensor]] | None = None
    # (one expert's values, then a scale and a zero point for each weight) -> fp32 [rows, depth]
    dequantize: Callable[[Tensor, Tensor, Tensor | None], Tensor] = _times
    packing: Packing | None = None
    source: MadeFrom | None = None
    activations: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)  # if it is quantised

    @property
    def tolerance(self) -> float:
        """The relative error that a pass may show against fp32 maths on the same weights."""
        return 0.008 if self.fp8 is None else 0.06

    def activation_group(self, weight_group: int) -> int:
        """How many fp8 activations share a scale, if `weight_group` weights along K do.

        It is 0 if such weights run with 16-bit activations, and may be `WHOLE_ROW`.
        """
        if self.fp8 is None or 0 < weight_group < self.fp8.least_group:
            return 0
        return self.fp8.group or weight_group or WHOLE_ROW

    @property
    def chunk(self) -> int:
        """The weights that a thread loads together. The fast kernels need K in multiples of it."""
        return 32 if self.packing else 128 // self.bits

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
    global_scales: Tensor | None = None  # [E, n, 1]: one more scale for each n-th of the rows

    @property
    def shape(self) -> tuple[int, int, int]:
        """The logical [E, rows, depth], however the values are packed."""
        (experts, rows, stored), packing = self.values.shape, self.format.packing
        if packing is not None and packing.depth is not None:
            return experts, rows, packing.depth(self.values)
        return experts, rows, stored * self.values.element_size() * 8 // self.format.bits

    @property
    def block(self) -> Extent:
        """(rows, depth) under one scale, as the scales' shape implies."""
        if self.scales is None or self.format.scaling is None:
            return 0, 0
        (_, rows, depth), (_, row_blocks, column_blocks) = self.shape, self.scales.shape
        return self.format.scaling.block(rows, depth, row_blocks, column_blocks) or (0, 0)

    @property
    def standard(self) -> bool:
        """Whether every kernel can read it: contiguous, aligned, and in its format's main form."""
        values, scales, zeros = self.values, self.scales, self.zeros
        return (
            values.is_contiguous()
            and values.data_ptr() % 16 == 0
            and (self.format.packing is None or values.dtype == self.format.dtypes[0])
            and (scales is None or scales.data_ptr() % 4 == 0)
            and (zeros is None or zeros.data_ptr() % 4 == 0)
        )

    def by_expert(self) -> list["Projection"]:
        """Views with E = 1. Indexing instead would give each a gradient as large as all of them."""
        tensors = {
            name: tensor.split(1)
            for name, tensor in self._asdict().items()
            if isinstance(tensor, Tensor) and name != "input_scale"
        }
        return [
            self._replace(**dict(zip(tensors, each, strict=True)))  # type: ignore[arg-type]
            for each in zip(*tensors.values(), strict=True)
        ]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.values.to(dtype)
        (_, rows, depth), block = self.shape, self.block
        out = self.values.new_empty(self.shape, dtype=dtype)
        for expert, values in enumerate(self.values):  # One at a time bounds the fp32 copies.
            scales = spread(self.scales[expert], block, rows, depth)
            zeros = None if self.zeros is None else spread(self.zeros[expert], block, rows, depth)
            weight = self.format.dequantize(values, scales, zeros)
            if self.global_scales is not None:
                weight *= spread(self.global_scales[expert], (0, 0), rows, depth)
            out[expert] = weight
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
