"""Every kernel kind, by the name that a tile gives it."""

from moe.tiles.kinds.base import KernelKind
from moe.tiles.kinds.blackwell import Blackwell
from moe.tiles.kinds.grouped import Direct, Grouped
from moe.tiles.kinds.hopper import Hopper
from moe.tiles.kinds.hopper_swap import HopperSwap
from moe.tiles.kinds.hopper_vector import HopperVector
from moe.tiles.kinds.vector import Vector

KINDS: dict[str, KernelKind] = {
    kind.name: kind
    for kind in (Grouped(), Hopper(), HopperSwap(), Direct(), Vector(), HopperVector(), Blackwell())
}
UNSORTED = frozenset(name for name, kind in KINDS.items() if not kind.sorts)
GLUON = frozenset(name for name, kind in KINDS.items() if kind.gluon)
WARP_SPECIALIZED = frozenset(name for name, kind in KINDS.items() if kind.warp_specialized)
WITHOUT_MATRIX_UNITS = frozenset(name for name, kind in KINDS.items() if not kind.matrix_units)
