"""Which thread holds which of a slab's weights.

A thread holds rows g and g + 8 of its warp's 16, and of each 8 weights in a row the pair that its
`lane` names. The four lanes that share two rows are a quad.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def _layout(sizes: tuple[int, ...], by_lane: bool) -> gl.DistributedLinearLayout:
    """For [SLAB, *sizes]. A thread holds all of `sizes`, but for the last if that is `by_lane`."""

    def basis(dim: int, step: int) -> list[int]:
        return [step * (other == dim) for other in range(1 + len(sizes))]

    held = range(len(sizes) - by_lane, 0, -1)
    registers = [basis(d, 1 << bit) for d in held for bit in range(sizes[d - 1].bit_length() - 1)]
    lanes = [basis(len(sizes), step * by_lane) for step in (1, 2)]
    lanes += [basis(0, step) for step in (1, 2, 4)]
    warps = [basis(0, 16), basis(0, 32)]
    return gl.DistributedLinearLayout([*registers, basis(0, 8)], lanes, warps, [], [64, *sizes])


@gluon.constexpr_function
def words_layout(words: int, by_lane: bool) -> gl.DistributedLinearLayout:
    return _layout((words,), by_lane)


@gluon.constexpr_function
def runs_layout() -> gl.DistributedLinearLayout:
    """For [SLAB, 16] words. Each lane of a quad holds four neighbours."""
    lanes = [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]]
    registers = [[0, 1], [0, 2], [8, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 16])


@gluon.constexpr_function
def pairs_layout(groups: int, *dropped: int) -> gl.DistributedLinearLayout:
    """[row, group, 8 weights of the group, lane], without the `dropped` dimensions."""
    layout = _layout((groups, 8 // groups, 4), True)
    for dim in dropped:
        layout = gl.SliceLayout(dim, layout)
    return layout


@gluon.constexpr_function
def quad_layout() -> gl.DistributedLinearLayout:
    """For [SLAB, 2]. Each lane of a quad holds one of the four numbers of its rows."""
    lanes = [[0, 1], [8, 0], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([], lanes, [[16, 0], [32, 0]], [], [64, 2])
