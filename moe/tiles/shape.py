"""The problem that tiles are chosen for."""

from dataclasses import dataclass, replace
from math import ceil, gcd
from typing import NamedTuple

FORWARD = ("up", "down")
BACKWARD = ("grad_hidden", "grad_input", "grad_gate_up", "grad_down")
WEIGHT_GRADIENTS = ("grad_gate_up", "grad_down")
PASSES = {"forward": FORWARD, "backward": BACKWARD}


class Gemm(NamedTuple):
    """One expert's product [rows, depth] x [columns, depth].

    A weight gradient instead sums over the rows, and gives [columns, depth].
    """

    columns: int
    depth: int
    parts: int  # 2 where each output column needs a gate row and an up row
    gathers: bool  # whether it reads tokens through the sort's order


@dataclass(frozen=True)
class Shape:
    """One rank's experts."""

    hidden_size: int
    intermediate_size: int  # after the tensor-parallel split
    num_experts: int  # held by this rank
    total_experts: int  # that tokens are routed over
    top_k: int
    gated: bool
    format: str
    # (rows, depth) under one scale of gate_up and of down; 0 stands for all of them.
    up_block: tuple[int, int] = (0, 0)
    down_block: tuple[int, int] = (0, 0)
    # Contiguous, 16-byte aligned weights with gate rows first. Only the `grouped` and `direct`
    # kernels take anything else.
    standard_layout: bool = True

    def gemm(self, name: str) -> Gemm:
        hidden, inner, parts = self.hidden_size, self.intermediate_size, 1 + self.gated
        return {
            "up": Gemm(parts * inner, hidden, parts, True),
            "down": Gemm(hidden, inner, 1, False),
            "grad_hidden": Gemm(inner, hidden, 1, True),
            "grad_input": Gemm(hidden, parts * inner, 1, False),
            "grad_gate_up": Gemm(parts * inner, hidden, 1, True),
            "grad_down": Gemm(hidden, inner, 1, True),
        }[name]

    def scale_block(self, name: str) -> tuple[int, int]:
        return {"up": self.up_block, "down": self.down_block}.get(name, (0, 0))

    def as_shard(self) -> "Shape":
        """These sizes cut from a wider layer. The cut refines the scale blocks that it crosses."""
        rows, depth = (
            extent and gcd(extent, self.intermediate_size)
            for extent in (self.up_block[0], self.down_block[1])
        )
        return replace(
            self, up_block=(rows, self.up_block[1]), down_block=(self.down_block[0], depth)
        )

    def crowded(self) -> "Shape":
        """A layer with fewer experts, whose even routing resembles this one's uneven routing.

        It holds for a few tokens, which then share about as many experts as under `routing=skewed`.
        """
        popular = self.top_k + (self.total_experts - self.top_k) / 3
        local = ceil(popular * self.num_experts / self.total_experts)
        total = round(local * self.total_experts / self.num_experts)
        return replace(self, num_experts=local, total_experts=total)

    def local_rows(self, tokens: int) -> float:
        """How many (token, slot) pairs reach this rank under even routing."""
        return tokens * self.top_k * self.num_experts / self.total_experts
