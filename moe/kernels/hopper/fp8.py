"""Block fp8 on the ring. Scales travel with each stage, so consumers never read global memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from moe.formats.device.operands import Matrix, Rows
from moe.kernels.hopper.compat import copy_async
from moe.kernels.hopper.pipeline import (
    Ring,
    allocate_lines,
    await_full,
    halves,
    line_layout,
    mma_layout,
    release,
)


class Scales(NamedTuple):
    """For each stage: one scale a row, and one for each half of the weights."""

    rows: Any
    left: Any
    right: Any


@gluon.jit
def allocate_scales(TILE: gl.constexpr) -> Scales:
    return Scales(
        allocate_lines(gl.float32, TILE.num_stages, TILE.block_m),
        allocate_lines(gl.float32, TILE.num_stages, 1),
        allocate_lines(gl.float32, TILE.num_stages, 1),
    )


@gluon.jit
def copy_scales(
    scales: Scales,
    stage: gl.tensor,
    a: Rows,
    w: Matrix,
    sources: gl.tensor,
    expert: gl.tensor,
    left: gl.tensor,
    right: gl.tensor,
    k: gl.tensor,
) -> None:
    """Start copying the scales at depth `k`. The weights' halves begin at `left` and `right`."""
    column_blocks = (w.depth + a.group - 1) // a.group
    row_blocks = (w.parts * w.columns + w.block_rows - 1) // w.block_rows
    copy_async(
        scales.rows.index(stage), a.scales + (sources * column_blocks + k // a.group), sources >= 0
    )
    first = (
        w.scales
        + (expert * row_blocks * column_blocks + k // a.group)
        + gl.arange(0, 1, line_layout(4))
    )
    copy_async(scales.left.index(stage), first + left // w.block_rows * column_blocks)
    right = gl.minimum(
        right // w.block_rows, row_blocks - 1
    )  # The right half may lie past the end.
    copy_async(scales.right.index(stage), first + right * column_blocks)


@gluon.jit
def _product(
    a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor, scratch: gl.tensor
) -> gl.tensor:
    pending = warpgroup_mma(a, b.permute((1, 0)), scratch, use_acc=False, is_async=True)
    return warpgroup_mma_wait(0, [pending])


@gluon.jit
def add_scaled(acc: gl.tensor, partial: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """If this were pure, the compiler would delay it past the next product, and then spill."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [partial, scale, acc], gl.float32, False, 1
    )


@gluon.jit
def multiply_scaled(
    ring: Ring,
    scales: Scales,
    step: gl.tensor,
    steps: gl.tensor,
    HALF: gl.constexpr,
    FENCE: gl.constexpr,
    TILE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """One consumer's product. While it scales a partial sum, the other has the matrix units."""
    WIDTH: gl.constexpr = TILE.block_n // 2
    ROWS: gl.constexpr = gl.SliceLayout(1, mma_layout(WIDTH, 8))
    left = gl.zeros([64, WIDTH], gl.float32, mma_layout(WIDTH, 8))
    right = gl.zeros([64, WIDTH], gl.float32, mma_layout(WIDTH, 8))
    partial = gl.zeros([64, 128], gl.float32, mma_layout(128, 8))
    for current in range(step, step + steps):
        stage = await_full(ring, current)
        if FENCE:
            fence_async_shared()
        rows = scales.rows.index(stage).slice(HALF * 64, 64).load(ROWS)
        left_scale = (rows * scales.left.index(stage).load(ROWS))[:, None]
        right_scale = (rows * scales.right.index(stage).load(ROWS))[:, None]
        a, b = ring.a.index(stage).slice(HALF * 64, 64), ring.b.index(stage)
        if WIDTH == 128:
            partial = _product(a, b.slice(0, 128), partial)
            left = add_scaled(left, partial, left_scale)
            partial = _product(a, b.slice(128, 128), partial)
            release(ring, current, True)
            right = add_scaled(right, partial, right_scale)
        else:
            partial = _product(a, b, partial)
            release(ring, current, True)
            left_part, right_part = halves(partial, 8)
            left += left_part * left_scale
            right += right_part * right_scale
    return left, right
