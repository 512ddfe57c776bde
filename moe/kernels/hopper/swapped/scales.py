"""From a stage's scales to the factors that a thread's pairs are multiplied by."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe.formats.device import pairs as paired
from moe.formats.device.operands import Matrix, scale_value
from moe.formats.device.pairs import bits_of, multiply, pair_of, pick_bytes
from moe.kernels.hopper.swapped.layouts import pairs_layout, quad_layout, words_layout
from moe.kernels.hopper.swapped.stages import SLAB, Table

LIFT = gl.constexpr(paired.LIFT)


@gluon.jit
def table_words(
    table: Table,
    buffers: gl.shared_memory_descriptor,
    stage: gl.tensor,
    w: Matrix,
    group: gl.tensor,
    FIRST: gl.constexpr,
    GROUPS: gl.constexpr,
    LINE: gl.constexpr,
) -> gl.tensor:
    """For GROUPS groups from the step's FIRST on, the word that holds each one's number.

    The step starts at `group`, and the slab at LINE.
    """
    LAYOUT: gl.constexpr = pairs_layout(GROUPS, 3, 2)
    words = _words(table, buffers, stage, w, group, FIRST, GROUPS, LINE, LAYOUT)
    return words[:, :, None][:, :, :, None]


@gluon.jit
def table_numbers(
    table: Table,
    buffers: gl.shared_memory_descriptor,
    stage: gl.tensor,
    w: Matrix,
    group: gl.tensor,
    FIRST: gl.constexpr,
    GROUPS: gl.constexpr,
    LINE: gl.constexpr,
) -> gl.tensor:
    """The numbers themselves: [SLAB] for one group, or [SLAB, 4] with a group for each lane.

    Bytes stay integers, and floats become fp32.
    """
    LAYOUT: gl.constexpr = words_layout(4, True)
    words = _words(table, buffers, stage, w, group, FIRST, GROUPS, LINE, LAYOUT)
    places = (FIRST + gl.arange(0, GROUPS, gl.SliceLayout(0, LAYOUT))[None, :]) % table.taken
    if table.capacity == 4:
        numbers = pick_bytes(words, 0, 0x4440 + places)
    else:
        numbers = _in_fp32(words, places, table.stored)
    if GROUPS == 1:
        ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
        numbers = gl.convert_layout(numbers.reshape([SLAB]), ROWS, assert_trivial=True)
    return numbers


@gluon.jit
def _words(
    table: Table,
    buffers: gl.shared_memory_descriptor,
    stage: gl.tensor,
    w: Matrix,
    group: gl.tensor,
    FIRST: gl.constexpr,
    GROUPS: gl.constexpr,
    LINE: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    places = FIRST + gl.arange(0, GROUPS, gl.SliceLayout(0, LAYOUT))[None, :]
    words = gl.zeros([SLAB, GROUPS], gl.int32, LAYOUT)
    for copy in gl.static_range(FIRST // table.taken, (FIRST + GROUPS - 1) // table.taken + 1):
        lines = buffers.index(stage).slice(LINE // table.rows, SLAB // table.rows)
        word = lines.slice(copy, 1, 1).load(LAYOUT)
        if table.taken < table.capacity:  # Every slab starts on a word.
            rows = gl.arange(0, SLAB, gl.SliceLayout(1, LAYOUT))[:, None] & 3
            start = rows * w.groups + group + copy * table.taken
            word >>= (start & (table.capacity - 1)) * (32 // table.capacity)
        words = gl.where(places // table.taken == copy, word, words)
    return words


@gluon.jit
def _groups(GROUPS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, GROUPS, pairs_layout(GROUPS, 3, 2, 0))[None, :][:, :, None][:, :, :, None]


@gluon.jit
def table_places(table: Table, FIRST: gl.constexpr, GROUPS: gl.constexpr) -> gl.tensor:
    """Where those numbers lie in `table_words`."""
    return (FIRST + _groups(GROUPS)) % table.taken


@gluon.jit
def _in_fp32(words: gl.tensor, places: gl.tensor, STORED: gl.constexpr) -> gl.tensor:
    BITS: gl.constexpr = STORED.primitive_bitwidth
    bits = (words >> places * BITS).to(
        gl.int32 if BITS == 32 else gl.int16 if BITS == 16 else gl.int8
    )
    return scale_value(bits.to(STORED, bitcast=True))


@gluon.jit
def _two_factors(words: gl.tensor, halves: gl.tensor, STORED: gl.constexpr) -> gl.tensor:
    """Two scales times LIFT, in bf16: a word's, or those in one of its `halves`."""
    if gl.bfloat16 == STORED:
        two = words
    elif gl.uint8 == STORED:
        two = pick_bytes(words, 0, 0x4140 + 0x0202 * halves) << 7
    else:
        codes = pick_bytes(words, words, 0x9180 + 0x2222 * halves)
        two = paired.small_floats(codes, 8, 3, 7, None, gl.bfloat16)
    return multiply(two, bits_of(LIFT, LIFT, gl.bfloat16), gl.bfloat16)


