"""Expert parallelism where each rank has its own tokens, which travel to their experts and back.

A token goes once to each rank that holds any of its experts, and comes back summed over them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.distributed.groups import Group, add_in_order


def dispatch_and_combine(
    experts: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    group: Group,
    experts_per_rank: int,
    in_order: bool,
) -> Tensor:
    """[T, H] -> [T, H]. The host waits once, to learn how many rows travel.

    An id of -1 stands for no expert. `in_order` adds a token's terms in the order of the ranks.
    """
    owners = (ids // experts_per_rank).sort(1).values
    repeated = owners == F.pad(owners, (1, 0), value=-1)[:, :-1]
    destinations = owners.masked_fill(repeated, group.size).flatten()
    counts = (destinations == torch.arange(group.size, device=x.device)[:, None]).sum(1)
    one_each = [1] * group.size
    sent, received = torch.stack([counts, group.exchange(counts, one_each, one_each)]).tolist()
    for count in (*sent, *received):
        torch._check(count >= 0)
    order = destinations.argsort(stable=True)
    tokens = order[torch.arange(sum(sent), device=x.device)] // ids.shape[1]
    rows = order.argsort().clamp(max=sum(sent)).view_as(ids)
    arrived = [
        group.exchange(_Permute.apply(tensor, tokens, rows), sent, received)
        for tensor in (x, ids, weights)
    ]
    returned = group.exchange(experts(*arrived), received, sent)
    return _Unpermute.apply(returned, tokens, rows, in_order)


def _unpermute(permuted: Tensor, rows: Tensor, in_order: bool) -> Tensor:
    """Sum for each token the `rows` [T, k] of `permuted`. An index past the end adds nothing."""
    terms = F.pad(permuted, (0, 0, 0, 1))[rows]
    return add_in_order(terms.transpose(0, 1)) if in_order else terms.sum(1, dtype=permuted.dtype)


# Each of these two is the other's gradient. Autograd's own would add with atomics, in any order.
class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return tensor[tokens]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return _unpermute(grad, ctx.saved_tensors[0], False), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, permuted: Tensor, tokens: Tensor, rows: Tensor, in_order: bool) -> Tensor:
        ctx.save_for_backward(tokens)
        return _unpermute(permuted, rows, in_order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return grad[ctx.saved_tensors[0]], None, None, None
