"""The activations, as device functions. `moe.reference` holds their PyTorch twins.

Each takes fp32 gate and up values; an ungated one is given its one input twice.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

CLAMP_LIMIT = tl.constexpr(7.0)  # gpt-oss fixes both values
CLAMP_ALPHA = tl.constexpr(1.702)


@dataclass(frozen=True)
class Activation:
    name: str
    gated: bool
    value: Any
    slopes: Any  # the value's derivatives by gate and by up


@triton.jit
def _swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * _sigmoid(gate) * up


@triton.jit
def _swiglu_slopes(gate: tl.tensor, up: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    share = _sigmoid(gate)
    return up * share * (1.0 + gate * (1.0 - share)), gate * share


@triton.jit
def _geglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * _normal_cdf(gate) * up


@triton.jit
def _geglu_slopes(gate: tl.tensor, up: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    share = _normal_cdf(gate)
    return up * (share + gate * 0.3989422804014327 * tl.exp(-0.5 * gate * gate)), gate * share


@triton.jit
def _relu2(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    positive = _at_least(up, 0.0)
    return positive * positive


@triton.jit
def _relu2_slopes(gate: tl.tensor, up: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    slope = 2.0 * _at_least(up, 0.0)
    return slope, slope


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    gate, up = _clamp(gate, up)
    return gate * _sigmoid(CLAMP_ALPHA * gate) * (up + 1.0)


@triton.jit
def _clamped_slopes(gate: tl.tensor, up: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    held_gate, held_up = _clamp(gate, up)
    share = _sigmoid(CLAMP_ALPHA * held_gate)
    by_gate = (held_up + 1.0) * share * (1.0 + CLAMP_ALPHA * held_gate * (1.0 - share))
    return by_gate * (held_gate == gate), held_gate * share * (held_up == up)


@triton.jit
def _clamp(gate: tl.tensor, up: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return _at_most(gate, CLAMP_LIMIT), _at_least(_at_most(up, CLAMP_LIMIT), -CLAMP_LIMIT)


@triton.jit
def _at_least(x: tl.tensor, bound: tl.constexpr) -> tl.tensor:
    return tl.maximum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _at_most(x: tl.tensor, bound: tl.constexpr) -> tl.tensor:
    return tl.minimum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def _identity(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return up


IDENTITY = Activation("identity", False, _identity, None)  # for the backward pass's GEMM
ACTIVATIONS = {
    activation.name: activation
    for activation in (
        Activation("swiglu", True, _swiglu, _swiglu_slopes),
        Activation("geglu", True, _geglu, _geglu_slopes),
        Activation("relu2", False, _relu2, _relu2_slopes),
        Activation("swiglu_clamped", True, _clamped, _clamped_slopes),
    )
}


def get_activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise ValueError(f"activation={name!r} is unknown: use one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]
