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
import triton
import triton.language as tl
from torch import Tensor

from moe.formats.base import Format, Packing, Pairs, Scaling
from moe.formats.device.bits import constant
from moe.formats.device.operands import Block, Matrix, Rows, load_activations, product, weight_rows
from moe.formats.device.pairs import as_floats, bits_of, multiply, pick_bytes, signed
from moe.formats.packing import one_a_row

GROUP = 32
_DROPPED = 112  # from a bf16 exponent
_LEAST_NORMAL, _SUBNORMAL_STEP = 2.0**-14, 2.0**-21  # as shares of the scale
_LIFT = tl.constexpr(2.0**_DROPPED)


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
    normal = (sizes.view(torch.int32) >> 16) - (_DROPPED << 7)
    codes = torch.where(sizes < _LEAST_NORMAL, (sizes / _SUBNORMAL_STEP).round().int(), normal)
    return {"values": _pack(codes | weight.signbit().int() << 11), "scales": scales}


def _dequantize(values: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    codes = _unpack(values)
    sizes = codes & 0x7FF
    normal = (sizes + (_DROPPED << 7) << 16).view(torch.float32)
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


@triton.jit
def _pair(low: tl.tensor, high: tl.tensor, HALF: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Two codes, from one half of the words of their low and their high bytes."""
    if PTX > 0:
        codes = pick_bytes(low, high, 0x5140 + 0x2222 * HALF)
        pair = multiply(codes, bits_of(_LIFT, _LIFT, tl.bfloat16), tl.bfloat16)
    else:
        low, high = low >> 16 * HALF, high >> 16 * HALF
        pair = low & 0xFF | (high & 0xFF | low & 0xFF00) << 8 | (high & 0xFF00) << 16
    return pair


@triton.jit
def _widen_groups(
    first: tl.tensor, second: tl.tensor, nibbles: tl.tensor, PTX: tl.constexpr
) -> tl.tensor:
    """Words [rows, groups, 4] -> pairs [rows, 16 * groups]. Without PTX they are still codes."""
    high = nibbles & signed(0x87878787)
    rotated = (nibbles << 4 | nibbles >> 28 & 15) & signed(0x87878787)
    pairs = tl.join(
        tl.join(_pair(first, high, 0, PTX), _pair(second, rotated, 0, PTX)),
        tl.join(_pair(first, high, 1, PTX), _pair(second, rotated, 1, PTX)),
    )
    return pairs.permute(0, 1, 3, 4, 2).reshape(first.shape[0], 16 * first.shape[1])


@triton.jit
def _as_weights(first: tl.tensor, second: tl.tensor, nibbles: tl.tensor, w: Matrix) -> tl.tensor:
    weights = as_floats(_widen_groups(first, second, nibbles, w.ptx), tl.bfloat16)
    if w.ptx == 0:
        weights *= constant(_LIFT, tl.bfloat16)
    return weights


@triton.jit
def _row_starts(w: Matrix, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return (
        w.data + expert.to(tl.int64) * w.stride_expert + rows[:, None].to(tl.int64) * w.stride_row
    )


@triton.jit
def _load(
    w: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Each thread loads whole groups, a plane at a time, and L1 joins the pieces."""
    starts = _row_starts(w, expert, rows)
    if w.data.dtype.element_ty == tl.uint8 or TILE.block_k < 32:
        depths = k + tl.arange(0, TILE.block_k)[None, :]
        weights = _load_singly(starts, w, depths, present[:, None] & (depths < w.depth))
    else:
        SHAPE: tl.constexpr = (rows.shape[0], TILE.block_k // 32, 4)
        lanes, mask = tl.arange(0, TILE.block_k // 8)[None, :], present[:, None]
        if not w.even_depth:
            mask = mask & (lanes // 4 < (w.depth - k) // 32)
        words = starts + ((k // 32 + lanes // 4) * 12 + lanes % 4).to(tl.int64) * w.stride_depth
        first = tl.load(words, mask, 0).reshape(SHAPE)
        second = tl.load(words + 4 * w.stride_depth, mask, 0).reshape(SHAPE)
        nibbles = tl.load(words + 8 * w.stride_depth, mask, 0).reshape(SHAPE)
        weights = _as_weights(first, second, nibbles, w)
    return weights


@triton.jit
def _load_coalesced(
    starts, w: Matrix, present: tl.tensor, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Two groups as three whole sectors. A pipelined load bypasses L1, and crawls on halves."""
    first, second = _load_sectors(starts, w, present, k, 0, TILE)
    nibbles, next_first = _load_sectors(starts, w, present, k, 1, TILE)
    next_second, next_nibbles = _load_sectors(starts, w, present, k, 2, TILE)
    return _as_weights(
        _in_turn(first, next_first),
        _in_turn(second, next_second),
        _in_turn(nibbles, next_nibbles),
        w,
    )


@triton.jit
def _load_sectors(
    starts, w: Matrix, present: tl.tensor, k: tl.tensor, SECTOR: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    lanes, mask = tl.arange(0, TILE.block_k // 8)[None, :], present[:, None]
    if not w.even_depth:
        mask = mask & (lanes // 8 < (w.depth - k) // 64)
    words = (
        starts
        + (((k // 64 + lanes // 8) * 3 + SECTOR) * 8 + lanes % 8).to(tl.int64) * w.stride_depth
    )
    halves = tl.load(words, mask, 0).reshape(present.shape[0], TILE.block_k // 64, 2, 4)
    return halves.permute(0, 1, 3, 2).split()


@triton.jit
def _in_turn(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.join(even, odd).permute(0, 1, 3, 2).reshape(even.shape[0], 2 * even.shape[1], 4)


@triton.jit
def _load_singly(starts, w: Matrix, depths: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each weight by itself, which is slow, and takes any layout and any step."""
    if w.data.dtype.element_ty == tl.uint8:
        triples = starts + (depths // 2 * 3).to(tl.int64) * w.stride_depth
        low = tl.load(triples + depths % 2 * 2 * w.stride_depth, mask, 0).to(tl.int32)
        nibbles = tl.load(triples + w.stride_depth, mask, 0).to(tl.int32) >> depths % 2 * 4
        high = nibbles & 7 | (nibbles & 8) << 4
    else:
        words = starts + (depths // 32 * 12 + depths // 2 % 4).to(tl.int64) * w.stride_depth
        half, shift = depths // 16 % 2, (depths // 8 % 2 * 2 + depths % 2) * 8
        low = tl.load(words + 4 * half * w.stride_depth, mask, 0) >> shift & 255
        nibbles = tl.load(words + 8 * w.stride_depth, mask, 0)
        high = tl.where(half == 0, nibbles, nibbles << 4 | nibbles >> 28 & 15) >> shift & 0x87
    codes = (low | high << 8).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return codes * constant(_LIFT, tl.bfloat16)


@triton.constexpr_function
def _ends_in_half(words: object) -> bool:
    """Whether a row has an odd number of groups. `size` makes such a length a constant."""
    return isinstance(words, int) and words % 24 != 0


@triton.jit
def _step(
    acc: tl.tensor, a: Rows, w: Matrix, block: Block, k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    rows, present = weight_rows(w, block.column, TILE)
    activations = load_activations(a, w, block, k, TILE)
    if w.data.dtype.element_ty == tl.uint8 or TILE.block_k < 64 or _ends_in_half(w.stored_depth):
        weights = _load(w, block.expert, rows, present, k, TILE)
    else:
        weights = _load_coalesced(_row_starts(w, block.expert, rows), w, present, k, TILE)
    return product(activations, weights, acc, TILE)


BF12 = Format(
    "bf12",
    12,
    (torch.int32, torch.uint8),
    _load,
    _step,
    pairs=Pairs(_widen_groups, 1.0, by_lane=True),
    widening_cost=1.4,
    block=(1, 0),
    scaling=Scaling(one_a_row, "[E, rows, 1]"),
    quantize=_quantize,
    dequantize=_dequantize,
    packing=Packing(_pack, _unpack, {torch.int32: (12, (0,)), torch.uint8: (3, (0, 2))}),
    activations=(torch.bfloat16,),
)
