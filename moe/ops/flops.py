"""What `FlopCounterMode` counts: two for each product in a GEMM, with the ids spread evenly."""

from collections.abc import Collection, Iterator

from torch import Tensor

from moe.inputs import Experts, Routing


def of_forward(x: Tensor, routing: Routing, experts: Experts) -> int:
    return sum(flops for _, flops in _products(routing, experts))


def of_backward(x: Tensor, routing: Routing, experts: Experts, wanted: Collection[str]) -> int:
    """Each GEMM counts once more for its weight's gradient, and once more for its input's."""
    total = 0
    for name, flops in _products(routing, experts):
        passes_through = name.startswith("down") or "x" in wanted
        total += flops * ((name in wanted) + passes_through)
    return total


def of_linear(x: Tensor, weight: Tensor, *rest: object) -> int:
    return 2 * x.shape[0] * weight.numel()


def _products(routing: Routing, experts: Experts) -> Iterator[tuple[str, int]]:
    pairs = routing.ids.numel() * len(experts.down.values) // experts.total_experts
    for name in ("gate_up", "down"):
        (_, rows, columns), lora = getattr(experts, name).shape, getattr(experts, f"{name}_lora")
        yield name, 2 * pairs * rows * columns
        if lora is not None:
            yield f"{name}_lora_a", 2 * pairs * lora.a.shape[1] * columns
            yield f"{name}_lora_b", 2 * pairs * lora.a.shape[1] * rows
