"""A consumer's step on fp8 activations (W8A8, fp7 and W4A8), in tiles of up to 64 rows.

The weights are unpacked to e4m3 in registers. Each piece, which is one group of activations along
K, is multiplied into partial sums, and those are scaled and added to the totals in fp32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from moe.formats.device import quads
from moe.formats.device.operands import Matrix
from moe.kernels.hopper.fp8 import add_scaled
from moe.kernels.hopper.pipeline import Ring, mma_layout
from moe.kernels.hopper.swapped.fragments import slab_of
from moe.kernels.hopper.swapped.layouts import runs_layout, words_layout
from moe.kernels.hopper.swapped.scales import table_numbers
from moe.kernels.hopper.swapped.stages import SLAB, Extras, Storage

SPAN = gl.constexpr(quads.SPAN)


@gluon.jit
def _span_words(slab: gl.shared_memory_descriptor, storage: Storage, AT: gl.constexpr) -> gl.tuple:
    """The stored words of the span that holds K = AT of the step, each as [SLAB, 4 lanes]."""
    FIRST: gl.constexpr = AT // SPAN * 4 * storage.bits
    LAYOUT: gl.constexpr = words_layout(4, True)
    words: gl.tuple = ()
    if storage.by_lane:
        even, odd = slab.slice(FIRST, 16, 1).load(runs_layout()).reshape([SLAB, 4, 2, 2]).split()
        for index in gl.static_range(4):
            word = (odd if index % 2 else even).split()[index // 2]
            words += (gl.convert_layout(word, LAYOUT, assert_trivial=True),)
    else:
        for index in gl.static_range(storage.bits):
            words += (slab.slice(FIRST + 4 * index, 4, 1).load(LAYOUT),)
    return words


@gluon.jit
def _as_e4m3(packed: gl.tensor) -> gl.tensor:
    """Quads [SLAB, n, 4] as [SLAB, 16 n]. This emits no instruction."""
    twice = gl.join(packed, packed)
    each = gl.join(twice, twice).reshape([SLAB, 16 * packed.shape[1]])
    each = gl.convert_layout(each, gl.DotOperandLayout(0, mma_layout(8, 8), 4), assert_trivial=True)
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r,r,r,r", [each], gl.float8e4nv, True, 4
    )


@gluon.jit
def load_stored(
    w: Matrix,
    storage: Storage,
    ring: Ring,
    extras: Extras,
    stage: gl.tensor,
    group: gl.tensor,
    LINE: gl.constexpr,
    AT: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """A slab's piece from K = AT of the step on: its words, its scales, and any zero points.

    A load from shared memory queues behind the products that were started before it, so callers
    load a piece before they start the one ahead of it.
    """
    slab = slab_of(ring.b, stage, LINE, TILE)
    FIRST: gl.constexpr = AT // storage.group
    GROUPS: gl.constexpr = (storage.piece + storage.group - 1) // storage.group
    if storage.scales is None:
        scales = gl.full([SLAB], 1.0, gl.float32, gl.SliceLayout(1, words_layout(4, True)))
    else:
        scales = table_numbers(storage.scales, extras.scales, stage, w, group, FIRST, GROUPS, LINE)
    if storage.widen is None:
        stored: gl.tuple = (slab.slice(AT, storage.piece, 1), scales)
    else:
        stored = (_span_words(slab, storage, AT), scales)
    if storage.zeros is not None:
        stored += (table_numbers(storage.zeros, extras.zeros, stage, w, group, FIRST, 1, LINE),)
    return stored


@gluon.jit
def unpack(stored: gl.tuple, storage: Storage, AT: gl.constexpr) -> gl.tuple:
    """The e4m3 operand for what `load_stored` gave, and a factor for each row."""
    if storage.widen is None:
        weights, factors = stored
    else:
        if storage.zeros is None:
            eight, factors = storage.widen(stored[0], stored[1], None)
        else:
            eight, factors = storage.widen(stored[0], stored[1], stored[2])
        packed = quads.stack(eight)
        if storage.piece < SPAN:
            packed = packed.reshape([SLAB, 2, 4, 4]).permute(0, 2, 3, 1).split()[AT % SPAN // 64]
        weights = _as_e4m3(packed)
    return weights, factors


@gluon.jit
def _start(
    weights: gl.tensor, tokens: gl.shared_memory_descriptor, FIRST: gl.constexpr, N: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = mma_layout(N, 8)
    if isinstance(weights, gl.tensor):
        weights = gl.convert_layout(weights, gl.DotOperandLayout(0, LAYOUT, 4), assert_trivial=True)
    unused = gl.zeros([SLAB, N], gl.float32, LAYOUT)
    operand = tokens.slice(FIRST, N).permute((1, 0))
    return warpgroup_mma(weights, operand, unused, use_acc=False, is_async=True)


@gluon.jit
def _add_part(
    acc: gl.tensor,
    running: gl.tensor,
    factors: gl.tensor,
    token_scales: gl.shared_memory_descriptor,
    FIRST: gl.constexpr,
    LATER: gl.constexpr,
) -> gl.tensor:
    """Wait until only LATER products are running, and add this one to the tokens from FIRST on."""
    LAYOUT: gl.constexpr = acc.type.layout
    partial = gl.convert_layout(warpgroup_mma_wait(LATER, [running]), LAYOUT, assert_trivial=True)
    # Loaded before the wait, these would need registers that the tall tiles lack.
    by_token = token_scales.slice(FIRST, acc.shape[1]).load(gl.SliceLayout(0, LAYOUT))[None, :]
    by_row = gl.convert_layout(factors, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    # If the two scales were multiplied first, ptxas would hold all those products at once.
    return add_scaled(acc, partial * by_token, by_row)


@gluon.jit
def _begin(
    piece: gl.tuple,
    tokens: gl.shared_memory_descriptor,
    token_scales: gl.shared_memory_descriptor,
    accs: gl.tuple,
) -> tuple[gl.tuple, gl.tensor]:
    """Start a piece's products. Of two, the first is added while the second is still running."""
    running = _start(piece[0], tokens, 0, accs[0].shape[1])
    if len(accs) == 2:
        second = _start(piece[0], tokens, accs[0].shape[1], accs[1].shape[1])
        accs = (_add_part(accs[0], running, piece[1], token_scales, 0, 1), accs[1])
        running = second
    return accs, running


