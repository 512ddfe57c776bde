"""From a stage's stored weights to the matrix instruction's register operand, 64 x 64 at a time.

No weight moves between threads: the four lanes of a row read the same words.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe.formats.device import pairs as paired
from moe.formats.device.operands import Matrix
from moe.kernels.hopper.pipeline import Ring
from moe.kernels.hopper.swapped.layouts import pairs_layout, words_layout
from moe.kernels.hopper.swapped.scales import (
    LIFT,
    own_factors,
    quad_factors,
    scale_fp16,
    shared_factors,
    table_places,
    table_words,
)
from moe.kernels.hopper.swapped.stages import PIECE, SLAB, Extras, Storage


@gluon.jit
def _by_group(words: gl.tensor, GROUPS: gl.constexpr) -> gl.tensor:
    words = words.reshape([SLAB, GROUPS, 8 // GROUPS])
    return gl.convert_layout(words, pairs_layout(GROUPS, 3), assert_trivial=True)[:, :, :, None]


@gluon.jit
def _in_order(
    loaded: gl.tuple, storage: Storage, AT: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tensor:
    """The pairs from depth AT of the step on, for a format that stores a row in order."""
    GROUPS: gl.constexpr = (PIECE + storage.group - 1) // storage.group
    FIRST: gl.constexpr = AT // storage.group
    if storage.bits == 4:
        words = (_by_group(loaded[0], GROUPS),)
    else:
        even, odd = loaded[0].reshape([SLAB, 8, 2]).split()
        words = (_by_group(even, GROUPS), _by_group(odd, GROUPS))  # type: ignore[assignment]
    lane = gl.arange(0, 4, pairs_layout(GROUPS, 0, 0, 0))[None, :][None, :, :][None, :, :, :]
    if storage.zeros is None:
        zeros: gl.constexpr = None
    else:
        zeros = loaded[len(loaded) - 1] >> table_places(storage.zeros, FIRST, GROUPS) * 8 & 255
    if gl.float16 == DTYPE:
        pairs = storage.widen(words, lane, zeros, None, DTYPE)
        if storage.scales is not None:
            pairs = scale_fp16(pairs, storage.scales, loaded[1], FIRST)
    elif storage.scales is None:
        lift = gl.to_tensor(paired.bits_of(LIFT, LIFT, DTYPE))
        pairs = storage.widen(words, lane, zeros, lift, DTYPE)
    elif storage.by_quad:
        pairs = storage.widen(words, lane, zeros, shared_factors(loaded[1], FIRST, GROUPS), DTYPE)
    else:
        factors = own_factors(storage.scales, loaded[1], FIRST)
        pairs = storage.widen(words, lane, zeros, factors, DTYPE)
    return pairs.reshape([SLAB, PIECE // 2])


@gluon.jit
def _lane_words(
    slab: gl.shared_memory_descriptor, rest: gl.shared_memory_descriptor, WORD: gl.constexpr
) -> gl.tensor:
    if slab.shape[1] > WORD:
        four = slab.slice(WORD, 4, 1)
    else:
        four = rest.slice(WORD - slab.shape[1], 4, 1)
    return four.load(words_layout(4, True))


@gluon.jit
def _plane(
    slab: gl.shared_memory_descriptor, rest: gl.shared_memory_descriptor, WORD: gl.constexpr
) -> gl.tensor:
    """[SLAB, 2, 4]: one plane of two groups of 32 weights."""
    return gl.join(_lane_words(slab, rest, WORD), _lane_words(slab, rest, WORD + 12)).permute(
        0, 2, 1
    )


@gluon.jit
def slab_of(
    buffers: gl.shared_memory_descriptor, stage: gl.tensor, LINE: gl.constexpr, TILE: gl.constexpr
) -> gl.shared_memory_descriptor:
    return buffers.index(stage).reshape([TILE.block_n, buffers.shape[3]]).slice(LINE, SLAB)


@gluon.jit
def load_piece(
    w: Matrix,
    storage: Storage,
    ring: Ring,
    extras: Extras,
    stage: gl.tensor,
    group: gl.tensor,
    previous: gl.tuple,
    LINE: gl.constexpr,
    AT: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """What is stored for [SLAB, PIECE] of a stage, from LINE and depth AT on.

    That is three planes; or the words, then any scales, then any zero points. Plain weights stay
    where they are. The step starts at `group`, and `previous` is the slab's last piece.
    """
    WORD: gl.constexpr = AT * storage.bits // 32
    slab = slab_of(ring.b, stage, LINE, TILE)
    if storage.widen is None:
        loaded: gl.tuple = (slab.slice(AT, PIECE, 1),)
    elif storage.by_lane:
        rest = slab_of(extras.rest, stage, LINE, TILE)
        loaded = (
            _plane(slab, rest, WORD),
            _plane(slab, rest, WORD + 4),
            _plane(slab, rest, WORD + 8),
        )
    else:
        WORDS: gl.constexpr = PIECE * storage.bits // 32
        loaded = (slab.slice(WORD, WORDS, 1).load(words_layout(WORDS, False)),)
        GROUPS: gl.constexpr = (PIECE + storage.group - 1) // storage.group
        FIRST: gl.constexpr = AT // storage.group
        if storage.by_quad and FIRST % 4 != 0:
            loaded += (previous[1],)
        elif storage.by_quad:
            loaded += (quad_factors(storage.scales, extras.scales, stage, w, FIRST, LINE),)
        elif storage.scales is not None:
            loaded += (
                table_words(storage.scales, extras.scales, stage, w, group, FIRST, GROUPS, LINE),
            )
        if storage.zeros is not None:
            loaded += (
                table_words(storage.zeros, extras.zeros, stage, w, group, FIRST, GROUPS, LINE),
            )
    return loaded


@gluon.jit
def widen_piece(
    loaded: gl.tuple, storage: Storage, AT: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tensor:
    """The operand for what `load_piece` gave."""
    if storage.widen is None:
        weights = loaded[0]
    elif storage.by_lane:
        pairs = paired.in_row_order(storage.widen(loaded[0], loaded[1], loaded[2], 1))
        weights = paired.as_floats(pairs, DTYPE)
    else:
        weights = paired.as_floats(_in_order(loaded, storage, AT, DTYPE), DTYPE)
    return weights
