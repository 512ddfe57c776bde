"""A consumer's main loop on fp8 activations in tall tiles, which have no room for partial sums.

The matrix instruction adds straight to the totals. Those are kept in units of the current piece's
two scales, and are multiplied by the ratios of the scales between one piece and the next. The
weight rows' ratios are worked out here, and the tokens' come from `moe.kernels.quantize`.
A token's groups nearly always share a scale, so most tiles apply those only after the last step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from moe.formats.device.operands import Matrix
from moe.kernels.hopper import pipeline
from moe.kernels.hopper.compat import barrier
from moe.kernels.hopper.pipeline import Ring, mma_layout
from moe.kernels.hopper.swapped.fp8 import load_stored, unpack
from moe.kernels.hopper.swapped.stages import SLAB, Extras, Storage
from moe.kernels.quantize import LEAST_RATIO

# Times LEAST_RATIO, this is fp32's least normal number.
_LEAST_PEAK = gl.constexpr(2.0**-126 / LEAST_RATIO.value)


@gluon.jit
def _change_units(slab: gl.tuple, factors: gl.tensor) -> gl.tuple:
    """A `slab` is its totals, the scale that each row's are in, and the row's largest so far.

    A scale far under that is raised, so that the totals cannot overflow.
    """
    accs, units, peak = slab
    factors = gl.convert_layout(factors, units.type.layout, assert_trivial=True)
    peak = gl.maximum(peak, gl.abs(factors))
    factors = gl.where(gl.abs(factors) < peak * LEAST_RATIO, peak * LEAST_RATIO, factors)
    ratios = gl.inline_asm_elementwise(
        "div.approx.ftz.f32 $0, $1, $2;", "=f,f,f", [units, factors], gl.float32, True, 1
    )
    changed: gl.tuple = ()
    for index in gl.static_range(len(accs)):
        by_row = gl.convert_layout(
            ratios, gl.SliceLayout(1, accs[index].type.layout), assert_trivial=True
        )
        changed += (accs[index] * by_row[:, None],)
    return changed, factors, peak


@gluon.jit
def _by_token(slab: gl.tuple, line: gl.shared_memory_descriptor) -> gl.tuple:
    accs = slab[0]
    changed: gl.tuple = ()
    for index in gl.static_range(len(accs)):
        part = line.slice(index * accs[0].shape[1], accs[index].shape[1])
        ratios = gl.abs(part.load(gl.SliceLayout(0, accs[index].type.layout)))
        changed += (accs[index] * ratios[None, :],)
    return changed, slab[1], slab[2]


@gluon.jit
def _start_part(
    weights: gl.tensor, tokens: gl.shared_memory_descriptor, acc: gl.tensor
) -> gl.tensor:
    LAYOUT: gl.constexpr = mma_layout(acc.shape[1], 8)
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, LAYOUT, 4), assert_trivial=True)
    acc = warpgroup_mma_init(gl.convert_layout(acc, LAYOUT, assert_trivial=True))
    return warpgroup_mma(weights, tokens.permute((1, 0)), acc, is_async=True)


@gluon.jit
def _start(weights: gl.tensor, tokens: gl.shared_memory_descriptor, accs: gl.tuple) -> gl.tuple:
    running: gl.tuple = ()
    for index in gl.static_range(len(accs)):
        part = tokens.slice(index * accs[0].shape[1], accs[index].shape[1])
        running += (_start_part(weights, part, accs[index]),)
    return running


@gluon.jit
def _add_piece(
    of_left: gl.tuple,
    of_right: gl.tuple,
    tokens: gl.shared_memory_descriptor,
    left: gl.tuple,
    right: gl.tuple,
) -> tuple[gl.tuple, gl.tuple]:
    # ptxas overlaps the second change with the first product. Written after it, it serialises all.
    left, right = _change_units(left, of_left[1]), _change_units(right, of_right[1])
    running = _start(of_left[0], tokens, left[0]) + _start(of_right[0], tokens, right[0])
    done = warpgroup_mma_wait(0, running)
    accs: gl.tuple = ()
    for index in gl.static_range(len(done)):
        acc = done[index]
        accs += (gl.convert_layout(acc, mma_layout(acc.shape[1], 16), assert_trivial=True),)
    PARTS: gl.constexpr = len(accs) // 2
    return (accs[:PARTS], left[1], left[2]), (accs[PARTS:], right[1], right[2])


@gluon.jit
def _ratios(
    storage: Storage, extras: Extras, step: gl.tensor, AT: gl.constexpr, TILE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The tokens' ratios for the piece at K = AT of a step."""
    pieces = step % TILE.num_stages * (TILE.block_k // storage.piece)
    return extras.token_scales.index(pieces + AT // storage.piece)


@gluon.jit
def _add_stage(
    w: Matrix,
    storage: Storage,
    ring: Ring,
    extras: Extras,
    step: gl.tensor,
    k: gl.tensor,
    slabs: gl.tuple,
    GATHERED: gl.constexpr,
    LINES: gl.constexpr,
    DEPTH: gl.constexpr,
    TILE: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """Add the first DEPTH of step `k`. The last piece's ratios are left to `_end_stage`."""
    PIECE: gl.constexpr = storage.piece
    left, right = slabs
    stage, group = pipeline.await_full(ring, step + k), k * TILE.block_k // storage.group
    if GATHERED:
        fence_async_shared()
    for at in gl.static_range(0, DEPTH, PIECE):
        tokens = ring.a.index(stage).reshape([TILE.block_m, TILE.block_k]).slice(at, PIECE, 1)
        for_left = load_stored(w, storage, ring, extras, stage, group, LINES[0], at, TILE)
        for_right = load_stored(w, storage, ring, extras, stage, group, LINES[1], at, TILE)
        of_left, of_right = unpack(for_left, storage, at), unpack(for_right, storage, at)
        left, right = _add_piece(of_left, of_right, tokens, left, right)
        if at + PIECE < DEPTH:
            line = _ratios(storage, extras, step + k, at, TILE)
            left, right = _by_token(left, line), _by_token(right, line)
    return left, right


@gluon.jit
def _end_stage(
    storage: Storage,
    ring: Ring,
    extras: Extras,
    step: gl.tensor,
    slabs: gl.tuple,
    DEPTH: gl.constexpr,
    TILE: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    line = _ratios(storage, extras, step, DEPTH - storage.piece, TILE)
    slabs = _by_token(slabs[0], line), _by_token(slabs[1], line)
    barrier()  # One thread releases for all.
    pipeline.release(ring, step, True)
    return slabs


@gluon.jit
def multiply_chained(
    w: Matrix,
    storage: Storage,
    ring: Ring,
    extras: Extras,
    step: gl.tensor,
    zeros: gl.tuple,
    GATHERED: gl.constexpr,
    LINES: gl.constexpr,
    TILE: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """The tile that begins at `step`. It gives two slabs, as `_change_units` takes them."""
    least = gl.full([SLAB], _LEAST_PEAK, gl.float32, gl.SliceLayout(1, mma_layout(8, 16)))
    slabs = (zeros, least, least), (zeros, least, least)
    whole = (w.depth + TILE.block_k - 1) // TILE.block_k - (storage.last_depth > 0)
    # A negative ratio marks a token whose scale changes. Each warp reads the whole line.
    marks = _ratios(storage, extras, step, 0, TILE).load(gl.BlockedLayout([4], [32], [4], [0]))
    length = gl.where(gl.min(marks.to(gl.int32, bitcast=True), 0) < 0, 1, gl.maximum(whole, 1))
    # This tells ptxas that a warp's threads agree, which keeps addresses in uniform registers.
    ASM: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    length = gl.inline_asm_elementwise(ASM, "=r,r", [length], gl.int32, False, 1)
    for first in range(0, whole, length):
        for k in range(first, first + length):
            slabs = _add_stage(
                w, storage, ring, extras, step, k, slabs, GATHERED, LINES, TILE.block_k, TILE
            )
            barrier()
            pipeline.release(ring, step + k, k + 1 < first + length)
        slabs = _end_stage(
            storage, ring, extras, step + first + length - 1, slabs, TILE.block_k, TILE
        )
    if storage.last_depth > 0:
        LAST: gl.constexpr = storage.last_depth
        slabs = _add_stage(
            w, storage, ring, extras, step, whole, slabs, GATHERED, LINES, LAST, TILE
        )
        slabs = _end_stage(storage, ring, extras, step + whole, slabs, LAST, TILE)
    return slabs
