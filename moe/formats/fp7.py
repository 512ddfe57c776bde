"""Block fp8 in seven bits: the sign, all 3 mantissa bits, and 3 exponent bits.

A weight's code is the e4m3 number nearest to its fp8 value / 256, and the scales are 256 times
fp8's. Bit 6 of such a code, the exponent's highest, is always zero.

If K is a multiple of 32, `values` are int32. Each 128 weights of a row take 112 bytes, which are
the codes of the first 112. Bit 6 of byte 16 j + i holds bit j of weight 112 + i's code, with the
sign counted as bit 6. A row's last 32, 64 or 96 weights take a byte each.

At any other K nothing is packed, and `values` are the codes as uint8.
"""

import torch
from torch import Tensor

from moe.formats.base import Format, Fp8Activations, MadeFrom, Packing, Quads
from moe.formats.device import fp7 as device
from moe.formats.device.fp7 import CARRIERS, SPARE_BIT, WORDS
from moe.formats.device.quads import SPAN
from moe.formats.fp8 import BLOCK, FP8, quantize_blocks

# fp8 values over their codes. e4m3fnuz ends at 240, so it needs one halving less.
_RATIOS = {torch.float8_e4m3fn: 256.0, torch.float8_e4m3fnuz: 128.0}
_BYTES, _CARRIED = 4 * WORDS.value, SPAN // 8
_SPARE = SPARE_BIT.value


def _quantize(weight: Tensor) -> dict[str, Tensor]:
    fp8 = quantize_blocks(weight, (BLOCK, BLOCK))
    values = fp8["values"]
    return {"values": _from_fp8(values), "scales": fp8["scales"] * _RATIOS[values.dtype]}


def _convert(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    first = _from_fp8(values[0])
    packed = first.new_empty(len(values), *first.shape)
    for expert in range(0 if values.is_meta else len(values)):
        if values[expert].float().isnan().any():
            raise ValueError(f"expert {expert} holds NaN, which fp7 cannot: repair its weights")
        packed[expert] = _from_fp8(values[expert]) if expert else first
    return packed, scales * _RATIOS[values.dtype]


def _from_fp8(values: Tensor) -> Tensor:
    codes = (values.float() / _RATIOS[values.dtype]).to(torch.float8_e4m3fn)
    return _pack(codes.view(torch.uint8))


def _dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    return _unpack(values).view(torch.float8_e4m3fn).float() * scales


def _places(device: torch.device) -> Tensor:
    """The bit of the carried code that each carrier holds, as [7, 1]."""
    carriers = torch.arange(CARRIERS.value, dtype=torch.uint8, device=device)[:, None]
    return carriers + (carriers >= _SPARE)


def _pack(codes: Tensor) -> Tensor:
    """uint8 codes [rows, K] -> `values`."""
    rows, depth = codes.shape
    if depth % 32:
        return codes.contiguous()
    spans = depth // SPAN
    whole = codes[:, : spans * SPAN].reshape(rows, spans, 8, _CARRIED)
    carried = (whole[:, :, -1:] >> _places(codes.device) & 1) << _SPARE
    packed = (whole[:, :, :-1] | carried).flatten(1)
    return torch.cat((packed, codes[:, spans * SPAN :]), 1).contiguous().view(torch.int32)


def _unpack(values: Tensor) -> Tensor:
    if values.dtype == torch.uint8:
        return values
    stored, spans = values.contiguous().view(torch.uint8), values.shape[1] // WORDS.value
    whole = stored[:, : spans * _BYTES].reshape(len(stored), spans, CARRIERS.value, _CARRIED)
    bits = (whole >> _SPARE & 1) << _places(values.device)
    codes = torch.cat((whole & 0xFF - (1 << _SPARE), bits.sum(2, True, dtype=torch.uint8)), 2)
    return torch.cat((codes.flatten(1), stored[:, spans * _BYTES :]), 1)


def _depth(values: Tensor) -> int:
    if values.dtype == torch.uint8:
        return values.shape[-1]
    return values.shape[-1] // WORDS.value * SPAN + values.shape[-1] % WORDS.value * 4


FP7 = Format(
    "fp7",
    7,
    (torch.int32, torch.uint8),
    device.load,
    device.step,
    fp8=Fp8Activations(
        device.fp8_step, 6.0, quads=Quads(device.unpack, 0.7, unpack_runs=device.unpack_runs)
    ),
    widening_cost=2.7,
    block=FP8.block,
    scaling=FP8.scaling,
    quantize=_quantize,
    dequantize=_dequantize,
    packing=Packing(
        _pack,
        _unpack,
        {torch.int32: (WORDS.value, (0, 8, 16, 24)), torch.uint8: (1, (0,))},
        _depth,
    ),
    source=MadeFrom(FP8.name, _convert),
)
