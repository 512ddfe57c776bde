"""Quantised weights as users hold them."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moe.formats.base import Extent, Format, Projection, Scaling
from moe.formats.registry import FORMATS, get_format, plain_format
from moe.formats.scale_checks import check_projection


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """Expert weights [E, rows, depth], already quantised. The tensors are not copied.

    Attributes:
        values: [E, rows, depth]; for 4-bit formats uint8 [E, rows, depth / 2], low nibble first.
            bf12's and fp7's come from `quantize`.
        scales: One for each block of weights. Their shape tells the block's size.
        format: "bf12", "fp8", "fp8_channel", "fp8_tensor", "mxfp8", "fp7", "int8", "int4",
            "int4_a8", "mxfp4", "mxfp4_a8" or "nvfp4".
        zeros: int4 only: uint8 zero points, shaped as the scales. Without them the zero is 8.
        input_scale: fp8_tensor only: the activations' static scale, one float32.
        global_scales: nvfp4 only: float32 [E, 1, 1], or [E, 2, 1] for gate and up apart. They
            multiply the scales.
    """

    values: Tensor
    scales: Tensor
    format: str
    zeros: Tensor | None = None
    input_scale: Tensor | None = None
    global_scales: Tensor | None = None

    def __post_init__(self) -> None:
        format = get_format(self.format)
        if format.scaling is None:
            raise ValueError(f"format {self.format!r} has no scales: pass the tensor itself")
        for name, tensor in self.tensors().items():
            if not isinstance(tensor, Tensor):
                raise ValueError(f"{name} is a {type(tensor).__name__}: pass a tensor")
            if tensor.device != self.values.device:
                raise ValueError(f"{name} is on {tensor.device}: move it to {self.values.device}")
            if name not in ("values", "scales", *format.scaling.optional):
                raise ValueError(f"{self.format} weights take no {name}: leave it out")
        self._check_values_and_scales(format, format.scaling)
        self._check_optional()

    def _check_values_and_scales(self, format: Format, scaling: Scaling) -> None:
        values, scales = self.values, self.scales
        if values.dtype not in format.dtypes or values.dim() != 3:
            raise ValueError(
                f"values are {values.dtype} {list(values.shape)}: {self.format} needs "
                f"{format.dtypes[0]} [experts, rows, depth{' / 2' * (format.bits == 4)}]"
            )
        if format.packing is not None:
            unit, remainders = format.packing.lengths[values.dtype]
            if values.shape[2] % unit not in remainders:
                raise ValueError(
                    f"values are {values.dtype} {list(values.shape)}, which no {self.format} row "
                    "fills: take them from quantize() or shard()"
                )
        if scales.dtype not in scaling.dtypes:
            raise ValueError(f"scales are {scales.dtype}: {self.format} needs {scaling.dtypes[0]}")
        experts, rows, depth = self.shape
        if (
            scales.dim() != 3
            or scales.shape[0] != experts
            or scaling.block(rows, depth, scales.shape[1], scales.shape[2]) is None
        ):
            raise ValueError(
                f"scales have shape {list(scales.shape)}: {self.format} weights "
                f"{list(self.shape)} need {scaling.shapes}"
            )

    def _check_optional(self) -> None:
        zeros, scale = self.zeros, self.input_scale
        if zeros is not None and (zeros.dtype != torch.uint8 or zeros.shape != self.scales.shape):
            raise ValueError(
                f"zeros are {zeros.dtype} {list(zeros.shape)}: pass one unpacked zero point for "
                f"each scale, torch.uint8 {list(self.scales.shape)}"
            )
        if scale is not None and (scale.dtype != torch.float32 or scale.numel() != 1):
            raise ValueError(
                f"input_scale is {scale.dtype} {list(scale.shape)}: pass one float32 for all "
                "experts, such as input_scale.float().max()"
            )
        overall, (experts, rows, _) = self.global_scales, self.shape
        if overall is not None and (
            overall.dtype != torch.float32
            or overall.dim() != 3
            or (overall.shape[0], overall.shape[2]) != (experts, 1)
            or not overall.shape[1]
            or rows % overall.shape[1]
        ):
            raise ValueError(
                f"global_scales are {overall.dtype} {list(overall.shape)}: pass torch.float32 "
                f"[{experts}, 1, 1], or [{experts}, 2, 1] for gate and up apart"
            )

    @property
    def shape(self) -> tuple[int, int, int]:
        """The logical [E, rows, depth], however the values are packed."""
        return as_projection(self).shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that are present: `QuantizedWeight(format=w.format, **w.tensors())` is w."""
        optional = {name: getattr(self, name) for name in ("zeros", "input_scale", "global_scales")}
        present = {name: tensor for name, tensor in optional.items() if tensor is not None}
        return {"values": self.values, "scales": self.scales, **present}

    def check_scales(self, name: str = "the weight", first_expert: int = 0) -> None:
        """Raise a ValueError if an expert's scales are unset, or out of the kernels' range.

        The host waits for the device, so loaders call it and the forward pass does not. An unset
        `input_scale` passes, since the kernels then scale each token.

        Args:
            name: What the error calls this weight.
            first_expert: The number by which the error calls this weight's first expert.
        """
        check_projection(as_projection(self), name, first_expert)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return as_projection(self).dequantize(dtype)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        return self.map(lambda tensor: tensor.to(device=device), with_input_scale=True)

    def map(
        self,
        change: Callable[..., Tensor],
        *others: "QuantizedWeight",
        with_input_scale: bool = False,
    ) -> "QuantizedWeight":
        """A weight of this format whose tensors have passed through `change`.

        Args:
            change: Takes one of this weight's tensors, then the same one of each of `others`.
            *others: Weights that have the same tensors as this one.
            with_input_scale: Change the input scale too. It has no dimension for the experts.
        """
        changed: dict[str, Any] = {
            name: change(tensor, *(getattr(other, name) for other in others))
            for name, tensor in self.tensors().items()
            if with_input_scale or name != "input_scale"
        }
        return replace(self, **changed)

    def refine_scales(self, block: Extent) -> "QuantizedWeight":
        """The same weights, with scales and zeros repeated onto a finer `block` (rows, depth).

        A side of 0 stays as it is.
        """
        refined = {"scales": self.scales, "zeros": self.zeros}
        for dim, finer in enumerate(block, 1):
            length, current = self.shape[dim], self._block_side(dim)
            if finer in (0, current):
                continue
            if finer < 0 or (current < length and current % finer):
                raise ValueError(
                    f"block={block} does not divide the scales' block, "
                    f"{(self._block_side(1), self._block_side(2))}: use one that does"
                )
            refined = {
                name: None if tensor is None else repeat_scales(tensor, dim, length, current, finer)
                for name, tensor in refined.items()
            }
        return replace(self, **refined)  # type: ignore[arg-type]

    def shard(self, dim: int, rank: int, ranks: int, parts: int = 1) -> "QuantizedWeight":
        """One of `ranks` equal slices along `dim`, taken from each of `parts` (2 for gate_up).

        Nothing is requantised: where a slice cuts a block, scales repeat onto a finer one.
        """
        if dim not in range(-3, 3):
            raise ValueError(f"dim={dim}: use 0 for experts, 1 for rows or 2 for depth")
        dim %= 3
        length = self.shape[dim]
        piece = _piece(length, rank, ranks, parts)

        def cut(scales: Tensor | None, block: int = 0) -> Any:
            if scales is None:
                return None
            if scales.shape[dim] == 1 or ranks == 1:
                return scales.clone(memory_format=torch.contiguous_format)
            block = block or length // scales.shape[dim]
            scales = repeat_scales(scales, dim, length, block, math.gcd(block, piece))
            return shard(scales, dim, rank, ranks, parts)

        if dim == 2 and (packing := FORMATS[self.format].packing):
            slices = (shard(packing.unpack(one), 1, rank, ranks, parts) for one in self.values)
            values = torch.stack([packing.pack(codes) for codes in slices])
        elif piece % (length // self.values.shape[dim]):
            raise ValueError(
                f"a depth of {length} over {ranks} ranks leaves {piece}, and {self.format} weights "
                "come two a byte: use a number of ranks that leaves an even depth"
            )
        else:
            values = shard(self.values, dim, rank, ranks, parts)
        scales, zeros = (cut(tensor, self._block_side(dim)) for tensor in (self.scales, self.zeros))
        overall = cut(self.global_scales)
        return replace(self, values=values, scales=scales, zeros=zeros, global_scales=overall)

    def _block_side(self, dim: int) -> int:
        """How many indices along `dim` share a scale."""
        return (1, *as_projection(self).block)[dim] or self.shape[dim] // self.scales.shape[dim]


Weight = Tensor | QuantizedWeight


def map_weight(change: Callable[..., Tensor], weight: Weight, *others: Any) -> Weight:
    """`QuantizedWeight.map`, for weights that may be plain tensors."""
    return change(weight, *others) if isinstance(weight, Tensor) else weight.map(change, *others)


def repeat_scales(scales: Tensor, dim: int, length: int, block: int, finer: int) -> Tensor:
    """One scale for each `block` of `length` weights along `dim` -> one for each `finer`."""
    return scales.repeat_interleave(-(-block // finer), dim).narrow(dim, 0, -(-length // finer))


def quantize(weight: Weight, format: str, **options: Any) -> QuantizedWeight:
    """Quantise expert weights [E, rows, depth] by rounding to nearest.

    Args:
        weight: In bfloat16, float16 or float32. bf12 takes bfloat16 only. fp7 also takes fp8
            weights, and an `_a8` format those of its 16-bit form, whose tensors it shares.
        format: One of the formats that `QuantizedWeight` lists.
        **options: For int4 and int4_a8, `group_size=128` and `zero_point=False`. For int8,
            `group_size=0`, which is one scale a row. For fp8_tensor, `parts=1` (2 scales gate and
            up apart) and `input_scale=None`. For nvfp4, `parts=1`.
    """
    method = get_format(format).quantize
    if method is None:
        choices = ", ".join(name for name, other in FORMATS.items() if other.quantize)
        raise ValueError(f"format {format!r} is not quantised: use one of {choices}")
    _, *known = inspect.signature(method).parameters
    if unknown := options.keys() - known:
        remedy = f"use {' or '.join(known)}" if known else "it takes none"
        raise ValueError(f"{format} has no option {min(unknown)!r}: {remedy}")
    if isinstance(weight, QuantizedWeight):
        return _convert(weight, get_format(format), options)
    if not isinstance(weight, Tensor):
        raise ValueError(f"weight is a {type(weight).__name__}: pass an unquantised tensor")
    plain_format(weight.dtype, "weight")
    if weight.dim() != 3 or weight.numel() == 0:
        raise ValueError(
            f"weight has shape {list(weight.shape)}: expected [experts, rows, depth], no 0s"
        )
    weight = weight.detach()
    if not weight.is_meta and not torch.stack((weight.amin(), weight.amax())).isfinite().all():
        raise ValueError("weight holds NaN or infinity, which no scale covers: repair it first")
    # One expert at a time bounds the fp32 copies. A scalar is shared by all experts.
    first = method(weight[0], **options)
    out = {name: t.new_empty(len(weight), *t.shape) for name, t in first.items() if t.dim()}
    for expert in range(0 if weight.is_meta else len(weight)):
        tensors = method(weight[expert], **options) if expert else first
        for name, stacked in out.items():
            stacked[expert] = tensors[name]
    quantized = QuantizedWeight(format=format, **(first | out))
    quantized.check_scales()
    return quantized


def _convert(weight: QuantizedWeight, format: Format, options: dict[str, Any]) -> QuantizedWeight:
    source = format.source
    if source is None or source.name != weight.format:
        also = "" if source is None else f", or {source.name} weights"
        raise ValueError(
            f"weight is a QuantizedWeight in {weight.format}: for {format}, pass an unquantised "
            f"tensor{also}"
        )
    if options:
        raise ValueError(
            f"{weight.format} weights keep their groups in {format}: leave out {min(options)!r}"
        )
    if source.convert is None:
        return replace(weight, format=format.name)
    return QuantizedWeight(*source.convert(weight.values, weight.scales), format.name)


def shard(tensor: Tensor, dim: int, rank: int, ranks: int, parts: int = 1) -> Tensor:
    """A contiguous copy of slice `rank` of each of the `parts` that make up `dim`."""
    dim %= tensor.dim()
    sizes = parts, ranks, _piece(tensor.shape[dim], rank, ranks, parts)
    piece = tensor.unflatten(dim, sizes).select(dim + 1, rank)
    return piece.clone(memory_format=torch.contiguous_format).flatten(dim, dim + 1)


def _piece(length: int, rank: int, ranks: int, parts: int) -> int:
    if not 0 <= rank < ranks or parts < 1:
        raise ValueError(
            f"rank={rank}, ranks={ranks}, parts={parts}: use 0 <= rank < ranks and parts >= 1"
        )
    if length % (parts * ranks):
        raise ValueError(
            f"a size of {length // parts} does not split over {ranks} ranks: use a number of "
            "ranks that divides it"
        )
    return length // (parts * ranks)


def as_projection(weight: Weight, bias: Tensor | None = None, what: str = "weight") -> Projection:
    if isinstance(weight, QuantizedWeight):
        optional = weight.zeros, weight.input_scale, weight.global_scales
        return Projection(FORMATS[weight.format], weight.values, weight.scales, bias, *optional)
    if not isinstance(weight, Tensor):
        raise ValueError(f"{what} is a {type(weight).__name__}: pass a tensor or QuantizedWeight")
    return Projection(plain_format(weight.dtype, what), weight, bias=bias)
