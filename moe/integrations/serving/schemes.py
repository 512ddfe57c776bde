"""One row for each way in which checkpoints store experts: our format, and the way into it.

A server stacks a checkpoint's matrices, and cuts out its rank's part. `Scheme.convert` takes those
stacks. It requantises nothing, and only views the tensors whose layout is already ours.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe.formats.base import Extent
from moe.formats.packing import LARGEST_GROUP, pack_nibbles, unpack_nibbles
from moe.formats.weight import QuantizedWeight, Weight
from moe.hf.checkpoint import decoders

PROJECTIONS = {"w13": "gate_up", "w2": "down"}  # Both servers' names for them, and ours.
FP8_BLOCK_SIDES = (32, 64, 128)
_AWQ_ROWS = [0, 2, 4, 6, 1, 3, 5, 7]  # Each nibble of an AWQ word holds this one of eight rows.


class Loaded(NamedTuple):
    """One projection's tensors, in the checkpoint's layout, with the experts first."""

    values: Tensor
    scales: Any = None
    zeros: Any = None
    global_scales: Any = None  # [E], or [E, 2] for gate and up apart
    input_scale: Tensor | None = None  # one element


def _unchanged(ours: Loaded) -> Loaded:
    return ours


@dataclass(frozen=True)
class Scheme:
    name: str  # for messages
    format: str
    convert: Callable[[Loaded], Weight]
    # This turns our values and scales back into the checkpoint's, for an update or for saving.
    restore: Callable[[Loaded], Loaded] = _unchanged

    def refusal(self, block: Extent = (0, 0), zero_points: bool = False) -> str | None:
        """Why the back ends decline it, with one scale for each `block` (rows, K) of weights."""
        if self.format == "fp8" and not set(block) <= set(FP8_BLOCK_SIDES):
            return f"the kernels do not take fp8 blocks of {list(block)}"
        group = block[1]
        if self.format in ("int4", "int8") and (group & (group - 1) or group > LARGEST_GROUP):
            return f"the kernels take groups of a power of two up to {LARGEST_GROUP}, not {group}"
        if zero_points and self.format != "int4":
            return f"the kernels do not take {self.format} weights with zero points"
        return None


def _fp8_blocks(loaded: Loaded) -> Weight:
    return QuantizedWeight(loaded.values, decoders.float_scales(loaded.scales), "fp8")


def _fp8_rows(format: str) -> Callable[[Loaded], Weight]:
    def convert(loaded: Loaded) -> Weight:
        scales = decoders.float_scales(loaded.scales).view(len(loaded.values), -1, 1)
        return QuantizedWeight(loaded.values, scales, format, input_scale=loaded.input_scale)

    return convert


def _exponents(scales: Tensor) -> Tensor:
    """E8M0 bytes, also from scales that a server has cast to floats."""
    if scales.element_size() == 1:
        return scales.view(torch.uint8)
    return (scales.float().view(torch.int32) >> 23).to(torch.uint8)


def _mxfp4(loaded: Loaded) -> Weight:
    return QuantizedWeight(loaded.values.view(torch.uint8), _exponents(loaded.scales), "mxfp4")


def _mxfp8(loaded: Loaded) -> Weight:
    return QuantizedWeight(loaded.values, _exponents(loaded.scales), "mxfp8")


def _nvfp4(loaded: Loaded) -> Weight:
    overall = loaded.global_scales.float().view(len(loaded.values), -1, 1)
    values = loaded.values.view(torch.uint8)
    return QuantizedWeight(values, loaded.scales, "nvfp4", global_scales=overall)


def _nvfp4_divided(loaded: Loaded) -> Weight:
    return _nvfp4(loaded._replace(global_scales=loaded.global_scales.float().reciprocal()))


def _bytes(words: Tensor) -> Tensor:
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _packed_int4(loaded: Loaded) -> Weight:
    """Words or bytes of codes along K, and of zero points along the rows."""
    values, zeros = loaded.values.view(torch.uint8), loaded.zeros
    if zeros is not None:
        zeros = unpack_nibbles(_bytes(zeros.mT)).mT[:, : values.shape[1]].contiguous()
    return QuantizedWeight(values, loaded.scales, "int4", zeros)


def _packed_int8(loaded: Loaded) -> Weight:
    """Words or bytes along K. Each byte is the value plus 128."""
    values = (loaded.values.view(torch.uint8) ^ 128).view(torch.int8)
    return QuantizedWeight(values, loaded.scales, "int8")


def _transposed(convert: Callable[[Loaded], Weight]) -> Callable[[Loaded], Weight]:
    """Symmetric GPTQ is compressed-tensors' layout with K before the rows."""
    return lambda loaded: convert(
        Loaded(loaded.values.mT.contiguous(), loaded.scales.mT.contiguous())
    )


