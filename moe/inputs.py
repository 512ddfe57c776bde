"""What the operators, the kernels and their plain PyTorch twins all take and give."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from moe.activations import ACTIVATIONS, Activation
from moe.formats.base import Projection
from moe.formats.registry import FORMATS
from moe.tiles.shape import Shape

Settings = tuple[str, str, int, bool]  # format, activation, total_experts, interleaved


class Rule(NamedTuple):
    """How logits become experts and weights."""

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1


class Routing(NamedTuple):
    ids: Tensor  # [T, k], contiguous
    topk_weights: Tensor  # [T, k], contiguous


class Experts(NamedTuple):
    """One rank's experts."""

    gate_up: Projection
    down: Projection
    activation: Activation
    total_experts: int
    interleaved: bool = False  # gate_up's rows alternate gate, up

    def flatten(self) -> tuple[tuple[Tensor | None, ...], Settings]:
        """The tensors, and the rest as plain values."""
        tensors = tuple(
            tensor
            for w in (self.gate_up, self.down)
            for tensor in (w.values, w.scales, w.bias, w.zeros, w.input_scale, w.global_scales)
        )
        names = self.gate_up.format.name, self.activation.name
        return tensors, (*names, self.total_experts, self.interleaved)

    @staticmethod
    def unflatten(tensors: Sequence[Any], settings: Sequence[Any]) -> "Experts":
        format, activation, total_experts, interleaved = settings
        half = len(tensors) // 2
        gate_up, down = (Projection(FORMATS[format], *t) for t in (tensors[:half], tensors[half:]))
        return Experts(gate_up, down, ACTIVATIONS[activation], total_experts, interleaved)

    def shape(self, top_k: int) -> Shape:
        experts, hidden_size, intermediate_size = self.down.shape
        return Shape(
            hidden_size,
            intermediate_size,
            experts,
            self.total_experts,
            top_k,
            self.activation.gated,
            self.gate_up.format.name,
            self.gate_up.block,
            self.down.block,
            self.gate_up.standard and self.down.standard and not self.interleaved,
        )


class Gradients(NamedTuple):
    x: Tensor | None = None
    topk_weights: Tensor | None = None
    gate_up: Tensor | None = None
    down: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
