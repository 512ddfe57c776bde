"""Random weights for a vLLM server. Its workers import this through `--worker-extension-cls`.

With vLLM's dummy weights all tokens look alike to the routers, so a few experts get them all.
"""

import zlib
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

# Embeddings outweigh what the layers add, so a token's experts depend on the token at every depth.
_STD, _EMBEDDING_STD = 0.01, 4.0
_FP8_STD, _FP8_LARGEST = 64.0, 448.0
_AT_ONCE = 2**26


class Extension:
    """It adds nothing to the worker: importing it registers the loader."""


@register_model_loader("moe_random")
class RandomLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        for name, parameter in model.named_parameters():
            if parameter.is_meta:
                raise ValueError(f"{name} is quantised as it loads, which needs real weights")
            if parameter.is_floating_point() and parameter.dim():
                draw(name, parameter.data)


def draw(name: str, weight: Tensor) -> None:
    """The name is the seed, so that all back ends, and all ranks' routers, get the same."""
    kind = name.rpartition(".")[2]
    if "weight_scale" in kind:
        weight.fill_(_STD / _FP8_STD)
    elif "bias" in kind:
        weight.zero_()
    elif weight.dim() == 1:
        weight.fill_("norm" in name or "scale" in kind)
    else:
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        std = _FP8_STD if weight.itemsize == 1 else _EMBEDDING_STD if "embed" in name else _STD
        for part in weight.split(max(1, _AT_ONCE // max(1, weight[0].numel()))):
            drawn = torch.empty_like(part, dtype=torch.float32).normal_(0, std, generator=generator)
            part.copy_(drawn.clamp_(-_FP8_LARGEST, _FP8_LARGEST))