def _restore_int8(ours: Loaded) -> Loaded:
    return ours._replace(values=ours.values.view(torch.uint8) ^ 128)


def _restore_gptq(ours: Loaded) -> Loaded:
    return Loaded(ours.values.view(torch.int32).mT.contiguous(), ours.scales.mT.contiguous())


def _restore_awq(ours: Loaded) -> Loaded:
    codes = unpack_nibbles(ours.values).mT.unflatten(2, (-1, 8))[..., _AWQ_ROWS]
    return Loaded(pack_nibbles(codes.flatten(2)).contiguous(), ours.scales.mT.contiguous())


def _awq(loaded: Loaded) -> Weight:
    """The values are int32 [E, K, rows / 8]. Decoding by expert bounds the scratch memory."""
    depth, (_, groups, rows) = loaded.values.shape[1], loaded.scales.shape
    decode = decoders.Awq(-(-depth // groups))
    stored = (
        decoders.MatrixTensors("an expert", rows, depth, {"qweight": v, "scales": s, "qzeros": z})
        for v, s, z in zip(loaded.values, loaded.scales, loaded.zeros, strict=True)
    )
    first, *others = map(decode, stored)
    return first.map(lambda *tensors: torch.cat(tensors), *others)


BF16 = Scheme("bf16", "bf16", lambda loaded: loaded.values)
FP16 = Scheme("fp16", "fp16", lambda loaded: loaded.values)
FP32 = Scheme("fp32", "fp32", lambda loaded: loaded.values)
FP8_BLOCK = Scheme("block fp8", "fp8", _fp8_blocks)
FP8_CHANNEL = Scheme("fp8 by channel", "fp8_channel", _fp8_rows("fp8_channel"))
FP8_TENSOR = Scheme("fp8 by tensor", "fp8_tensor", _fp8_rows("fp8_tensor"))
MXFP4 = Scheme("mxfp4", "mxfp4", _mxfp4)
MXFP8 = Scheme("mxfp8", "mxfp8", _mxfp8)
MODELOPT_NVFP4 = Scheme("ModelOpt nvfp4", "nvfp4", _nvfp4)
COMPRESSED_NVFP4 = Scheme("compressed-tensors nvfp4", "nvfp4", _nvfp4_divided)
COMPRESSED_INT4 = Scheme("compressed-tensors int4", "int4", _packed_int4)
COMPRESSED_INT8 = Scheme("compressed-tensors int8", "int8", _packed_int8, _restore_int8)
GPTQ_INT4 = Scheme("GPTQ int4", "int4", _transposed(_packed_int4), _restore_gptq)
GPTQ_INT8 = Scheme(
    "GPTQ int8", "int8", _transposed(_packed_int8), lambda ours: _restore_gptq(_restore_int8(ours))
)
AWQ = Scheme("AWQ", "int4", _awq, _restore_awq)


def integer_scheme(bits: int, gptq: bool = False) -> Scheme | None:
    """The scheme of packed integers in compressed-tensors' layout or GPTQ's, if we have one."""
    by_bits = {4: GPTQ_INT4, 8: GPTQ_INT8} if gptq else {4: COMPRESSED_INT4, 8: COMPRESSED_INT8}
    return by_bits.get(bits)


def tensors_of(weight: Weight) -> dict[str, Tensor]:
    """A plain or quantised weight's tensors, under the names of `Loaded`'s fields."""
    return {"values": weight} if isinstance(weight, Tensor) else weight.tensors()


def weight_from(tensors: dict[str, Tensor], format: str) -> Weight:
    """The inverse of `tensors_of`."""
    return QuantizedWeight(format=format, **tensors) if "scales" in tensors else tensors["values"]


def own_scheme(format: str) -> Scheme:
    """For tensors that `moe.quantize` has made, as in a server's online quantisation."""
    return Scheme(
        f"online {format}",
        format,
        lambda it: QuantizedWeight(it.values, it.scales, format, global_scales=it.global_scales),
    )


UNQUANTIZED = {torch.bfloat16: BF16, torch.float16: FP16, torch.float32: FP32}
SCHEMES = (
    BF16, FP16, FP32, FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, MXFP4, MXFP8, MODELOPT_NVFP4,
    COMPRESSED_NVFP4, COMPRESSED_INT4, COMPRESSED_INT8, GPTQ_INT4, GPTQ_INT8, AWQ,
)  # fmt: skip
