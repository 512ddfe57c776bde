"""Mixture-of-Experts layers on Triton kernels."""

from typing import Any

from torch.nn import Module

from moe.distributed.optimizers import OptimizerState, clip_grad_norm_
from moe.formats.weight import QuantizedWeight, quantize
from moe.functional import fused_experts
from moe.nn.layer import MoELayer
from moe.nn.router import RouterStats

__version__ = "0.1.0"
__all__ = [
    "MoELayer",
    "OptimizerState",
    "QuantizedWeight",
    "RouterStats",
    "clip_grad_norm_",
    "fused_experts",
    "quantize",
    "quantize_experts",
    "register_transformers",
]


def register_transformers() -> None:
    """Let transformers' models take `experts_implementation="moe"`."""
    from moe.integrations.transformers import plugin

    plugin.register_transformers()


def quantize_experts(model: Module, format: str, **options: Any) -> Module:
    """Quantise a transformers model's routed experts in place, as `quantize` does a weight."""
    from moe.integrations.transformers import packing

    return packing.quantize_experts(model, format, **options)
