"""Every way to quantise, cases built on them, and a dequantisation that shares no code."""

import math
from dataclasses import replace

import torch

import moe
from tests.support.cases import make_case

SCHEMES = {
    "fp8": ("fp8", {}),
    "fp8_channel": ("fp8_channel", {}),
    "fp8_tensor": ("fp8_tensor", {}),
    "fp8_tensor_static": ("fp8_tensor", {"parts": 2, "input_scale": 0.1}),
    "int8": ("int8", {}),
    "int8_32": ("int8", {"group_size": 32}),
    "int4": ("int4", {}),
    "int4_32_zeros": ("int4", {"group_size": 32, "zero_point": True}),
    "int4_row_zeros": ("int4", {"group_size": 0, "zero_point": True}),
    "mxfp4": ("mxfp4", {}),
    "nvfp4": ("nvfp4", {"parts": 2}),
    "mxfp8": ("mxfp8", {}),
    "bf12": ("bf12", {}),
    "fp7": ("fp7", {}),
    "mxfp4_a8": ("mxfp4_a8", {}),
    "int4_a8": ("int4_a8", {}),
    "int4_a8_row_zeros": ("int4_a8", {"group_size": 0, "zero_point": True}),
}
FP8_SCHEMES = [name for name in SCHEMES if name.startswith("fp8")]
UNPACKED_TO_FP8 = [name for name in SCHEMES if name == "fp7" or "_a8" in name]


def quantized(weight, scheme):
    format, options = SCHEMES[scheme]
    return moe.quantize(weight.bfloat16() if format == "bf12" else weight, format, **options)


def uneven(weight):
    """Sizes and means that vary by expert, half, row and depth, so that a misplaced scale shows."""
    experts, rows, depth = weight.shape

    def sizes(*shape):
        return 2 ** (1.6 * torch.rand(shape, device=weight.device) - 0.8)

    along_depth = sizes(experts, rows, depth // 32 + 1).repeat_interleave(32, 2)[..., :depth]
    halves = 0.5 + 0.5 * (torch.arange(rows, device=weight.device) < rows // 2)[:, None]
    shifted = weight + (along_depth.roll(1, 1) - 1.05) * depth**-0.5
    factor = along_depth * halves * sizes(experts, rows, 1) * sizes(experts, 1, 1)
    return (shifted * factor).to(weight.dtype)


def scheme_case(device, scheme, tokens=9, hidden=320, inner=160, *, dtype="bf16", **options):
    case = make_case(device, tokens, hidden, inner, 3, 2, format=dtype, **options)
    gate_up, down = (quantized(uneven(weight), scheme) for weight in (case.gate_up, case.down))
    return replace(case, gate_up=gate_up, down=down)


def each_tensor(case, change):
    """The case with `change` applied to the values, scales and zero points of both weights."""
    gate_up, down = (
        replace(weight, **{n: change(t) for n, t in weight.tensors().items() if t.dim() == 3})
        for weight in (case.gate_up, case.down)
    )
    return replace(case, gate_up=gate_up, down=down)


def as_fnuz(weight):
    """The same numbers in AMD's fp8, converted the way serving engines do."""
    bits = weight.values.view(torch.uint8)
    values = torch.where(bits == 0x80, 0, bits).view(torch.float8_e4m3fnuz)
    static = None if weight.input_scale is None else 2 * weight.input_scale
    return replace(weight, values=values, scales=2 * weight.scales, input_scale=static)


def small_float(code, exponent_bits, mantissa_bits, bias):
    sign, rest = divmod(code, 2 ** (exponent_bits + mantissa_bits))
    exponent, mantissa = divmod(rest, 2**mantissa_bits)
    fraction = (exponent > 0) + mantissa / 2**mantissa_bits
    return (-1) ** sign * math.ldexp(fraction, max(exponent, 1) - bias)


def bf12_code(stored, depth):
    if stored.dtype == torch.uint8:
        at, odd = depth // 2 * 3, depth % 2
        return stored[at + 2 * odd].item() | (stored[at + 1].item() >> 4 * odd & 15) << 8
    group, i, lane = depth // 32, depth % 32 // 8, depth % 8 // 2
    low, nibbles = (stored[12 * group + 4 * plane + lane].item() % 2**32 for plane in (i // 2, 2))
    nibbles = nibbles << 4 | nibbles >> 28 if i > 1 else nibbles
    low, high = (word >> 8 * (i % 2 * 2 + depth % 2) & 255 for word in (low, nibbles))
    return low | (high & 7) << 8 | high >> 7 << 11


def fp7_code(stored, depth):
    data, (span, place) = stored.view(torch.uint8).tolist(), divmod(depth, 128)
    if stored.dtype == torch.uint8:
        return data[depth]
    if place < 112:
        return data[112 * span + place] & 0xBF
    bits = [data[112 * span + 16 * j + place - 112] >> 6 & 1 for j in range(7)]
    return sum(bit << to for bit, to in zip(bits, (0, 1, 2, 3, 4, 5, 7), strict=True))


def one_weight(weight, block, expert, row, depth):
    """One number, from the bytes and the documented layout alone."""
    if weight.format == "bf12":
        code = bf12_code(weight.values[expert, row], depth)
        return small_float(code, 4, 7, 15) * weight.scales[expert, row].item()
    where = expert, row // block[0], depth // block[1]
    scale, stored = weight.scales[where].item(), weight.values.view(torch.uint8)[expert, row]
    if weight.format == "fp7":
        return small_float(fp7_code(weight.values[expert, row], depth), 4, 3, 7) * scale
    weight = replace(weight, format=weight.format.removesuffix("_a8"))
    if weight.format in ("int4", "mxfp4", "nvfp4"):
        code = stored[depth // 2].item() >> 4 * (depth % 2) & 15
    else:
        code = stored[depth].item()
    if weight.format == "int4":
        return (code - (8 if weight.zeros is None else weight.zeros[where].item())) * scale
    if weight.format == "mxfp4":
        return math.ldexp(small_float(code, 2, 1, 1), scale - 127)
    if weight.format == "nvfp4":
        part = row * weight.global_scales.shape[1] // weight.shape[1]
        return small_float(code, 2, 1, 1) * scale * weight.global_scales[expert, part].item()
    if weight.format == "mxfp8":
        return math.ldexp(small_float(code, 4, 3, 7), scale - 127)
    if weight.format == "int8":
        return (code - 256 * (code > 127)) * scale
    return small_float(code, 4, 3, 7 + (weight.values.dtype == torch.float8_e4m3fnuz)) * scale
