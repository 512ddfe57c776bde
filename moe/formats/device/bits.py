"""Turns 4- and 8-bit codes into 16-bit floats by moving bits.

A GPU's conversion instructions run at an eighth of its arithmetic rate or less, too slowly to keep
up with memory, and some GPUs have none for fp8.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def placing_ptx(bits: int, width: int, shift: int, mask: int, fill: int) -> str:
    """`place_bits` on the `width` bytes of the last operand, with two results in each other one.

    In `prmt`, a selector digit of 8 or more repeats the sign of the byte that it names.
    """
    if bits == 8 and width == 2:
        first, pairs = "mov.b32 moved, {$1, $1};", [("moved, moved", 0x9180)]
    elif bits == 8:
        first, pairs = "", [("$2, $2", 0x9180), ("$2, $2", 0xB3A2)]
    elif mask < 16 and shift == 0:  # No sign is kept, so the codes stay at the bottom of a byte.
        first = "shr.u32 moved, $4, 4;"
        pairs = [("$4, moved", 0x4400 + 0x1111 * byte) for byte in range(4)]
    else:
        first, shift = "shl.b32 moved, $4, 4;", shift - 4
        pairs = [("moved, $4", 0xC480 + 0x1111 * byte) for byte in range(4)]
    lines = [".reg .b32 moved, pair<4>;", first]
    for index in range(len(pairs)):  # Triton 3.6 cannot hash a loop over nested targets.
        sources, selector = pairs[index]
        pair = f"pair{index}"
        lines += [
            f"prmt.b32 {pair}, {sources}, {selector:#x};",
            f"shl.b32 {pair}, {pair}, {shift};",
            f"lop3.b32 {pair}, {pair}, {mask * 0x10001:#x}, {fill * 0x10001:#x}, 0xea;",
        ]
    # Last, since a result may share its register with the input.
    lines += [f"mov.b32 ${index}, pair{index};" for index in range(len(pairs))]
    return "{" + "\n".join(lines) + "}"


@triton.jit
def place_bits(
    stored: tl.tensor,
    BITS: tl.constexpr,
    SHIFT: tl.constexpr,
    MASK: tl.constexpr,
    FILL: tl.constexpr,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """The floats whose bits are `code << SHIFT & MASK | FILL`, for each sign-extended code.

    Bytes [n, depth * BITS / 8] give [n, depth]. MASK must clear the bits below SHIFT, and 4-bit
    codes need a SHIFT of 4 or more unless MASK keeps only the code. PTX is `Matrix.ptx`.
    """
    stored = stored.to(tl.int8, bitcast=True)
    if PTX > 0:
        ASM: tl.constexpr = placing_ptx(BITS, PTX, SHIFT, MASK, FILL)
        if BITS == 8:
            OPERANDS: tl.constexpr = "=r,h" if PTX == 2 else "=r,=r,r"
            placed = tl.inline_asm_elementwise(ASM, OPERANDS, [stored], tl.int16, True, PTX)
        else:
            pairs = tl.inline_asm_elementwise(ASM, "=r,=r,=r,=r,r", [stored], tl.int32, True, 4)
            placed = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    else:
        codes = stored.to(tl.int32)
        if BITS == 4:
            codes = tl.interleave(codes << 28 >> 28, codes >> 4)
        placed = (codes << SHIFT & MASK | FILL).to(tl.int16)
    return placed.to(DTYPE, bitcast=True)


@triton.constexpr_function
def integer_fill(dtype: tl.dtype) -> int:
    """The bits of the power of two from which on `dtype` counts in ones: 128 or 1024."""
    return (dtype.exponent_bias + dtype.fp_mantissa_width) << dtype.fp_mantissa_width


@triton.jit
def constant(VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """By way of fp32, since the interpreter has no bf16 constants."""
    return tl.full([], VALUE, tl.float32).to(DTYPE)


@triton.constexpr_function
def arithmetic_ptx(operation: str, dtype: tl.dtype) -> str:
    if dtype == tl.float16:
        return f"{operation}.rn.f16x2 $0, $1, $2;"
    # sm_80's only bf16 arithmetic is fma, so multiply by -1 or add -0.
    pair, operands = (0xBF80BF80, "$2, c, $1") if operation == "sub" else (0x80008000, "$1, $2, c")
    return f"{{.reg .b32 c; mov.b32 c, {pair:#x}; fma.rn.bf16x2 $0, {operands};}}"


@triton.jit
def paired(
    left: tl.tensor, OPERATION: tl.constexpr, right: tl.tensor, PTX: tl.constexpr
) -> tl.tensor:
    """Subtract ("sub") or multiply ("mul") 16-bit floats, two to a register.

    Left to itself, LLVM may pick other pairs, and then spends more on moves than on arithmetic.
    """
    if PTX > 0:
        ASM: tl.constexpr = arithmetic_ptx(OPERATION, left.dtype)
        result = tl.inline_asm_elementwise(ASM, "=r,r,r", [left, right], left.dtype, True, 2)
    elif OPERATION == "sub":
        result = left - right
    else:
        result = left * right
    return result


@triton.jit
def place_floats(
    stored: tl.tensor,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Small floats under DTYPE's exponent bias, which makes them tiny multiples of their values."""
    SHIFT: tl.constexpr = DTYPE.fp_mantissa_width - MANTISSA
    MASK: tl.constexpr = 0x8000 | ((1 << (BITS - 1)) - 1) << SHIFT
    return place_bits(stored, BITS, SHIFT, MASK, 0, DTYPE, PTX)


@triton.jit
def widen_floats(
    stored: tl.tensor,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Small floats as DTYPE, exactly: subnormals stay subnormal until the bias is corrected.

    The codes for NaN come out as numbers.
    """
    correction = constant(2.0 ** (DTYPE.exponent_bias - BIAS), DTYPE)
    return paired(place_floats(stored, BITS, MANTISSA, DTYPE, PTX), "mul", correction, PTX)
