"""Checks what a layer is called with."""

import torch
from torch import Tensor

from moe.distributed.groups import Split
from moe.ops.derivatives import is_mapping, needs_reference


def flatten_call(
    x: Tensor, ids: Tensor | None, mask: Tensor | None, hidden_size: int, top_k: int, split: Split
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """[..., H], [..., k] and [...] -> [T, H], [T, k] and [T]."""
    if not isinstance(x, Tensor):
        raise ValueError(f"x is a {type(x).__name__}: pass a tensor [..., {hidden_size}]")
    if x.dim() == 0 or x.shape[-1] != hidden_size:
        raise ValueError(f"x has shape {list(x.shape)}: expected [..., {hidden_size}]")
    if split.size > 1 and not torch.compiler.is_compiling() and (needs_reference() or is_mapping()):
        raise RuntimeError(
            "a split MoELayer has no forward-mode derivative and no torch.func transforms: use "
            "backward(), or a layer that is not split"
        )
    if ids is not None:
        _check_beside(x, "topk_ids", ids, (*x.shape[:-1], top_k))
        if ids.dtype.is_floating_point or ids.dtype.is_complex or ids.dtype == torch.bool:
            raise ValueError(f"topk_ids has dtype {ids.dtype}: pass the experts' ids, as integers")
        ids = ids.reshape(-1, top_k)
    if mask is not None:
        _check_beside(x, "mask", mask, tuple(x.shape[:-1]))
        if mask.dtype != torch.bool:
            raise ValueError(
                f"mask has dtype {mask.dtype}: pass torch.bool, True for a real token, such as "
                "attention_mask.bool()"
            )
        mask = mask.reshape(-1)
    return x if x.dim() == 2 else x.reshape(-1, hidden_size), ids, mask


def _check_beside(x: Tensor, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} is a {type(tensor).__name__}: pass a tensor {list(shape)}")
    if tuple(tensor.shape) != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}: for this x it must be {list(shape)}"
        )
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device} and x on {x.device}: move it")
