"""Compiles the kernels of a layer's parts, for inputs like those that the layer hands them."""

from typing import TYPE_CHECKING, Any

import torch

from moe.kernels.logits import TOKEN_COUNTS
from moe.nn.dense import autocast_dtype

if TYPE_CHECKING:
    from moe.nn.layer import MoELayer

_MANY_TOKENS = 32768


@torch.no_grad()
def compile_kernels(layer: "MoELayer", **limits: Any) -> None:
    """Compile every part's kernels, within `warmup_experts`' `max_tokens` and `training`."""
    layer.experts.check_not_under_fsdp("call unshard() before warmup()")
    weight = layer.experts.down
    dtype = layer.router.layer_dtype if layer.experts.format else weight.dtype
    most = limits["max_tokens"] or _MANY_TOKENS
    # The batch-invariant dense GEMM picks one of three tiles by the number of rows.
    counts = (1, 512, most) if layer.batch_invariant else TOKEN_COUNTS
    for tokens in {min(count, most) for count in counts}:
        x = weight.new_zeros(tokens, layer.hidden_size, dtype=autocast_dtype(weight) or dtype)
        ids, weights, _ = layer.router.compile_kernels(x, limits["training"])
        if layer.shared is not None:
            layer.shared.compile_kernels(x, **limits)
        if layer.latent is not None:
            layer.latent(x := layer.latent(x), True)
    layer.experts.compile_kernels(x, ids, weights, **limits)
