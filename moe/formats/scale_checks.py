"""Scales as checkpoints bring them. Calibration leaves those of an expert that it missed unset.

An unset scale may hold NaN, infinity, zero or whatever was in memory.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from moe.formats.base import Projection
from moe.formats.mxfp4 import exponent_scales

# The kernels fold a factor of 2^64 into a group's scale, in bf16.
_LEAST_GROUP_SCALE, _LARGEST_GROUP_SCALE = 2.0**-57, 2.0**63
# The kernels take a static input scale outside these bounds as unset, and scale each token.
LEAST_INPUT_SCALE, LARGEST_INPUT_SCALE = 1e-30, 1e30
# Under a scale this much too large, an expert's activations would be subnormal in e4m3.
_WIDEST_SPREAD = 2.0**12
_EXPERTS_AT_ONCE = 16  # This bounds the fp32 copies.


def shared_input_scale(scales: Tensor) -> Tensor:
    """Experts' static input scales, of any shape, as one float32 [1]. The host does not wait.

    It is the largest of those that are set. It is 0, so that each token gets its own scale, if
    none is set or they lie too far apart to share one.
    """
    scales = scales.detach().float()
    is_set = (scales > LEAST_INPUT_SCALE) & (scales < LARGEST_INPUT_SCALE)
    largest, least = scales.where(is_set, 0).amax(), scales.where(is_set, math.inf).amin()
    return largest.where(largest <= least * _WIDEST_SPREAD, 0).view(1)


@torch.no_grad()
def check_projection(weights: Projection, name: str, first_expert: int = 0) -> None:
    """See `QuantizedWeight.check_scales`."""
    if weights.scales is None or weights.scales.is_meta or weights.scales.numel() == 0:
        return
    scales = weights.scales, weights.global_scales
    by_part = weights.block == (0, 0)
    largest = check_set(*scales, by_part, lambda: weights.values, name, first_expert)
    if (pairs := weights.format.pairs) is not None and not pairs.by_lane and weights.block[0] == 1:
        _check_range(weights, name, largest)


def check_set(
    scales: Tensor,
    global_scales: Tensor | None,
    by_part: bool,
    values: Callable[[], Tensor],
    name: str,
    first_expert: int = 0,
) -> float:
    """Refuse unset scales of any format, and return the largest scale.

    `by_part` says that gate and up have one scale each, so that either may be unset. `values` is
    called only if an expert's scales are zero.
    """
    chunks = scales.split(_EXPERTS_AT_ONCE)
    largest = torch.cat([_magnitudes(chunk).amax(2) for chunk in chunks])  # [E, blocks of rows]
    wholes = largest if by_part else largest.amax(1, keepdim=True)
    if global_scales is not None:
        wholes = torch.cat((wholes, global_scales.abs().flatten(1)), 1)
    # vLLM and SGLang fill the scales that no checkpoint has set with the lowest float32.
    unset = ~(wholes < torch.finfo(torch.float32).max).all(1)
    if zeroed := (wholes == 0).any(1).nonzero().flatten().tolist():
        stored = values()
        for expert in zeroed:  # A blank expert may have scales of zero.
            codes = stored[expert].contiguous().view(torch.uint8)
            unset[expert] |= codes.amin() != codes.amax()
    if experts := (unset.nonzero().flatten() + first_expert).tolist():
        listed = ", ".join(map(str, experts[:8])) + " and more" * (len(experts) > 8)
        raise ValueError(
            f"{name} has scales that are NaN, infinite or zero for expert {listed}, as calibration "
            "leaves them for an expert that no token reached: quantise the model again, with "
            "every expert calibrated"
        )
    return float(largest.amax())


def _check_range(weights: Projection, name: str, largest: float) -> None:
    """Small scales beside a larger one do no harm: what they lose is negligible in the sum."""
    if _LEAST_GROUP_SCALE <= largest <= _LARGEST_GROUP_SCALE:
        return
    if any(expert.dequantize(torch.float32).any() for expert in weights.by_expert()):
        raise ValueError(
            f"the largest scale of {name} is {largest:.3g}, and the kernels for {weights.format} "
            "need one between 2^-57 and 2^63: rescale the weights, or use fp8, which has no such "
            "limit"
        )


def _magnitudes(scales: Tensor) -> Tensor:
    if scales.dtype == torch.uint8:  # These are exponents, and 255 stands for NaN.
        return exponent_scales(scales)
    return scales.float().abs()
