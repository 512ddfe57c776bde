"""Gradient norms and loss scaling over all ranks' parts of a split layer.

With only its own experts in view, each rank would clip by another factor or skip other steps, and
the ranks' copies of the other parameters would drift apart.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moe import torch_compat
from moe.distributed.layouts import split_parameters


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Clip the 2-norm of a `model`'s gradients, and return it. All ranks call this together.

    It is torch's function, except that FSDP2 may have the parameters on several meshes even where
    no layer is split.
    """
    meshes = _by_mesh(p for p in model.parameters() if p.grad is not None)
    norms = [_whole(nn.utils.get_total_norm([p.grad for p in some])) for some in meshes]
    total = nn.utils.get_total_norm(norms)
    for parameters in meshes:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, total)
    return total


def install() -> None:
    clipping = "clipping a split layer's gradients"
    for path in (torch_compat.TOTAL_NORM, "torch.nn.utils:get_total_norm"):
        torch_compat.intercept(path, _total_norm, clipping)
    torch_compat.intercept(torch_compat.CLIP_WITH_NORM, _clip, clipping)
    torch_compat.intercept(torch_compat.UNSCALE_GRADIENTS, _unscale, "GradScaler on a split layer")


def _by_mesh(tensors: Tensor | Iterable[Tensor]) -> list[list[Any]]:
    """torch cannot take DTensors of several meshes in one call."""
    meshes = defaultdict(list)
    for tensor in [tensors] if isinstance(tensors, Tensor) else tensors:
        meshes[getattr(tensor, "device_mesh", None)].append(tensor)
    return list(meshes.values())


def _clip(clip: Callable[..., None], parameters: Any, *args: Any, **keywords: Any) -> None:
    for some in _by_mesh(parameters):
        clip(some, *args, **keywords)


@torch.no_grad()
def _total_norm(
    norm_of: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    groups = {t: layout.groups for p, layout in split_parameters().items() for t in (p, p.grad)}
    if not any(tensor in groups for tensor in tensors):
        return norm_of(tensors, norm_type, error_if_nonfinite, foreach)
    alike = defaultdict(list)
    for tensor in tensors:
        alike[groups.get(tensor, ()), getattr(tensor, "device_mesh", None)].append(tensor)
    norms = []
    for (splitting, _), some in alike.items():
        norm = _whole(norm_of(some, norm_type, False, foreach))[None]
        for group in splitting:
            norm = group.join(norm, 0, 1)
        norms.append(norm)
    return norm_of(norms, norm_type, error_if_nonfinite)


def _whole(norm: Any) -> Tensor:
    """FSDP2 leaves a rank's share of a norm in a DTensor."""
    return (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).float()


def _unscale(
    unscale: Callable[..., dict[Any, Tensor]],
    scaler: Any,
    optimizer: Optimizer,
    *args: Any,
    **keywords: Any,
) -> dict[Any, Tensor]:
    """An overflow in any rank's part counts on all of them."""
    overflows, layouts = unscale(scaler, optimizer, *args, **keywords), split_parameters()
    held = (p for each in optimizer.param_groups for p in each["params"] if p in layouts)
    for group in dict.fromkeys(group for p in held for group in layouts[p].groups):
        for overflow in overflows.values():
            overflow.copy_(group.sum(overflow).clamp(max=1))
    return overflows
