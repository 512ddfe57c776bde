"""A thread's loads of one step: its chunk of each weight row, and the activations that it meets.

A chunk is a run of neighbouring weights, except in fp7. There a quad shares 128 weights, and each
thread takes two runs of 16 that lie 64 apart.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe.formats.device.operands import Matrix


class Chunks(NamedTuple):
    """How a thread's chunks of weights are stored. All fields are constants."""

    bits: Any
    length: Any  # The weights of a row that one thread takes in a step.
    unpack: Any  # This is fp7's `Quads.unpack_runs`, and None for other formats.
    widen: Any  # This and the next two fields are the format's `Pairs`; it is None if plain.
    gain: Any
    by_lane: Any
    groups: Any  # The scales that a chunk needs, or 0 if one covers the whole row.
    scales_sums: Any  # One scale covers a quad's weights, so it can be applied to their sum.


@gluon.constexpr_function
def _load_ptx(hints: str, count: int) -> str:
    words = ", ".join(f"word{index}" for index in range(count))
    zeros = " ".join(f"mov.b32 word{index}, 0;" for index in range(count))
    results = " ".join(f"mov.b32 ${index}, word{index};" for index in range(count))
    load = f"@p ld.global{hints}{f'.v{count}' * (count > 1)}.b32 {{{words}}}, [${count}];"
    start = f".reg .pred p; .reg .b32 word<4>; setp.ne.b32 p, ${count + 1}, 0;"
    return f"{{{start} {zeros} {load} {results}}}"


@gluon.constexpr_function
def _constraints(count: int) -> str:
    return "=r," * count + "l,r"


@gluon.jit
def _load_words(
    addresses: gl.tensor, mask: gl.tensor, COUNT: gl.constexpr, HINTS: gl.constexpr
) -> gl.tuple:
    """COUNT int32 words from each address on, or zeros, in one instruction."""
    operands = [addresses, mask.to(gl.int32)]
    return gl.inline_asm_elementwise(
        _load_ptx(HINTS, COUNT), _constraints(COUNT), operands, (gl.int32,) * COUNT, False, 1
    )


@gluon.jit
def load_values(vectors, w: Matrix, chunks: Chunks, k: gl.tensor, here: gl.tensor) -> gl.tuple:
    """The pairs of activations that the chunk at K = `k` meets, in the order of its weights."""
    words: gl.tuple = ()
    if chunks.unpack is None:
        for part in gl.static_range(0, chunks.length, 8):
            words += _load_words((vectors + k).to(gl.int64) + 2 * part, here & (k < w.depth), 4, "")
    else:
        k = _first_run(k)
        for run in gl.static_range(0, 128, 64):
            first, mask = (vectors + k).to(gl.int64) + 2 * run, _before_end(here, k, run, w)
            words += _load_words(first, mask, 4, "") + _load_words(first + 16, mask, 4, "")
    return words


@gluon.jit
def _first_run(k: gl.tensor) -> gl.tensor:
    """In fp7, the K at which the first run starts of the thread that would otherwise take `k`."""
    return k // 128 * 128 + k % 128 // 2


@gluon.jit
def _before_end(mask: gl.tensor, start: gl.tensor, OFFSET: gl.constexpr, w: Matrix) -> gl.tensor:
    """`mask`, where K = `start` + OFFSET exists. Any K is a multiple of 32."""
    return mask & (start + (0 if w.even_depth else OFFSET // 32 * 32) < w.depth)


@gluon.jit
def load_chunks(
    w: Matrix, chunks: Chunks, experts: gl.tensor, rows: gl.tensor, k: gl.tensor, here: gl.tensor
) -> tuple[gl.tuple, gl.tuple, gl.tuple]:
    """Each thread's chunk of `rows` at K = `k`: its words, scales and zero points."""
    matrix = w.data + experts.to(gl.int64) * w.stride_expert
    starts = (matrix + (rows * w.stride_row).to(gl.uint32)).to(gl.int64)
    words: gl.tuple = ()
    if chunks.unpack is None:
        BYTES: gl.constexpr = chunks.length * chunks.bits // 8
        # A chunk of several loads uses half a sector in each, so L1 must keep the other half.
        HINTS: gl.constexpr = ".nc.L1::no_allocate" if BYTES == 16 else ".nc"
        starts += (k // chunks.length * BYTES).to(gl.uint32)
        for part in gl.static_range(0, BYTES, 16):
            words += _load_words(starts + part, here & (k < w.depth), 4, HINTS)
    else:
        k = _first_run(k)
        starts += (k // 128 * 112 + k % 128).to(gl.uint32)
        words += _load_words(starts, _before_end(here, k, 0, w), 4, ".nc")
        words += _load_words(starts + 64, _before_end(here & (k % 128 < 48), k, 64, w), 4, ".nc")
    scales: gl.tuple = ()
    zeros: gl.tuple = ()
    if chunks.scales_sums:  # A thread past the row's end may hold its quad's sum.
        k = k // (4 * chunks.length) * (4 * chunks.length)
    if w.scales is not None:
        row_blocks = (w.parts * w.columns + w.block_rows - 1) // w.block_rows
        first = experts.to(gl.int64) * (row_blocks * w.groups)
        places = rows.to(gl.uint32) // w.block_rows * w.groups
        if chunks.groups > 0:
            places += k.to(gl.uint32) // w.block_depth
        APART: gl.constexpr = 1 if chunks.unpack is None else 64 // w.block_depth
        for group in gl.static_range(max(chunks.groups, 1)):
            mask = _before_end(here, k, group * APART * w.block_depth, w)
            if chunks.groups > 0:
                scales += (gl.load(w.scales + first + places + group * APART, mask, 0),)
            if w.zeros is not None:
                zeros += (gl.load(w.zeros + first + places + group, mask, 0),)
    return words, scales, zeros
