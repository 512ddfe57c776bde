"""The kernels give first derivatives in reverse mode. Every other kind runs `moe.reference`."""

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor

from moe.torch_compat import in_forward_mode, in_transform, is_batched


def needs_reference() -> bool:
    """Whether forward mode, or a `torch.func` transform that differentiates, is at work."""
    return in_forward_mode() or in_transform("Grad")


def gradient_needs_reference(grad: Tensor) -> bool:
    """Within a backward pass: whether its results will be differentiated, or are batched."""
    return torch.is_grad_enabled() or needs_reference() or is_mapping() or is_batched(grad)


def needs_gradient(*tensors: Any) -> bool:
    """Whether any of these tensors may need a gradient. Under vmap a tensor cannot say."""
    return torch.is_grad_enabled() and (
        any(t is not None and t.requires_grad for t in tensors) or is_mapping()
    )


def is_mapping() -> bool:
    """Whether `torch.vmap` is at work."""
    return in_transform("Vmap")


@cache
def report_reference() -> None:
    logging.getLogger("moe").warning(
        "create_graph=True, forward mode, batched gradients and torch.func run the experts in "
        "plain PyTorch, which is much slower than the kernels"
    )
