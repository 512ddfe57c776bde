"""What all operators share: their registration, and what the kernels ask of a tensor."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moe.runtime.launch import INTERPRETED

_LIBRARY = torch.library.Library("moe", "FRAGMENT")
_ALREADY_CURRENT = nullcontext()

_Function = Callable[..., Any]


def define(schema: str, real: _Function, fake: _Function, flops: _Function | None = None) -> None:
    """`flops` takes the operator's arguments."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe::{name}", fake, lib=_LIBRARY)
    if flops is not None:
        register = register_flop_formula(getattr(torch.ops.moe, name), get_raw=True)
        register(lambda *args, out_val=None: flops(*args))


def schema_of(arguments: Any) -> str:
    """A named tuple's fields as a schema's arguments."""
    defaults = {name: f"={value}" for name, value in arguments._field_defaults.items()}
    return ", ".join(
        f"{'Tensor?' if kind == Tensor | None else kind.__name__} {name}{defaults.get(name, '')}"
        for name, kind in arguments.__annotations__.items()
    )


def differentiate(name: str, keep: _Function, gradient: _Function) -> None:
    torch.library.register_autograd(f"moe::{name}", gradient, setup_context=keep, lib=_LIBRARY)


def define_with_gradient(
    schema: str,
    real: _Function,
    fake: _Function,
    keep: _Function,
    gradient: _Function,
    flops: _Function | None = None,
) -> None:
    """An operator, and a `_saving` one with a gradient, which costs dispatch time to have."""
    name, signature = schema.split("(", 1)
    define(schema, real, fake, flops)
    define(f"{name}_saving({signature}", real, fake, flops)
    differentiate(f"{name}_saving", keep, gradient)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return _ALREADY_CURRENT


def runs_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda or INTERPRETED


def is_dense(tensor: Tensor) -> bool:
    """Contiguous and 16-byte aligned, as the kernels want their activations."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)
