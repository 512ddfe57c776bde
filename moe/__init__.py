"""Mixture-of-Experts layers on Triton kernels."""

import warnings
from importlib.util import find_spec
from typing import Any

if find_spec("numpy") is None:  # It is no dependency of ours, and torch warns of that as it loads.
    warnings.filterwarnings("ignore", "Failed to initialize NumPy", UserWarning)

from torch.nn import Module

from moe.distributed.gradients import clip_grad_norm_
from moe.distributed.optimizers import OptimizerState
from moe.distributed.wrappers import prepare_for_ddp
from moe.formats.weight import QuantizedWeight, quantize
from moe.functional import fused_experts, warmup_experts
from moe.inputs import LoRA
from moe.nn.layer import MoELayer
from moe.nn.peft_files import load_lora, save_lora
from moe.nn.router import RouterStats

__version__ = "0.1.0"
__all__ = [
    "LoRA",
    "MoELayer",
    "OptimizerState",
    "QuantizedWeight",
    "RouterStats",
    "clip_grad_norm_",
    "fused_experts",
    "load_lora",
    "prepare_for_ddp",
    "quantize",
    "quantize_experts",
    "register_transformers",
    "save_lora",
    "use_in_torchtitan",
    "warmup_experts",
]


def register_transformers() -> None:
    """Let transformers' models take `experts_implementation="moe"`."""
    from moe.integrations.transformers import plugin

    plugin.register_transformers()


def quantize_experts(model: Module, format: str, **options: Any) -> Module:
    """Quantise a transformers model's routed experts in place, as `quantize` does a weight."""
    from moe.integrations.transformers import packing

    return packing.quantize_experts(model, format, **options)


def use_in_torchtitan(target: Any) -> None:
    """Run a torchtitan 0.3 model's routed experts on these kernels. All else stays its own.

    Args:
        target: A `Trainer.Config`, a model's config, or a model that is not yet parallelized.
    """
    try:
        from moe.integrations.torchtitan import experts
    except ImportError as error:
        raise ImportError(
            f"this needs torchtitan 0.3 ({error}): install this package with its `torchtitan` "
            'extra, as in pip install ".[torchtitan]"'
        ) from error
    experts.use_in_torchtitan(target)
