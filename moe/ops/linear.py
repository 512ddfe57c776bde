"""Dense products as torch.library operators, for what `F.linear` does not promise."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.kernels.linear import linear
from moe.ops import flops
from moe.ops.derivatives import needs_reference
from moe.ops.dispatch import run_by_token
from moe.ops.library import define_pair, runs_kernels
from moe.tiles.gpu import Gpu
from moe.tiles.invariant import linear_tile


def wide_logits(x: Tensor, weight: Tensor) -> Tensor:
    """[T, H] by [E, H], of one dtype -> [T, E] in fp32, without rounding to that dtype between."""
    if needs_reference():
        return _in_plain_torch(x, weight, torch.float32)
    return _call_wide(x, weight)


def invariant_linear(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """[T, K] by [N, K], of one dtype -> [T, N]. A row has the same bits in any batch."""
    if (
        x.dim() != 2
        or weight.dim() != 2
        or (x.shape[1], x.dtype) != (weight.shape[1], weight.dtype)
    ):
        raise ValueError(
            f"x is {x.dtype} {list(x.shape)} and the weight {weight.dtype} {list(weight.shape)}: "
            "expected [T, K] and [N, K] of one dtype"
        )
    dtype = x.dtype if dtype is None else dtype
    if needs_reference():
        return _in_plain_torch(x, weight, dtype)
    return _call_invariant(x, weight, dtype)


def _in_plain_torch(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), weight.float()).to(dtype)


def _wide_logits(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cuda and torch.version.hip is None and x.element_size() == 2 and x.shape[0] > 0:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    # Autocast leaves a product alone if it is given its output.
    return torch.mm(x.float(), weight.float().T, out=_empty(x, weight))


def _invariant_linear(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    if x.numel() == 0 or weight.numel() == 0:
        return _empty(x, weight, dtype).zero_()
    if not runs_kernels(x):  # PyTorch picks its loops by the number of rows.
        weight = weight.float()
        return torch.cat([_in_plain_torch(row.clone(), weight, dtype) for row in x.split(1)])
    tile = linear_tile(x.shape[0], weight.shape[0], x.element_size(), Gpu.of(x.device))
    return run_by_token(linear, (x,), (weight, dtype, tile))


def _empty(x: Tensor, weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), (by_x, by_weight, *rest) = ctx.saved_tensors, ctx.needs_input_grad
    grad = grad.to(x.dtype)
    return grad @ weight if by_x else None, grad.T @ x if by_weight else None, *(None for _ in rest)


_SHARED = _empty, (_keep_operands, _gradient), flops.of_linear
_call_wide = define_pair("wide_logits(Tensor x, Tensor weight) -> Tensor", _wide_logits, *_SHARED)
_call_invariant = define_pair(
    "invariant_linear(Tensor x, Tensor weight, ScalarType dtype) -> Tensor",
    _invariant_linear,
    *_SHARED,
)
