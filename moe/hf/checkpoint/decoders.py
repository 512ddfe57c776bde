"""One matrix [rows, depth] as each scheme stores it, turned into a weight [1, rows, depth].

`depth` is the GEMM's K. Nothing is requantised. Tensors that are already in our layout are viewed.
"""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from moe.formats.mxfp4 import exponent_scales
from moe.formats.packing import pack_nibbles, unpack_nibbles
from moe.formats.weight import QuantizedWeight

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_FP4 = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight columns sits in its int32


@dataclass
class MatrixTensors:
    """A matrix's tensors, by the last part of their names. A decoder must take them all."""

    name: str
    rows: int
    depth: int
    tensors: dict[str, Tensor]

    def take(self, part: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> Tensor:
        """The tensor, checked. Dimensions of size 1 may be present or not."""
        if part not in self.tensors:
            raise ValueError(
                f"{self.name} has no {part}, which its quantization_config implies: check that "
                "config.json belongs to these weights"
            )
        tensor = self.tensors.pop(part)
        if tensor.dtype not in dtypes or _squeezed(tensor.shape) != _squeezed(shape):
            raise ValueError(
                f"{self.name}: {part} is {tensor.dtype} {list(tensor.shape)}, but the config "
                f"implies {dtypes[0]} {list(shape)}: check config.json and the overrides"
            )
        return tensor.reshape(shape)

    def parts(self, scale: str) -> int:
        """2 if gate and up, in one matrix, each have their own overall `scale`; else 1."""
        return 2 if scale in self.tensors and self.tensors[scale].numel() == 2 else 1

    def groups(self, size: int) -> int:
        return -(-self.depth // (size or self.depth))


class Decoder(Protocol):
    format: ClassVar[str]

    def __call__(self, stored: MatrixTensors) -> QuantizedWeight: ...


def float_scales(scales: Tensor) -> Tensor:
    """As fp32. A scale of one byte is an exponent, whichever type holds it."""
    if scales.dtype in _EXPONENTS:
        return exponent_scales(scales.view(torch.uint8))
    return scales if scales.dtype == torch.float32 else scales.float()


def plain(stored: MatrixTensors) -> Tensor:
    return stored.take("weight", FLOATS, 1, stored.rows, stored.depth)


@dataclass(frozen=True)
class Fp8Blocks:
    format: ClassVar[str] = "fp8"
    rows: int
    depth: int

    def __call__(self, stored: MatrixTensors) -> QuantizedWeight:
        return _fp8(stored, self.format, -(-stored.rows // self.rows), stored.groups(self.depth))


class Fp8Channel:
    format: ClassVar[str] = "fp8_channel"

    def __call__(self, stored: MatrixTensors) -> QuantizedWeight:
        return _fp8(stored, self.format, stored.rows, 1)


@dataclass(frozen=True)
class Fp8Tensor:
    format: ClassVar[str] = "fp8_tensor"
    static: bool  # The loader then sets one input scale for all experts.

    def __call__(self, stored: MatrixTensors) -> QuantizedWeight:
        return _fp8(stored, self.format, stored.parts("weight_scale"), 1)


@dataclass(frozen=True)
class Int8:
    format: ClassVar[str] = "int8"
    group: int

    def __call__(self, stored: MatrixTensors) -> QuantizedWeight:
        rows, depth = stored.rows, stored.depth
        if "weight_packed" in stored.tensors:  # four to an int32, each stored plus 128
            words = stored.take("weight_packed", (torch.int32,), 1, rows, -(-depth // 4))
            values = (_bytes(words)[..., :depth] ^ 128).view(torch.int8)
        else:
            values = stored.take("weight", (torch.int8,), 1, rows, depth)
        return QuantizedWeight(values, _compressed_scales(stored, self.group, True), "int8")


@dataclass(frozen=True)
class PackedInt4:
    """compressed-tensors: eight codes to an int32 along the depth, lowest nibble first."""

    format: ClassVar[str] = "int4"
    group: int
    symmetric: bool

    def __call__(self, stored: MatrixTensors) -> QuantizedWeight:
        rows, depth, zeros = stored.rows, stored.depth, None
        words = stored.take("weight_packed", (torch.int32,), 1, rows, -(-depth // 8))
        scales = _compressed_scales(stored, self.group, self.symmetric)
        if not self.symmetric:  # Zero points are packed along the rows.
            packed = stored.take(
                "weight_zero_point", (torch.int32,), -(-rows // 8), scales.shape[2]
            )
            zeros = _nibbles(packed.T).T[None, :rows].contiguous()
        return QuantizedWeight(_bytes(words)[..., : depth // 2], scales, "int4", zeros)


@dataclass(frozen=True)
class Awq:
    """[depth, rows], eight codes to an int32 along the rows, in a shuffled order."""

    format: ClassVar[str] = "int4"
    group: int

    def __call__(self, stored: MatrixTensors) -> QuantizedWeight:
        def codes(part: str, length: int) -> Tensor:
            words = stored.take(part, (torch.int32,), length, stored.rows // 8)
            return _nibbles(words).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T

        values = pack_nibbles(codes("qweight", stored.depth).contiguous())
        return _int4(stored, values, codes("qzeros", stored.groups(self.group)))


@dataclass(frozen=True)
class Gptq:
    """[depth, rows], eight codes to an int32 along the depth; zero points along the rows."""

    format: ClassVar[str] = "int4"
    group: int
    first_layout: bool

    def __call__(self, stored: MatrixTensors) -> QuantizedWeight:
        _check_order(stored, "g_idx", self.group)
        words = stored.take("qweight", (torch.int32,), stored.depth // 8, stored.rows)
        zeros = stored.take("qzeros", (torch.int32,), stored.groups(self.group), stored.rows // 8)
        if self.first_layout:  # It subtracts from whole words, so a 0 borrows from its neighbour.
            zeros = zeros + 0x11111111
        return _int4(stored, _bytes(words.T), _nibbles(zeros).T)


class Mxfp4:
    format: ClassVar[str] = "mxfp4"

    def __call__(self, stored: MatrixTensors) -> QuantizedWeight:
        shape = 1, stored.rows, stored.groups(32)
        if "blocks" not in stored.tensors:
            return QuantizedWeight(_fp4(stored), _exponents(stored), self.format)
        blocks = stored.take("blocks", (torch.uint8,), *shape, 16)
        values = blocks.flatten(2)[..., : stored.depth // 2]
        return QuantizedWeight(values, stored.take("scales", (torch.uint8,), *shape), "mxfp4")


class Mxfp8:
    format: ClassVar[str] = "mxfp8"

    def __call__(self, stored: MatrixTensors) -> QuantizedWeight:
        values = stored.take("weight", _FP8[:1], 1, stored.rows, stored.depth)
        return QuantizedWeight(values, _exponents(stored), self.format)


@dataclass(frozen=True)
class Nvfp4:
    format: ClassVar[str] = "nvfp4"
    divides: bool  # compressed-tensors divides by its overall scale; ModelOpt multiplies by its.

    def __call__(self, stored: MatrixTensors) -> QuantizedWeight:
        values, name = _fp4(stored), "weight_global_scale" if self.divides else "weight_scale_2"
        scales = stored.take("weight_scale", _FP8[:1], 1, stored.rows, stored.groups(16))
        overall = stored.take(name, FLOATS, 1, stored.parts(name), 1).float()
        overall = overall.reciprocal() if self.divides else overall
        return QuantizedWeight(values, scales, self.format, global_scales=overall)


def _fp4(stored: MatrixTensors) -> Tensor:
    part = "weight_packed" if "weight_packed" in stored.tensors else "weight"
    stored.tensors.pop("weight_shape", None)
    return stored.take(part, _FP4, 1, stored.rows, stored.depth // 2).view(torch.uint8)


def _exponents(stored: MatrixTensors) -> Tensor:
    scales = stored.take("weight_scale", _EXPONENTS, 1, stored.rows, stored.groups(32))
    return scales.view(torch.uint8)


def _fp8(stored: MatrixTensors, format: str, *grid: int) -> QuantizedWeight:
    values = stored.take("weight", _FP8, 1, stored.rows, stored.depth)
    scales = stored.take("weight_scale", (*FLOATS, *_EXPONENTS), 1, *grid)
    return QuantizedWeight(values, float_scales(scales), format)


def _int4(stored: MatrixTensors, values: Tensor, zeros: Tensor) -> QuantizedWeight:
    scales = stored.take("scales", FLOATS, zeros.shape[1], stored.rows).T
    return QuantizedWeight(
        values[None], scales[None].contiguous(), "int4", zeros[None].contiguous()
    )


def _compressed_scales(stored: MatrixTensors, group: int, symmetric: bool) -> Tensor:
    _check_order(stored, "weight_g_idx", group)
    stored.tensors.pop("weight_shape", None)
    zeros = stored.tensors.get("weight_zero_point")
    if symmetric and zeros is not None and not zeros.any():  # Older versions save them anyway.
        del stored.tensors["weight_zero_point"]
    return stored.take("weight_scale", FLOATS, 1, stored.rows, stored.groups(group))


def _check_order(stored: MatrixTensors, part: str, group: int) -> None:
    order = stored.tensors.pop(part, None)
    in_order = torch.arange(stored.depth, device="cpu") // (group or stored.depth)
    if order is not None and not torch.equal(order.long(), in_order):
        raise ValueError(
            f"{stored.name}: {part} shows activation reordering (desc_act, actorder), which is not "
            "supported: use a checkpoint that was quantised without it"
        )


def _bytes(words: Tensor) -> Tensor:
    """int32 [..., n] -> uint8 [..., 4n], lowest byte first."""
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _nibbles(words: Tensor) -> Tensor:
    return unpack_nibbles(_bytes(words))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
