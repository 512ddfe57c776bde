"""The activations, by name. `moe.reference` has them in plain PyTorch.

Each is spelt "name" or "name(parameter=number, ...)". Its device functions take fp32 gate and up
values; one that is not gated is given its input twice.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl

import moe.activations.device as device


class _Family(NamedTuple):
    function: Callable[..., Any]
    gated: bool
    # As text: with dynamic=True, torch.compile would make a stored float symbolic.
    defaults: dict[str, str]


_FAMILIES = {
    "swiglu": _Family(device.swiglu, True, {"limit": "inf"}),
    "geglu": _Family(device.geglu, True, {}),
    "relu2": _Family(device.relu2, False, {}),
    "swiglu_clamped": _Family(
        device.swiglu, True, {"alpha": "1.702", "limit": "7.0", "beta": "1.0"}
    ),
    "swiglu_step": _Family(device.swiglu_step, True, {"limit": "7.0"}),
    "situ": _Family(device.situ, True, {"beta": "1.0", "linear_beta": "inf"}),
    "geglu_tanh": _Family(device.geglu_tanh, True, {}),
    "silu_ungated": _Family(device.swiglu, False, {}),
    "gelu_ungated": _Family(device.geglu, False, {}),
    "gelu_tanh_ungated": _Family(device.geglu_tanh, False, {}),
}
_LARGEST = 10**6  # This bounds every parameter.
_ROUNDINGS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Activation(NamedTuple):
    name: str  # the canonical spelling
    gated: bool
    family: str
    numbers: tuple[tuple[str, str], ...] = ()  # every parameter
    rounding: torch.dtype = torch.float32  # `value` is rounded to it

    @property
    def parameters(self) -> dict[str, float]:
        return {key: float(number) for key, number in self.numbers}

    @property
    def value(self) -> Any:
        return _bound(device.value_of, self)

    @property
    def slopes(self) -> Any:
        """The value's derivatives by gate and by up."""
        return _bound(device.slopes_of, self)


IDENTITY = Activation("identity", False, "identity")  # for a GEMM that nothing follows
ACTIVATIONS = {
    name: Activation(name, family.gated, name, tuple(family.defaults.items()))
    for name, family in _FAMILIES.items()
}


def spell(family: str, **parameters: float | None) -> str:
    """The canonical spelling. It leaves out a parameter that is None or at its default."""
    return _with_parameters(get_activation(family), parameters).name


def get_activation(text: str) -> Activation:
    if not isinstance(text, str):
        raise ValueError(f"activation={text!r}: use a string, such as 'swiglu(limit=10)'")
    if text in ACTIVATIONS:
        return ACTIVATIONS[text]
    return _parse(text) if torch.compiler.is_compiling() else _parsed(text)


def _parse(text: str) -> Activation:
    family, opened, rest = (part.strip() for part in text.partition("("))
    if family not in ACTIVATIONS:
        raise ValueError(f"activation={text!r} is unknown: use one of {', '.join(ACTIVATIONS)}")
    pairs = [item.partition("=") for item in rest[:-1].split(",") if item.strip()]
    try:
        given = {key.strip(): float(number) for key, _, number in pairs}
    except ValueError:
        given = {}
    if len(given) < len(pairs) or (opened and not rest.endswith(")")):
        raise ValueError(
            f"activation={text!r}: give each parameter once, as in 'situ(beta=4, linear_beta=25)'"
        )
    return _with_parameters(ACTIVATIONS[family], given)


_parsed = cache(_parse)


def _with_parameters(activation: Activation, given: Mapping[str, float | None]) -> Activation:
    family, numbers = activation.family, dict(activation.numbers)
    for key, number in given.items():
        if number is None:
            continue
        if key not in numbers:
            remedy = f"use {' or '.join(numbers)}" if numbers else "it takes none"
            raise ValueError(f"the activation {family} has no parameter {key!r}: {remedy}")
        least = -_LARGEST if (family, key) == ("swiglu_clamped", "beta") else 1 / _LARGEST
        unbounded = number == math.inf and key in ("limit", "linear_beta")
        if type(number) is bool or not isinstance(number, int | float):
            raise ValueError(f"the activation {family} has {key}={number!r}: use a number")
        if not (least <= number <= _LARGEST or unbounded):
            raise ValueError(
                f"the activation {family} has {key}={number}: use {least:g} to {_LARGEST:g}, or "
                "leave it out"
            )
        numbers[key] = repr(float(number))
    defaults = _FAMILIES[family].defaults
    changed = ", ".join(f"{key}={n}" for key, n in numbers.items() if n != defaults[key])
    name = f"{family}({changed})" if changed else family
    return Activation(name, activation.gated, family, tuple(numbers.items()))


@cache
def _bound(wrapper: Callable[..., Any], activation: Activation) -> Any:
    function = device.identity if activation == IDENTITY else _FAMILIES[activation.family].function
    constants = {key.upper(): tl.constexpr(n) for key, n in activation.parameters.items()}
    return device.bind(
        wrapper,
        activation.name,
        INNER=device.bind(function, activation.name, **constants),
        GATED=tl.constexpr(activation.gated),
        DTYPE=tl.constexpr(_ROUNDINGS[activation.rounding]),
    )
