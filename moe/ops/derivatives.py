"""The kernels give first derivatives in reverse mode. Every other kind takes the PyTorch twins."""

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad


def needs_twin() -> bool:
    """Whether forward mode, or a `torch.func` transform that differentiates, is at work."""
    if forward_ad._current_level >= 0:
        return True
    return torch._C._are_functorch_transforms_active() and _within("Grad")


def gradient_needs_twin(grad: Tensor) -> bool:
    """Within a backward pass: whether its results will be differentiated, or are batched."""
    return (
        torch.is_grad_enabled()
        or needs_twin()
        or is_mapping()
        or _functorch.is_legacy_batchedtensor(grad)
    )


def needs_gradient(*tensors: Any) -> bool:
    """Of these tensors or Nones. Under vmap a tensor hides whether it needs one."""
    return torch.is_grad_enabled() and (
        any(t is not None and t.requires_grad for t in tensors) or is_mapping()
    )


def is_mapping() -> bool:
    """Whether `torch.vmap` is at work."""
    return torch._C._are_functorch_transforms_active() and _within("Vmap")


def _within(transform: str) -> bool:
    if torch.compiler.is_compiling():  # The stack cannot be traced, and the twins suit them all.
        return True
    return any(level.key().name == transform for level in _functorch.get_interpreter_stack())


@cache
def report_twin() -> None:
    logging.getLogger("moe").warning(
        "create_graph=True, forward mode, batched gradients and torch.func run the experts in "
        "plain PyTorch, which is much slower than the kernels"
    )
