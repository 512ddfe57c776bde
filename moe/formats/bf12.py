"""bf16 in 12 bits: the sign, all 7 mantissa bits, and 4 exponent bits.

A row's scale is the power of two under its largest weight. A weight's code is the bf16 number
weight / scale * 2 ** -112, whose upper four exponent bits are always zero; the smallest are
subnormal. So a code is a low byte, and a nibble of the sign and three exponent bits.

If the depth is a multiple of 32, `values` are int32, 12 for each 32 weights: four `first`, four
`second`, four `nibbles`. Word c of each belongs to the thread that a matrix instruction asks for
weights 8i + 2c and 8i + 2c + 1. `first` has their low bytes for i = 0, 1 and `second` for i = 2, 3.
`nibbles & 0x87878787` gives `first`'s high bytes, and `second`'s after a rotation left by four.

At any other depth they are uint8, three for each two weights: the first's low byte, both nibbles,
the second's low byte. An odd row has no last byte.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.formats.base import Format, Packing, Pairs, Scaling
from moe.formats.device import unpacking
from moe.formats.device.unpacking import DROPPED
from moe.formats.packing import one_a_row

GROUP = 32
_LEAST_NORMAL, _SUBNORMAL_STEP = 2.0**-14, 2.0**-21  # as shares of the scale


def _quantize(weight: Tensor) -> dict[str, Tensor]:
    if weight.dtype != torch.bfloat16:
        raise ValueError(
            f"the weights are {weight.dtype}, and bf12 packs bfloat16: cast them to bfloat16 first "
            "if that rounding is acceptable, or use another format"
        )
    # A scale under 2 ** -112 would gain nothing, since bf16 itself ends there.
    exponents = (weight.abs().amax(1, keepdim=True).view(torch.int16).int() >> 7).clamp_min(15)
    scales = (exponents << 23).view(torch.float32)
    sizes = weight.float().abs() / scales
    normal = (sizes.view(torch.int32) >> 16) - (DROPPED << 7)
    codes = torch.where(sizes < _LEAST_NORMAL, (sizes / _SUBNORMAL_STEP).round().int(), normal)
    return {"values": _pack(codes | weight.signbit().int() << 11), "scales": scales}


def _dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    codes = _unpack(values)
    sizes = codes & 0x7FF
    normal = (sizes + (DROPPED << 7) << 16).view(torch.float32)
    return (
        torch.where(sizes < 128, sizes * _SUBNORMAL_STEP, normal) * (1 - 2 * (codes >> 11)) * scales
    )


def _pack(codes: Tensor) -> Tensor:
    """int32 codes [rows, depth], with the sign in bit 11 -> `values`."""
    rows, depth = codes.shape
    low, nibbles = codes & 255, codes >> 8
    if depth % GROUP:
        low, nibbles = (F.pad(t, (0, depth % 2)).unflatten(1, (-1, 2)) for t in (low, nibbles))
        triples = torch.stack((low[..., 0], nibbles[..., 0] | nibbles[..., 1] << 4, low[..., 1]), 2)
        return triples.flatten(1)[:, : (3 * depth + 1) // 2].to(torch.uint8).contiguous()
    first, second, high, rotated = (
        half
        for plane in (low, nibbles & 7 | nibbles >> 3 << 7)
        for half in _words(plane.reshape(rows, -1, 2, 2, 4, 2).transpose(3, 4)).unbind(2)
    )
    return torch.stack((first, second, high | _rotate(rotated, 28)), 2).flatten(1)


def _unpack(values: Tensor) -> Tensor:
    if values.dtype == torch.uint8:
        triples = F.pad(values.int(), (0, -values.shape[1] % 3)).unflatten(1, (-1, 3))
        first, nibbles, second = triples.unbind(2)
        codes = torch.stack((first | (nibbles & 15) << 8, second | nibbles >> 4 << 8), 2)
        return codes.flatten(1)[:, : 2 * values.shape[1] // 3]
    first, second, nibbles = values.unflatten(1, (-1, 3, 4)).unbind(2)
    low, high = (
        torch.stack(halves, 2).view(torch.uint8).unflatten(3, (4, 2, 2)).transpose(3, 4).int()
        for halves in ((first, second), (nibbles, _rotate(nibbles, 4)))
    )
    return (low | (high & 7) << 8 | high >> 7 << 11).flatten(1)


def _words(numbers: Tensor) -> Tensor:
    """[..., 2, 2] bytes -> [...] words."""
    return numbers.to(torch.uint8).contiguous().flatten(-2).view(torch.int32).squeeze(-1)


def _rotate(words: Tensor, left: int) -> Tensor:
    return words << left | words >> (32 - left) & (1 << left) - 1


BF12 = Format(
    "bf12",
    12,
    (torch.int32, torch.uint8),
    unpacking.load,
    unpacking.step,
    pairs=Pairs(unpacking.widen_groups, 1.0, by_lane=True),
    widening_cost=1.4,
    block=(1, 0),
    scaling=Scaling(one_a_row, "[E, rows, 1]"),
    quantize=_quantize,
    dequantize=_dequantize,
    packing=Packing(_pack, _unpack, {torch.int32: (12, (0,)), torch.uint8: (3, (0, 2))}),
    activations=(torch.bfloat16,),
)
