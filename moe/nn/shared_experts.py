"""The shared experts: one dense block that every token passes through."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from moe.activations import Activation
from moe.distributed.groups import Split
from moe.distributed.shards import Cut, Cuts
from moe.distributed.split_module import SplitModule, divide
from moe.reference import activate


class SharedExperts(SplitModule):
    """[T, H] -> this rank's term of [T, H]. Tensor parallelism splits it as it does an expert."""

    gate_up: Tensor
    gate_up_bias: Tensor | None
    down: Tensor
    down_bias: Tensor | None
    gate: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        width: int,
        activation: Activation,
        split: Split,
        *,
        gate: bool,
        bias: bool,
        scale: float,
        **factory: Any,
    ) -> None:
        super().__init__(split)
        self.activation, self.parts = activation.name, 2 if activation.gated else 1
        width = divide("shared_intermediate_size", width, split.tp_size, "tensor-parallel ranks")
        self.scale = None if scale == 1 else scale
        shapes = {"gate_up": (self.parts * width, hidden_size), "down": (hidden_size, width)}
        for name, shape in shapes.items():
            self.add_parameter(name, shape, **factory)
            self.add_parameter(f"{name}_bias", shape[:1] if bias else None, **factory)
        self.add_parameter("gate", (1, hidden_size) if gate else None, **factory)
        self.reset_parameters()

    def cuts(self, name: str) -> Cuts:
        _, rank, ranks = self.split.tp
        if ranks == 1 or name in ("gate", "down_bias"):
            return ()
        return (Cut(1, rank, ranks) if name == "down" else Cut(0, rank, ranks, self.parts),)

    def forward(self, x: Tensor) -> Tensor:
        share, tp = self.split.token_group.share, self.split.tp
        projected = F.linear(x, share(self.gate_up), share(self.gate_up_bias))
        hidden = activate(projected, self.activation, self.parts == 2)
        out = F.linear(hidden, share(self.down), tp.once(share(self.down_bias)))
        if (gate := self.gate) is not None:
            out = out * F.linear(x, tp.share(share(gate))).sigmoid()
        return out if self.scale is None else out * self.scale
