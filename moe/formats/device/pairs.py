"""Two 16-bit floats in one int32, as the matrix units take them. NVIDIA only, unless noted.

The Hopper kernels dequantise weights in this form, through a format's `Pairs.widen`:

    widen(words, lane, zeros, factors, DTYPE) -> pairs [rows, depth / 8, 4]

Of every 8 weights in a row, the thread with `lane` 0..3 wants numbers 2 * lane and the next.
`words` is a tuple of the int32 words that hold all 8. `zeros` are integers, or None.

In bf16, a format puts its codes' bits where they stand for a tiny multiple of their value, often a
subnormal one, and multiplies by `factors`: the scales times LIFT, or LIFT alone. What is left of
that multiple is the format's `Pairs.gain`, which the outputs take. fp16 has no range for this, so
there a format gives exact values, `factors` is None, and the kernel scales them.
"""

import triton
import triton.language as tl

LIFT = 2.0**64


@triton.constexpr_function
def signed(bits: int) -> int:
    """Triton would take a constant with its top bit set for an unsigned one."""
    return bits - (bits >> 31 << 32)


@triton.constexpr_function
def _float_bits(value: float, dtype: tl.dtype) -> int:
    exponent = int(value.hex().partition("p")[2])
    fraction = (abs(value) / 2.0**exponent - 1) * 2**dtype.fp_mantissa_width
    return (
        (value < 0) << 15
        | (exponent + dtype.exponent_bias) << dtype.fp_mantissa_width
        | int(fraction)
    )


@triton.constexpr_function
def bits_of(low: float, high: float, dtype: tl.dtype) -> int:
    """The int32 of two normal numbers that `dtype` holds exactly."""
    return signed(_float_bits(low, dtype) | _float_bits(high, dtype) << 16)


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each hexadecimal digit names one of the eight bytes; plus 8, it repeats that byte's sign."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
    )


@triton.jit
def keep_and_flip(bits: tl.tensor, kept: tl.tensor, flipped: tl.tensor) -> tl.tensor:
    """`bits & kept ^ flipped`. With two constants, ptxas would spend two instructions on it."""
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", [bits, kept, flipped], tl.int32, True, 1
    )


@triton.jit
def twice(pairs: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Copy the low or the `high` half into both. ptxas folds this into the next instruction."""
    START: tl.constexpr = "{.reg .b16 low, high; mov.b32 {low, high}, $1; mov.b32 $0, "
    lows = tl.inline_asm_elementwise(START + "{low, low};}", "=r,r", [pairs], tl.int32, True, 1)
    highs = tl.inline_asm_elementwise(START + "{high, high};}", "=r,r", [pairs], tl.int32, True, 1)
    return tl.where(high, highs, lows)


@triton.constexpr_function
def _fma_ptx(dtype: tl.dtype) -> str:
    return f"fma.rn.{'f16x2' if dtype == tl.float16 else 'bf16x2'} $0, $1, $2, $3;"


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(_fma_ptx(DTYPE), "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """It multiplies and adds -0, since sm_80's only bf16 arithmetic is fma."""
    return multiply_add(a, b, signed(0x80008000), DTYPE)


@triton.constexpr_function
def _rounding_ptx(dtype: tl.dtype) -> str:
    return f"cvt.rn.{'f16x2' if dtype == tl.float16 else 'bf16x2'}.f32 $0, $2, $1;"


@triton.jit
def pair_of(low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Two fp32 numbers, rounded."""
    return tl.inline_asm_elementwise(_rounding_ptx(DTYPE), "=r,f,f", [low, high], tl.int32, True, 1)


@triton.jit
def apart(pairs: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high floats, on any GPU."""
    low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)


@triton.jit
def as_floats(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """[rows, n] -> [rows, 2n], on any GPU."""
    low, high = apart(pairs, DTYPE)
    return tl.join(low, high).reshape(pairs.shape[0], 2 * pairs.shape[1])


@triton.jit
def scale_fp16(pairs: tl.tensor, scales: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """fp16 `pairs` times fp32 `scales`, which were stored in the type STORED."""
    if tl.float16 == STORED or STORED.is_int():
        scaled = multiply(pairs, pair_of(scales, scales, tl.float16), tl.float16)
    else:  # fp16 would lose the digits of a small scale that is stored with a wider exponent.
        low, high = apart(pairs, tl.float16)
        scaled = pair_of(low.to(tl.float32) * scales, high.to(tl.float32) * scales, tl.float16)
    return scaled


@triton.jit
def in_row_order(pairs: tl.tuple) -> tl.tensor:
    """What a `by_lane` format gives for words [rows, groups, 4], as pairs [rows, 16 * groups]."""
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3]))
    return joined.permute(0, 1, 3, 4, 2).reshape(joined.shape[0], 16 * joined.shape[1])


@triton.jit
def small_floats(
    codes: tl.tensor,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    factors: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The end of `widen` for floats. Each half of `codes` has one at the top of its low byte, and
    that code's sign all over its high byte. The gain is 2 ** (127 - BIAS) / LIFT.
    """
    SHIFT: tl.constexpr = DTYPE.fp_mantissa_width - MANTISSA
    MASK: tl.constexpr = 0x8000 | ((1 << (BITS - 1)) - 1) << SHIFT
    placed = (codes << (SHIFT - 8 + BITS)) & signed(MASK * 0x10001)
    if factors is None:
        CORRECTION: tl.constexpr = 2.0 ** (DTYPE.exponent_bias - BIAS)
        pairs = multiply(placed, bits_of(CORRECTION, CORRECTION, DTYPE), DTYPE)
    else:
        pairs = multiply(placed, factors, DTYPE)
    return pairs
