"""Counts the experts' picks, once each however often checkpointing repeats a pass."""

import torch
from torch import Tensor

from moe.ops.library import define
from moe.torch_compat import current_autograd_node, has_saved_tensor_hooks, in_backward

NO_GRADIENT = (
    "layer.stats had no gradient, since reentrant checkpointing runs the layer under no_grad: pass "
    "use_reentrant=False, or use return_stats in place of keep_stats"
)


def count_picks(ids: Tensor, mask: Tensor | None, experts: int) -> Tensor:
    """`ids` [T, k], with -1 for none -> int64 [E]. `torch.bincount` would make the host wait."""
    picks = (ids if mask is None else ids.where(mask[:, None], -1)).flatten().long() + 1
    return picks.new_zeros(experts + 1).scatter_add(0, picks, torch.ones_like(picks))[1:]


def _is_repeat() -> bool:
    """Whether this pass has run before with gradients on.

    A reentrant checkpoint also runs it in the backward pass, but had gradients off the first time.
    """
    return in_backward() and has_saved_tensor_hooks() and not _in_reentrant_checkpoint()


def _in_reentrant_checkpoint() -> bool:
    node = current_autograd_node()
    return node is not None and "checkpoint" in node.name().lower()


def _check_kept(counts: Tensor) -> None:
    if in_backward() and _in_reentrant_checkpoint():
        raise RuntimeError(NO_GRADIENT)


def _add_load(load: Tensor, ids: Tensor, mask: Tensor | None) -> None:
    if not _is_repeat():
        load.add_(count_picks(ids, mask, len(load)))


# These are operators, since a compiled pass must ask each time that it runs.
define("add_load(Tensor(a!) load, Tensor ids, Tensor? mask) -> ()", _add_load, lambda *_: None)
add_load = torch.ops.moe.add_load.default
# It changes nothing, but the compiler would drop an operator that has no effect.
define("check_kept(Tensor(a!) counts) -> ()", _check_kept, lambda *_: None)
check_kept = torch.ops.moe.check_kept.default
