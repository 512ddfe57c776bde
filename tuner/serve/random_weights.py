"""Random weights for a server's model, in whatever format it has allocated them.

Under the servers' own dummy weights all tokens look alike to the routers, so a few experts get
them all.
"""

import zlib
from typing import Any

import torch
from torch import Tensor

# A field of the model's config. Packed integers do not show how many weights each one holds.
BITS_FIELD = "random_weight_bits"
# Embeddings outweigh what the layers add, so a token's experts depend on the token in every layer.
_STD, _EMBEDDING_STD = 0.01, 4.0
_FP8_STD, _FP8_LARGEST = 64.0, 448.0
# By the values' bits, the power of two that scales them to about `_STD`. Every format can hold it.
_SCALE_EXPONENTS = {4: -9, 8: -13}
_E8M0_BIAS = 127
_PACKED = ("weight", "weight_packed", "zero_point", "qzeros")
_AT_ONCE = 2**26


def randomize(model: torch.nn.Module, config: Any) -> None:
    parameters = dict(model.named_parameters())
    packed = {name.rpartition(".")[0] for name, it in parameters.items() if _is_packed(name, it)}
    for name, parameter in parameters.items():
        bits = getattr(config, BITS_FIELD, 8) if name.rpartition(".")[0] in packed else 8
        if parameter.is_meta:
            raise ValueError(f"{name} is quantised as it loads, which needs real weights")
        if parameter.dim() and parameter.numel():
            _draw(name, parameter.data, _SCALE_EXPONENTS[bits])


def _is_packed(name: str, weight: Tensor) -> bool:
    return name.endswith(_PACKED) and not weight.is_floating_point()


def _draw(name: str, weight: Tensor, scale_exponent: int) -> None:
    """The name is the seed, so that all back ends and all ranks get the same routers."""
    kind = name.rpartition(".")[2]
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    if "scale" in kind:
        _fill_scale(kind, weight, scale_exponent)
    elif "bias" in kind or kind.endswith(("g_idx", "shape")):
        weight.zero_()
    elif not weight.is_floating_point():
        if _is_packed(name, weight):
            weight.view(torch.uint8).random_(generator=generator)
    elif weight.dim() == 1:
        weight.fill_("norm" in name)
    else:
        std = _FP8_STD if weight.itemsize == 1 else _EMBEDDING_STD if "embed" in name else _STD
        for part in weight.split(max(1, _AT_ONCE // weight[0].numel())):
            drawn = torch.empty_like(part, dtype=torch.float32).normal_(0, std, generator=generator)
            part.copy_(drawn.clamp_(-_FP8_LARGEST, _FP8_LARGEST))


def _fill_scale(kind: str, scale: Tensor, exponent: int) -> None:
    if scale.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scale.view(torch.uint8).fill_(_E8M0_BIAS + exponent)
    elif (
        scale.dtype == torch.float8_e4m3fn
    ):  # nvfp4's block scales, which its global one multiplies
        scale.fill_(1)
    elif "weight_global_scale" in kind:  # compressed-tensors divides by it.
        scale.fill_(2.0**-exponent)
    elif "weight_scale" in kind or kind.endswith("scales"):
        scale.fill_(2.0**exponent)
    else:
        scale.fill_(1)
