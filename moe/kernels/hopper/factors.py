"""What is left to apply to a weight row's sums once the main loop has ended."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe.formats.device.operands import Matrix, load_global_scales, load_scales


@gluon.jit
def row_factors(
    w: Matrix,
    experts: gl.tensor,
    rows: gl.tensor,
    mask: gl.tensor,
    GAIN: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tensor:
    """The scales that cover whole rows, and the `Pairs.gain` if the activations' DTYPE is bf16."""
    factors = gl.full_like(rows, GAIN if gl.bfloat16 == DTYPE else 1.0, dtype=gl.float32)
    if w.fnuz:  # Its exponent's bias is one more than that of e4m3fn.
        factors *= 0.5
    if w.scales is not None and w.block_depth == 0:
        factors *= load_scales(w, experts, rows, 0, mask)
    if w.global_scales is not None:
        factors *= load_global_scales(w, experts, rows, mask)
    return factors
