"""The layer's dense GEMMs: the router's, the shared gate's and the latent projections'."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.ops.linear import invariant_linear


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool) -> Tensor:
    """`F.linear`, or for batch invariance our GEMM, since cuBLAS orders its sums by the rows."""
    if not batch_invariant:
        return F.linear(x, weight, bias)
    if (dtype := autocast_dtype(x)) is not None:
        x, weight = x.to(dtype), weight.to(dtype)
    if bias is None:
        return invariant_linear(x, weight)
    return (invariant_linear(x, weight, torch.float32) + bias).to(x.dtype)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast casts to on the device of `x`, if it is on."""
    kind = x.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)
