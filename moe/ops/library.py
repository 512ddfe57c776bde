"""What all operators share: their registration, and what the kernels ask of a tensor."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from moe.runtime.launch import INTERPRETED

_LIBRARY = torch.library.Library("moe", "FRAGMENT")
_ALREADY_CURRENT = nullcontext()

_Function = Callable[..., Any]


def define(schema: str, real: _Function, fake: _Function) -> None:
    name = schema.partition("(")[0]
    _LIBRARY.define(schema)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe::{name}", fake, lib=_LIBRARY)


def differentiate(name: str, keep: _Function, gradient: _Function) -> None:
    torch.library.register_autograd(f"moe::{name}", gradient, setup_context=keep, lib=_LIBRARY)


def define_with_gradient(
    schema: str, real: _Function, fake: _Function, keep: _Function, gradient: _Function
) -> None:
    """An operator, and a `_saving` one with a gradient, which costs dispatch time to have."""
    name, signature = schema.split("(", 1)
    define(schema, real, fake)
    define(f"{name}_saving({signature}", real, fake)
    differentiate(f"{name}_saving", keep, gradient)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return _ALREADY_CURRENT


def runs_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda or INTERPRETED


def dense(tensor: Tensor) -> Tensor:
    """Contiguous and 16-byte aligned, as the kernels want their activations."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
