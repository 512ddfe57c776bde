"""Mixture-of-Experts layers on Triton kernels."""

from moe.formats.weight import QuantizedWeight, quantize
from moe.functional import fused_experts

__all__ = ["QuantizedWeight", "fused_experts", "quantize"]
