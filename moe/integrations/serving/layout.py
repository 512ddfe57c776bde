"""The layout that the fast kernels take: gate rows before up rows, and whole 16-byte loads."""

import math

import torch
from torch import Tensor

from moe.formats.registry import FORMATS

_LEAST_INTERMEDIATE = 16  # `hopper_swap` takes multiples of it.


def padded_intermediate(format: str, size: int) -> int:
    """A rank's intermediate size, as the back ends pad it with zeros for a weight-only format."""
    if FORMATS[format].scaling is None or format.startswith("fp8"):
        return size
    group = (FORMATS[format].block or (0, 0))[1] if format.startswith("mx") else 1
    unit = math.lcm(_LEAST_INTERMEDIATE, FORMATS[format].chunk, group)
    return -(-size // unit) * unit


def deinterleaved(tensor: Tensor) -> Tensor:
    """[E, 2I, ...] with rows that alternate gate, up -> a copy with the gate's rows first."""
    return torch.cat((tensor[:, 0::2], tensor[:, 1::2]), 1)


def interleaved(tensor: Tensor) -> Tensor:
    """The inverse of `deinterleaved`."""
    return torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)
