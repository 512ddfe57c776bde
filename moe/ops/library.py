"""What all operators share: their registration, and what the kernels ask of a tensor."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moe.ops.derivatives import needs_gradient
from moe.runtime.launch import INTERPRETED
from moe.torch_compat import operators_are_watched, quick_apply

_LIBRARY = torch.library.Library("moe", "FRAGMENT")
_ALREADY_CURRENT = nullcontext()
_ORDINARY = {Tensor, torch.nn.Parameter, torch.dtype, type(None), bool, int, float, str, list}

_Function = Callable[..., Any]


def define(
    schema: str,
    real: _Function,
    fake: _Function,
    flops: _Function | None = None,
    gradient: tuple[_Function, _Function] | None = None,
) -> _Function:
    """Register an operator, and return the function to call it by.

    That function skips the dispatcher when nothing would see the difference: for these schemas it
    takes longer than the launches.

    Args:
        schema: Its first argument is a tensor.
        real: The operator.
        fake: Its results without their values.
        flops: Its count for `FlopCounterMode`, from its arguments.
        gradient: Its `setup_context` and `backward`.
    """
    name, direct = schema.partition("(")[0], real
    _LIBRARY.define(schema)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe::{name}", fake, lib=_LIBRARY)
    packet = getattr(torch.ops.moe, name)
    operator = packet.default
    if flops is not None:
        register_flop_formula(packet, get_raw=True)(lambda *args, out_val=None: flops(*args))
    if gradient is not None:
        keep, backward = gradient
        torch.library.register_autograd(f"moe::{name}", backward, setup_context=keep, lib=_LIBRARY)
        direct = _with_gradient(name, real, keep, backward)

    def call(*args: Any) -> Any:
        if torch.compiler.is_compiling() or _needs_dispatcher(args):
            return operator(*args)
        return direct(*args)

    return call


def define_pair(
    schema: str,
    real: _Function,
    fake: _Function,
    gradient: tuple[_Function, _Function],
    flops: _Function | None = None,
) -> _Function:
    """Register an operator, and a slower `_saving` one that has a gradient.

    The function picks between them by its first two arguments.
    """
    name, signature = schema.split("(", 1)
    plain = define(schema, real, fake, flops)
    saving = define(f"{name}_saving({signature}", real, fake, flops, gradient)

    def call(first: Tensor, second: Tensor | None, *rest: Any) -> Any:
        return (saving if needs_gradient(first, second) else plain)(first, second, *rest)

    return call


def schema_of(arguments: Any) -> str:
    """A named tuple's fields as a schema's arguments. Every tensor is optional there."""
    defaults = {name: f"={value}" for name, value in arguments._field_defaults.items()}
    return ", ".join(
        f"{'Tensor?' if is_tensor_type(kind) else kind.__name__} {name}{defaults.get(name, '')}"
        for name, kind in arguments.__annotations__.items()
    )


def is_tensor_type(annotation: Any) -> bool:
    return annotation in (Tensor, Tensor | None)


def _with_gradient(name: str, real: _Function, keep: _Function, backward: _Function) -> _Function:
    def forward(ctx: Any, *args: Any) -> Any:
        output = real(*args)
        keep(ctx, args, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return quick_apply(type(f"moe_{name}", (torch.autograd.Function,), methods))


def _needs_dispatcher(args: tuple[Any, ...]) -> bool:
    """Whether the call has a tensor subclass or another device, or something is watching it."""
    return (
        not _ORDINARY.issuperset(map(type, args))
        or not (args[0].is_cuda or (INTERPRETED and args[0].is_cpu))
        or operators_are_watched()
    )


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
