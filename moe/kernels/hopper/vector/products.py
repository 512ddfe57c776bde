"""A thread's dot products. Tensors are [threads, rows], so that each thread's values are explicit.

In `mma.sync`, the diagonal of the result holds each quad's own weights times its own activations.
So a quad, which is four neighbouring threads, must work on one row of one expert, and the quads
are otherwise independent. A thread holds two sets of weight rows, called left and right.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe.formats.device import pairs as paired
from moe.formats.device.operands import Matrix, scale_value
from moe.kernels.hopper.factors import row_factors
from moe.kernels.hopper.vector.loads import Chunks, load_chunks, load_values
from moe.kernels.ordering import keep_loads_ahead
from moe.kernels.overlap import await_inputs

LIFT = gl.constexpr(paired.LIFT)


@gluon.constexpr_function
def rows_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1], [32, 1], [warps, 1], [1, 0])


@gluon.jit
def thread_numbers() -> gl.tensor:
    return gl.arange(0, 32 * gl.num_warps(), gl.SliceLayout(1, rows_layout(gl.num_warps())))[
        :, None
    ]


@gluon.jit
def total(sums: gl.tensor) -> gl.tensor:
    """The sum over all quads. In each, only the thread on the diagonal holds a true sum."""
    thread = thread_numbers()
    return gl.sum(gl.where(thread % 4 == thread // 8 % 4, sums, 0.0), 0)


@gluon.jit
def _pair(loaded: gl.tuple, chunks: Chunks, INDEX: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """Weights 2 INDEX and 2 INDEX + 1 of each chunk, in one word."""
    words, scales, all_zeros = loaded
    if chunks.widen is None:
        pair = words[INDEX]
    elif chunks.by_lane:
        LANE: gl.constexpr = INDEX % 4
        pair = chunks.widen(words[LANE], words[4 + LANE], words[8 + LANE], 1)[INDEX // 4]
    else:
        GROUP: gl.constexpr = 2 * INDEX * chunks.groups // chunks.length
        FIRST: gl.constexpr = INDEX // 4 * len(words) * 8 // chunks.length
        eight, lane = (
            words[FIRST : FIRST + len(words) * 8 // chunks.length],
            gl.to_tensor(INDEX % 4),
        )
        if len(all_zeros) == 0:
            zeros: gl.constexpr = None
        else:
            zeros = all_zeros[GROUP].to(gl.int32)
        SCALED: gl.constexpr = chunks.groups > 0 and not chunks.scales_sums
        if gl.float16 == DTYPE:
            pair = chunks.widen(eight, lane, zeros, None, DTYPE)
            if SCALED:
                pair = paired.scale_fp16(pair, scale_value(scales[GROUP]), scales[GROUP].dtype)
        elif SCALED:
            lifted = scale_value(scales[GROUP]) * LIFT
            pair = chunks.widen(eight, lane, zeros, paired.pair_of(lifted, lifted, DTYPE), DTYPE)
        else:
            lift = gl.to_tensor(paired.bits_of(LIFT, LIFT, DTYPE))
            pair = chunks.widen(eight, lane, zeros, lift, DTYPE)
    return pair


@gluon.constexpr_function
def _mma_ptx(dtype: gl.dtype) -> str:
    kind = "f16" if dtype == gl.float16 else "bf16"
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"


@gluon.jit
def _multiply(
    left: gl.tuple, right: gl.tuple, values: gl.tuple, chunks: Chunks, DTYPE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The sum over each quad's chunks of the left and of the right rows, times `values`."""
    if chunks.unpack is not None:
        lane = thread_numbers() % 4
        left = (chunks.unpack(left[0], lane), left[1], left[2])
        right = (chunks.unpack(right[0], lane), right[1], right[2])
    zero = gl.zeros_like(left[0][0], dtype=gl.float32)
    sums = (zero, zero, zero, zero)
    TYPES: gl.constexpr = "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
    for index in gl.static_range(0, chunks.length // 2, 2):
        operands = (
            _pair(left, chunks, index, DTYPE),
            _pair(right, chunks, index, DTYPE),
            _pair(left, chunks, index + 1, DTYPE),
            _pair(right, chunks, index + 1, DTYPE),
            values[index],
            values[index + 1],
        )
        sums = gl.inline_asm_elementwise(
            _mma_ptx(DTYPE), TYPES, operands + sums, (gl.float32,) * 4, False, 1
        )
    odd = thread_numbers() // 4 % 2 == 1
    of_left, of_right = gl.where(odd, sums[1], sums[0]), gl.where(odd, sums[3], sums[2])
    if chunks.scales_sums:
        of_left *= scale_value(left[1][0])
        of_right *= scale_value(right[1][0])
    return of_left, of_right


@gluon.jit
def partial_sums(
    vectors,
    w: Matrix,
    chunks: Chunks,
    experts: gl.tensor,
    here: gl.tensor,
    rows: gl.tuple,
    present: gl.tuple,
    AWAIT: gl.constexpr,
    TILE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Each quad's share of the left and the right `rows` times its vector, if it is `here`.

    With AWAIT, the first weights are loaded before the wait for the kernel that writes `vectors`.
    """
    DTYPE: gl.constexpr = vectors.dtype.element_ty
    firsts = thread_numbers() % (TILE.block_k // chunks.length) * chunks.length
    left_factors = row_factors(w, experts, rows[0], here & present[0], chunks.gain, DTYPE)
    right_factors = row_factors(w, experts, rows[1], here & present[1], chunks.gain, DTYPE)
    left, right = gl.zeros_like(left_factors), gl.zeros_like(right_factors)
    for start in range(0, w.depth, TILE.block_k * TILE.num_stages):
        lefts: gl.tuple = ()
        rights: gl.tuple = ()
        values: gl.tuple = ()
        for step in gl.static_range(TILE.num_stages):
            k = start + step * TILE.block_k + firsts
            lefts += (load_chunks(w, chunks, experts, rows[0], k, here & present[0]),)
            rights += (load_chunks(w, chunks, experts, rows[1], k, here & present[1]),)
        await_inputs(AWAIT)
        for step in gl.static_range(TILE.num_stages):
            k = start + step * TILE.block_k + firsts
            values += (load_values(vectors, w, chunks, k, here),)
        keep_loads_ahead()
        for step in gl.static_range(TILE.num_stages):
            of_left, of_right = _multiply(lefts[step], rights[step], values[step], chunks, DTYPE)
            left += of_left
            right += of_right
    return left * left_factors, right * right_factors
