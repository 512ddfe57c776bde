"""What the operators, the kernels and the plain PyTorch reference all take."""

from typing import NamedTuple

from torch import Tensor

from moe.activations import Activation, get_activation
from moe.formats.base import Projection
from moe.formats.registry import FORMATS
from moe.tiles.shape import Shape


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


class LoRA(NamedTuple):
    """Low-rank adapters: expert e's weight W [N, K] acts as W + scale * b[e] @ a[e].

    Attributes:
        a: [E, rank, K], of any float type and any strides.
        b: [E, N, rank], likewise.
        scale: Usually alpha / rank.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0


class Experts(NamedTuple):
    """One rank's experts."""

    gate_up: Projection
    down: Projection
    activation: Activation
    total_experts: int
    interleaved: bool = False  # gate_up's rows alternate gate, up
    gate_up_lora: LoRA | None = None
    down_lora: LoRA | None = None
    batch_invariant: bool = False

    def flatten(self) -> "FlatExperts":
        gate_up, down = self.gate_up, self.down
        no_lora = None, None, 1.0  # With dynamic=True, torch.compile makes a global float symbolic.
        gate_up_lora_a, gate_up_lora_b, gate_up_lora_scale = self.gate_up_lora or no_lora
        down_lora_a, down_lora_b, down_lora_scale = self.down_lora or no_lora
        # This runs in every call, and keywords take longer.
        return FlatExperts(
            gate_up.values,
            gate_up.scales,
            gate_up.bias,
            gate_up.zeros,
            gate_up.input_scale,
            down.values,
            down.scales,
            down.bias,
            down.zeros,
            down.input_scale,
            gate_up.format.name,
            self.activation.name,
            self.total_experts,
            self.interleaved,
            gate_up.global_scales,
            down.global_scales,
            gate_up_lora_a,
            gate_up_lora_b,
            gate_up_lora_scale,
            down_lora_a,
            down_lora_b,
            down_lora_scale,
            self.batch_invariant,
        )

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


class FlatExperts(NamedTuple):
    """`Experts` as tensors and plain values.

    These are the operators' arguments, which exported programs store. So a field keeps its name
    and place, and a new one goes last, with a default.
    """

    gate_up: Tensor
    gate_up_scales: Tensor | None
    gate_up_bias: Tensor | None
    gate_up_zeros: Tensor | None
    gate_up_input_scale: Tensor | None
    down: Tensor
    down_scales: Tensor | None
    down_bias: Tensor | None
    down_zeros: Tensor | None
    down_input_scale: Tensor | None
    format: str
    activation: str
    total_experts: int
    interleaved: bool
    gate_up_global_scales: Tensor | None = None
    down_global_scales: Tensor | None = None
    gate_up_lora_a: Tensor | None = None
    gate_up_lora_b: Tensor | None = None
    gate_up_lora_scale: float = 1.0
    down_lora_a: Tensor | None = None
    down_lora_b: Tensor | None = None
    down_lora_scale: float = 1.0
    batch_invariant: bool = False

    def unflatten(self) -> Experts:
        format = FORMATS[self.format]
        gate_up = Projection(
            format,
            self.gate_up,
            scales=self.gate_up_scales,
            bias=self.gate_up_bias,
            zeros=self.gate_up_zeros,
            input_scale=self.gate_up_input_scale,
            global_scales=self.gate_up_global_scales,
        )
        down = Projection(
            format,
            self.down,
            scales=self.down_scales,
            bias=self.down_bias,
            zeros=self.down_zeros,
            input_scale=self.down_input_scale,
            global_scales=self.down_global_scales,
        )
        return Experts(
            gate_up,
            down,
            get_activation(self.activation),
            self.total_experts,
            self.interleaved,
            _lora(self.gate_up_lora_a, self.gate_up_lora_b, self.gate_up_lora_scale),
            _lora(self.down_lora_a, self.down_lora_b, self.down_lora_scale),
            self.batch_invariant,
        )


def _lora(a: Tensor | None, b: Tensor | None, scale: float) -> LoRA | None:
    return None if a is None or b is None else LoRA(a, b, scale)


# Every input that can have a gradient. Past the first two, they are fields of `FlatExperts`.
DIFFERENTIABLE = (
    "x",
    "topk_weights",
    "gate_up",
    "down",
    "gate_up_bias",
    "down_bias",
    "gate_up_lora_a",
    "gate_up_lora_b",
    "down_lora_a",
    "down_lora_b",
)


def differentiable(x: Tensor, routing: Routing, experts: Experts) -> dict[str, Tensor]:
    """The inputs that are present and can have a gradient, by name."""
    named = {"x": x, "topk_weights": routing.topk_weights} | experts.flatten()._asdict()
    frozen = ("gate_up", "down") if experts.down.scales is not None else ()
    return {n: named[n] for n in DIFFERENTIABLE if named[n] is not None and n not in frozen}