@gluon.jit
def own_factors(table: Table, words: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    """Each scale in `table_words` times LIFT, twice, in bf16."""
    STORED: gl.constexpr = table.stored
    places = table_places(table, FIRST, words.shape[1])
    if gl.bfloat16 == STORED or STORED.is_int():
        factors = paired.twice(_two_factors(words, places // 2, STORED), places % 2 == 1)
    else:
        lifted = _in_fp32(words, places, STORED) * LIFT
        factors = pair_of(lifted, lifted, gl.bfloat16)
    return factors


@gluon.jit
def scale_fp16(pairs: gl.tensor, table: Table, words: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    scales = _in_fp32(words, table_places(table, FIRST, words.shape[1]), table.stored)
    return paired.scale_fp16(pairs, scales, table.stored)


@gluon.jit
def quad_factors(
    table: Table,
    buffers: gl.shared_memory_descriptor,
    stage: gl.tensor,
    w: Matrix,
    FIRST: gl.constexpr,
    LINE: gl.constexpr,
) -> gl.tensor:
    """Four one-byte scales of each row, from the step's FIRST on, as [warp, quad, lane].

    Each lane converts two of its quad's eight, which is a quarter of what `own_factors` does.
    """
    QUAD: gl.constexpr = quad_layout()
    words = buffers.index(stage).slice(LINE, SLAB).slice(FIRST // table.taken, 4 // table.taken, 1)
    halves = gl.arange(0, 2, gl.SliceLayout(0, QUAD))[None, :]
    if table.taken == 2:  # A row may start in the middle of a word.
        halves ^= gl.arange(0, SLAB, gl.SliceLayout(1, QUAD))[:, None] & w.groups // 2 & 1
    two = _two_factors(words.load(QUAD), halves, table.stored)
    return two.reshape([4, 2, 8, 2]).permute(0, 2, 1, 3).reshape([4, 8, 4])


@gluon.jit
def _from_lane(values: gl.tensor, LANE: gl.constexpr) -> gl.tensor:
    ASM: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1c1f, -1;"
    return gl.inline_asm_elementwise(ASM, "=r,r,r", [values, LANE], gl.int32, True, 1)


@gluon.jit
def _half_of_quad(shared: gl.tensor, HALF: gl.constexpr, GROUPS: gl.constexpr) -> gl.tensor:
    rows = gl.join(_from_lane(shared, HALF), _from_lane(shared, 2 + HALF))
    rows = rows.permute(0, 3, 1, 2).reshape([SLAB, 4])
    rows = gl.convert_layout(rows, pairs_layout(GROUPS, 2, 1), assert_trivial=True)
    return rows[:, None, :][:, :, None, :]


@gluon.jit
def shared_factors(shared: gl.tensor, FIRST: gl.constexpr, GROUPS: gl.constexpr) -> gl.tensor:
    """As `own_factors`, for two or four of the scales in `quad_factors`."""
    places = _groups(GROUPS)
    two = _half_of_quad(shared, FIRST % 4 // 2, GROUPS)
    if GROUPS == 4:
        two = gl.where(places < 2, two, _half_of_quad(shared, 1, GROUPS))
    return paired.twice(two, places % 2 == 1)
