"""The projections around routed experts that work at a width of their own, as Nemotron's do."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.distributed.groups import Split
from moe.distributed.split_module import SplitModule
from moe.nn.dense import linear
from moe.ops.linear import invariant_linear


class LatentProjections(SplitModule):
    """Takes tokens from H to L for the experts, and their sum back. Every rank holds all of it."""

    down: Tensor
    down_bias: Tensor | None
    norm: Tensor | None
    up: Tensor
    up_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        width: int,
        split: Split,
        *,
        bias: bool,
        norm_eps: float | None,
        **factory: Any,
    ) -> None:
        super().__init__(split)
        self._norm_eps = repr(norm_eps)  # As text, since torch.compile makes a float symbolic.
        for name, shape in (("down", (width, hidden_size)), ("up", (hidden_size, width))):
            self.add_parameter(name, shape, **factory)
            self.add_parameter(f"{name}_bias", shape[:1] if bias else None, **factory)
        self.add_parameter("norm", None if norm_eps is None else (width,), **factory)
        self.reset_parameters()

    def forward(self, x: Tensor, back: bool = False) -> Tensor:
        """[T, H] -> [T, L], or the reverse with `back`. Offloading hooks see only `forward`."""
        share = self.split.token_group.share
        if not back:
            return linear(x, share(self.down), share(self.down_bias), self.batch_invariant)
        if self.norm is not None:
            x = self._normalize(x, share(self.norm))
        return linear(x, share(self.up), share(self.up_bias), self.batch_invariant)

    def _normalize(self, x: Tensor, gains: Tensor) -> Tensor:
        eps = float(self._norm_eps)
        if not self.batch_invariant:
            return F.rms_norm(x, gains.shape, gains.to(x.dtype), eps)
        wide = x.float()
        squares = invariant_linear(wide * wide, torch.ones_like(gains, dtype=wide.dtype)[None])
        return (wide * (squares / len(gains) + eps).rsqrt() * gains).to(x.dtype)
