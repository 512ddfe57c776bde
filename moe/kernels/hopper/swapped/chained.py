"""A consumer's step on fp8 activations in tall tiles, which have no registers for partial sums.

The matrix instruction adds straight to the totals. Those are kept in units of the current piece's
two scales, and are multiplied by the ratios of the scales between one piece and the next. The
tokens' ratios come from `moe.kernels.quantize`, and the weight rows' are worked out here.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from moe.formats.device.operands import Matrix
from moe.kernels.hopper.pipeline import Ring, mma_layout
from moe.kernels.hopper.swapped.fp8 import load_quads
from moe.kernels.hopper.swapped.stages import SLAB, Extras, Storage
from moe.kernels.quantize import LEAST_RATIO

# Times LEAST_RATIO, this is fp32's least normal number.
_LEAST_PEAK = gl.constexpr(2.0**-126 / LEAST_RATIO.value)


@gluon.jit
def first_units() -> tuple[gl.tensor, gl.tensor]:
    """For each of a slab's rows: the scale that its totals are in, and its largest scale so far."""
    least = gl.full([SLAB], _LEAST_PEAK, gl.float32, gl.SliceLayout(1, mma_layout(8, 16)))
    return least, least


@gluon.jit
def _change_units(accs: gl.tuple, units: gl.tuple, factors: gl.tensor) -> tuple[gl.tuple, gl.tuple]:
    """A scale far under the row's largest is raised, so that the totals cannot overflow."""
    factors = gl.convert_layout(factors, units[0].type.layout, assert_trivial=True)
    peak = gl.maximum(units[1], gl.abs(factors))
    factors = gl.where(gl.abs(factors) < peak * LEAST_RATIO, peak * LEAST_RATIO, factors)
    ratios = gl.inline_asm_elementwise(
        "div.approx.ftz.f32 $0, $1, $2;", "=f,f,f", [units[0], factors], gl.float32, True, 1
    )
    changed: gl.tuple = ()
    for index in gl.static_range(len(accs)):
        by_row = gl.convert_layout(
            ratios, gl.SliceLayout(1, accs[index].type.layout), assert_trivial=True
        )
        changed += (accs[index] * by_row[:, None],)
    return changed, (factors, peak)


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
def _load_ratios(line: gl.shared_memory_descriptor, accs: gl.tuple) -> gl.tuple:
    ratios: gl.tuple = ()
    for index in gl.static_range(len(accs)):
        part = line.slice(index * accs[0].shape[1], accs[index].shape[1])
        ratios += (part.load(gl.SliceLayout(0, accs[index].type.layout))[None, :],)
    return ratios


@gluon.jit
def _finish(running: gl.tuple, ratios: gl.tuple, LATER: gl.constexpr) -> gl.tuple:
    """Wait until only LATER slabs are being multiplied, and apply the tokens' ratios."""
    if len(running) == 1:
        done = (warpgroup_mma_wait(LATER, running),)
    else:
        done = warpgroup_mma_wait(2 * LATER, running)
    accs: gl.tuple = ()
    for index in gl.static_range(len(done)):
        acc = gl.convert_layout(done[index], ratios[index].type.layout, assert_trivial=True)
        accs += (acc * ratios[index],)
    return accs


@gluon.jit
def add_chained_stage(
    w: Matrix,
    storage: Storage,
    ring: Ring,
    extras: Extras,
    stage: gl.tensor,
    group: gl.tensor,
    sums: gl.tuple,
    units: gl.tuple,
    LEFT: gl.constexpr,
    RIGHT: gl.constexpr,
    DEPTH: gl.constexpr,
    TILE: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """Add the first DEPTH of a stage. Each slab is made ready while the other is multiplied."""
    PIECE: gl.constexpr = storage.piece
    left, right = sums
    left_units, right_units = units
    ratios = ()
    for at in gl.static_range(0, DEPTH, PIECE):
        tokens = ring.a.index(stage).reshape([TILE.block_m, TILE.block_k]).slice(at, PIECE, 1)
        weights, factors = load_quads(w, storage, ring, extras, stage, group, LEFT, at, TILE)
        left, left_units = _change_units(left, left_units, factors)
        running = _start(weights, tokens, left)
        if at > 0:
            right = _finish(right, ratios, 1)
        weights, factors = load_quads(w, storage, ring, extras, stage, group, RIGHT, at, TILE)
        right, right_units = _change_units(right, right_units, factors)
        right = _start(weights, tokens, right)
        line = extras.token_scales.index(stage * (TILE.block_k // PIECE) + at // PIECE)
        ratios = _load_ratios(line, left)
        left = _finish(running, ratios, 1)
    return (left, _finish(right, ratios, 0)), (left_units, right_units)
