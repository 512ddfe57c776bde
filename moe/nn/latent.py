"""The projections around routed experts that work at a width of their own, as Nemotron's do."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from moe.distributed.groups import Split
from moe.distributed.split_module import SplitModule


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
        self._norm_eps = repr(norm_eps)  # As text, for the same reason as the router's rule.
        for name, shape in (("down", (width, hidden_size)), ("up", (hidden_size, width))):
            self.add_parameter(name, shape, **factory)
            self.add_parameter(f"{name}_bias", shape[:1] if bias else None, **factory)
        self.add_parameter("norm", None if norm_eps is None else (width,), **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.norm is not None:
            nn.init.ones_(self.norm)

    def forward(self, x: Tensor, back: bool = False) -> Tensor:
        """[T, H] -> [T, L], or `back`. Both ways are calls of the module, which hooks can see."""
        share = self.split.token_group.share
        if not back:
            return F.linear(x, share(self.down), share(self.down_bias))
        if self.norm is not None:
            x = F.rms_norm(x, self.norm.shape, share(self.norm).to(x.dtype), float(self._norm_eps))
        return F.linear(x, share(self.up), share(self.up_bias))
