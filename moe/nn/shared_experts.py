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
    down: Tensor
    gate: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        width: int,
        activation: Activation,
        split: Split,
        *,
        gate: bool,
        **factory: Any,
    ) -> None:
        super().__init__(split)
        self.activation, self.parts = activation.name, 2 if activation.gated else 1
        width = divide("shared_intermediate_size", width, split.tp_size, "tensor-parallel ranks")
        self.add_parameter("gate_up", (self.parts * width, hidden_size), **factory)
        self.add_parameter("down", (hidden_size, width), **factory)
        self.add_parameter("gate", (1, hidden_size) if gate else None, **factory)
        self.reset_parameters()

    def cuts(self, name: str) -> Cuts:
        _, rank, ranks = self.split.tp
        if ranks == 1 or name == "gate":
            return ()
        return (Cut(1, rank, ranks) if name == "down" else Cut(0, rank, ranks, self.parts),)

    def forward(self, x: Tensor) -> Tensor:
        share = self.split.token_group.share
        hidden = activate(F.linear(x, share(self.gate_up)), self.activation, self.parts == 2)
        out, gate = F.linear(hidden, share(self.down)), self.gate
        return (
            out if gate is None else out * F.linear(x, self.split.tp.share(share(gate))).sigmoid()
        )
