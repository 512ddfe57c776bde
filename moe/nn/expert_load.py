"""Counts the experts' picks, once each however often checkpointing repeats a pass."""

import torch
from torch import Tensor

from moe.ops.library import define
from moe.torch_compat import current_autograd_node, has_saved_tensor_hooks, in_backward


def count_picks(ids: Tensor, mask: Tensor | None, experts: int) -> Tensor:
    """`ids` [T, k], with -1 for none -> int64 [E]. `torch.bincount` would make the host wait."""
    picks = (ids if mask is None else ids.where(mask[:, None], -1)).flatten().long() + 1
    return picks.new_zeros(experts + 1).scatter_add(0, picks, torch.ones_like(picks))[1:]


def _is_repeat() -> bool:
    """Whether this pass has run before with gradients on.

    A reentrant checkpoint also runs it in the backward pass, but had gradients off the first time.
    """
    if not in_backward() or not has_saved_tensor_hooks():
        return False
    node = current_autograd_node()
    return node is None or "checkpoint" not in node.name().lower()


def _add_load(load: Tensor, ids: Tensor, mask: Tensor | None) -> None:
    if not _is_repeat():
        load.add_(count_picks(ids, mask, len(load)))


# An operator, since a compiled pass must ask each time that it runs.
define("add_load(Tensor(a!) load, Tensor ids, Tensor? mask) -> ()", _add_load, lambda *_: None)
add_load = torch.ops.moe.add_load.default