@gluon.jit
def _end(
    piece: gl.tuple, token_scales: gl.shared_memory_descriptor, accs: gl.tuple, running: gl.tensor
) -> gl.tuple:
    if len(accs) == 2:
        accs = (accs[0], _add_part(accs[1], running, piece[1], token_scales, accs[0].shape[1], 0))
    else:
        accs = (_add_part(accs[0], running, piece[1], token_scales, 0, 0),)
    return accs


@gluon.jit
def add_fp8_stage(
    w: Matrix,
    storage: Storage,
    ring: Ring,
    extras: Extras,
    stage: gl.tensor,
    group: gl.tensor,
    sums: gl.tuple,
    LEFT: gl.constexpr,
    RIGHT: gl.constexpr,
    DEPTH: gl.constexpr,
    TILE: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """Add the first DEPTH of a stage. Each piece is unpacked while the last one is multiplied."""
    PIECE: gl.constexpr = storage.piece
    left, right = sums
    for_left = load_stored(w, storage, ring, extras, stage, group, LEFT, 0, TILE)
    for_right = load_stored(w, storage, ring, extras, stage, group, RIGHT, 0, TILE)
    of_left = unpack(for_left, storage, 0)
    for at in gl.static_range(0, DEPTH, PIECE):
        tokens = ring.a.index(stage).reshape([TILE.block_m, TILE.block_k]).slice(at, PIECE, 1)
        token_scales = extras.token_scales.index(stage * (TILE.block_k // PIECE) + at // PIECE)
        if at + PIECE < DEPTH:
            for_left = load_stored(w, storage, ring, extras, stage, group, LEFT, at + PIECE, TILE)
        left, running = _begin(of_left, tokens, token_scales, left)
        of_right = unpack(for_right, storage, at)
        if at + PIECE < DEPTH:
            for_right = load_stored(w, storage, ring, extras, stage, group, RIGHT, at + PIECE, TILE)
        left = _end(of_left, token_scales, left, running)
        right, running = _begin(of_right, tokens, token_scales, right)
        if at + PIECE < DEPTH:
            of_left = unpack(for_left, storage, at + PIECE)
        right = _end(of_right, token_scales, right, running)
    return left, right
