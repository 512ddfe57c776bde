"""Which parameters of this process are one rank's part of a larger tensor.

torch cannot tell from the parameters themselves. They are ordinary tensors of the part's shape, so
that kernels, optimisers and the rest of a model need no DTensor. Norms, loss scaling, optimiser
state and the checks on wrappers all ask here instead.
"""

from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn

from moe.distributed.groups import Group
from moe.distributed.shards import Cuts, unplaced

if TYPE_CHECKING:
    from moe.distributed.split_module import SplitModule


class Layout(NamedTuple):
    """How a tensor is cut, and the group behind each cut."""

    cuts: Cuts
    groups: tuple[Group, ...]


split_modules: "WeakSet[SplitModule]" = WeakSet()
# FSDP1's wrappers that have flattened split tensors, and the layout of one of those.
flattened: WeakKeyDictionary[nn.Module, Layout] = WeakKeyDictionary()


def split_parameters() -> dict[Tensor, Layout]:
    found: dict[Tensor, Layout] = {}
    for module in split_modules:
        for name, parameter in (*module.named_parameters(recurse=False), *module.sharded.items()):
            if cuts := module.cuts(name):
                found[parameter] = Layout(cuts, tuple(module.cut_by(name)))
    for wrapper, (cuts, groups) in flattened.items():
        own = (p for p in wrapper.parameters() if p in found or type(p).__name__ == "FlatParameter")
        found |= dict.fromkeys(list(own), Layout(unplaced(cuts), groups))
    return found
