"""From a server's global expert ids to this rank's, in one launch where PyTorch would take four."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe.runtime.launch import cdiv

_BLOCK = 1024


def local_ids(ids: Tensor, expert_map: Tensor) -> Tensor:
    """int32 [T, k]. Another rank's expert becomes -1, and a padded row's -1 stays."""
    local = torch.empty(ids.shape, dtype=torch.int32, device=ids.device)
    count = ids.numel()
    _look_up[(cdiv(count, _BLOCK),)](
        ids.contiguous(), expert_map, local, count, len(expert_map), _BLOCK
    )
    return local


# One binary for each dtype of the ids, so that the warm-up leaves none to compile.
@triton.jit(do_not_specialize=["ids", "expert_map", "count", "experts"])
def _look_up(ids, expert_map, local, count, experts, BLOCK: tl.constexpr):
    slots = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    picked = tl.load(ids + slots, slots < count, -1)
    found = tl.load(expert_map + picked, (picked >= 0) & (picked < experts), -1)
    tl.store(local + slots, found.to(tl.int32), slots < count)
