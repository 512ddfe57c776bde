"""Quantised weights as users hold them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moe.formats.base import Projection
from moe.formats.registry import FORMATS, get_format, plain_format


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """Expert weights [E, rows, depth], already quantised. The tensors are not copied."""

    values: Tensor
    scales: Tensor
    format: str

    def __post_init__(self) -> None:
        format = get_format(self.format)
        if format.block is None:
            raise ValueError(f"format {self.format!r} has no scales: pass the tensor itself")
        if self.values.dtype not in format.dtypes or self.values.dim() != 3:
            raise ValueError(
                f"values are {self.values.dtype} {list(self.values.shape)}: {self.format} needs "
                f"{format.dtypes[0]} [experts, rows, depth]"
            )
        if self.scales.dtype != torch.float32 or self.scales.device != self.values.device:
            raise ValueError(
                f"scales are {self.scales.dtype} on {self.scales.device}: pass float32 scales on "
                f"{self.values.device}"
            )
        experts, rows, depth = self.shape
        if self.scales.dim() != 3 or len(self.scales) != experts or 0 in as_projection(self).block:
            expected = [experts, -(-rows // format.block[0]), -(-depth // format.block[1])]
            raise ValueError(
                f"scales have shape {list(self.scales.shape)}: {self.format} weights "
                f"{list(self.shape)} need {expected}, or a finer power-of-two block"
            )

    @property
    def shape(self) -> tuple[int, int, int]:
        return as_projection(self).shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return as_projection(self).dequantize(dtype)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        return replace(self, values=self.values.to(device), scales=self.scales.to(device))

    def shard(self, dim: int, rank: int, ranks: int, parts: int = 1) -> "QuantizedWeight":
        """One of `ranks` equal slices along `dim`, taken from each of `parts` (2 for gate_up).

        Nothing is requantised: where a slice cuts a block, scales repeat onto a finer one.
        """
        values = shard(self.values, dim, rank, ranks, parts)
        scales = self.scales
        if dim > 0:
            length, block = self.shape[dim], as_projection(self).block[dim - 1]
            finer = math.gcd(block, length // (parts * ranks))
            scales = scales.repeat_interleave(block // finer, dim).narrow(dim, 0, length // finer)
        return replace(self, values=values, scales=shard(scales, dim, rank, ranks, parts))


def quantize(weight: Tensor, format: str) -> QuantizedWeight:
    """Quantise expert weights [E, rows, depth] by rounding to nearest."""
    method = get_format(format).quantize
    if method is None:
        choices = ", ".join(name for name, other in FORMATS.items() if other.quantize)
        raise ValueError(f"format {format!r} is not quantised: use one of {choices}")
    plain_format(weight.dtype, "weight")
    if weight.dim() != 3:
        raise ValueError(f"weight has shape {list(weight.shape)}: expected [experts, rows, depth]")
    values, scales = method(weight.detach())
    return QuantizedWeight(values, scales, format)


def shard(tensor: Tensor, dim: int, rank: int, ranks: int, parts: int = 1) -> Tensor:
    """A contiguous copy of slice `rank` of each of the `parts` that make up `dim`."""
    if tensor.shape[dim] % (parts * ranks):
        raise ValueError(
            f"a size of {tensor.shape[dim] // parts} does not split over {ranks} ranks: use a "
            "number of ranks that divides it"
        )
    piece = tensor.unflatten(dim, (parts, ranks, -1)).select(dim + 1, rank)
    return piece.clone(memory_format=torch.contiguous_format).flatten(dim, dim + 1)


def as_projection(
    weight: Tensor | QuantizedWeight, bias: Tensor | None = None, what: str = "weight"
) -> Projection:
    if isinstance(weight, QuantizedWeight):
        return Projection(FORMATS[weight.format], weight.values, weight.scales, bias)
    if not isinstance(weight, Tensor):
        raise ValueError(f"{what} is a {type(weight).__name__}: pass a tensor or QuantizedWeight")
    return Projection(plain_format(weight.dtype, what), weight, bias=bias)
