"""The shared experts: one dense block that every token passes through."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe.activations import Activation
from moe.distributed.groups import Split
from moe.distributed.shards import Cut, Cuts
from moe.distributed.split_module import SplitModule, divide
from moe.functional import fused_experts, warmup_experts
from moe.nn.dense import linear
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
        gate_up, gate_up_bias = share(self.gate_up), share(self.gate_up_bias)
        down, down_bias = share(self.down), tp.once(share(self.down_bias))
        if (gate := self.gate) is not None:
            gate = linear(x, tp.share(share(gate)), None, self.batch_invariant)
        if self.batch_invariant:
            # A CPU's sigmoid rounds a tensor's last few elements unlike the others.
            weights = torch.ones_like(x[:, :1]) if gate is None else gate.double().sigmoid()
            out = self._as_expert(fused_experts, x, weights, gate_up, down, gate_up_bias, down_bias)
        else:
            hidden = activate(F.linear(x, gate_up, gate_up_bias), self.activation, self.parts == 2)
            out = F.linear(hidden, down, down_bias)
            out = out if gate is None else out * gate.sigmoid()
        return out if self.scale is None else out * self.scale

    def compile_kernels(self, x: Tensor, **limits: Any) -> None:
        """For calls like this one. `limits` are `warmup_experts`' `max_tokens` and `training`."""
        if self.batch_invariant:
            self(x)
            tensors = self.gate_up, self.down, self.gate_up_bias, self.down_bias
            self._as_expert(partial(warmup_experts, **limits), x, x[:, :1], *tensors)

    def _as_expert(
        self, run: Callable[..., Any], x: Tensor, weights: Tensor, *tensors: Tensor | None
    ) -> Any:
        """`run` on one routed expert that every token picks."""
        gate_up, down, *biases = (None if tensor is None else tensor[None] for tensor in tensors)
        routing = torch.zeros_like(weights, dtype=torch.int32), weights.float()
        keywords = {"gate_up_bias": biases[0], "down_bias": biases[1], "batch_invariant": True}
        return run(x, gate_up, down, *routing, self.activation, **keywords)
