"""Random weights, tokens and routings for one shape, and what the right output is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe import reference
from moe.formats.registry import get_format
from moe.formats.weight import QuantizedWeight, Weight, as_projection, map_weight, quantize
from moe.functional import gather_experts
from moe.inputs import Experts, Routing
from moe.tiles.cost import floor_us
from moe.tiles.gpu import Gpu
from moe.tiles.shape import Shape
from tuner.errors import TunerError
from tuner.workload.routing import draw_routing

Block = tuple[int, int]

_MOST_CALLS = 16
_CACHE_MULTIPLE = 8  # The weights in rotation are this many times the cache, so few reads hit it.
_DISTINCT_EXPERTS = 13  # The others repeat these. With a prime count, a wrong stride shows.
_CHECKED_TOKENS = 64


class Call(NamedTuple):
    """One call's inputs. `gate_up` and `down` are the tensors of `experts`, as users hold them."""

    x: Tensor
    routing: Routing  # An id of E or more is another rank's expert.
    experts: Experts
    gate_up: Weight
    down: Weight


@dataclass(frozen=True, eq=False)
class Batch:
    """The calls of one CUDA graph. Each has its own routing, so that weights come from memory."""

    shape: Shape
    calls: tuple[Call, ...]

    @property
    def tokens(self) -> int:
        return len(self.calls[0].x)

    @property
    def tolerance(self) -> float:
        """The relative error above which an output is wrong. One token's error varies widely."""
        return 1.4 * get_format(self.shape.format).tolerance

    @cached_property
    def checked(self) -> tuple[int, Tensor]:
        """The call and the tokens that are compared with the reference.

        The call is the one with the most local work, but never the last.
        """
        device, count = self.calls[0].x.device, min(self.tokens, _CHECKED_TOKENS)
        rows = torch.linspace(0, self.tokens - 1, count).round().long().to(device)
        ids = torch.stack([call.routing.ids[rows] for call in self.calls[:-1]])
        return int(self._is_local(ids).sum((1, 2)).argmax()), rows

    def error(self, run: Callable[[int], Tensor]) -> float:
        """The relative error of a forward pass; `run(i)` gives the output for `calls[i]`."""
        index, rows = self.checked
        return reference.relative_error(run(index)[rows], self._expected)

    def floor_us(self, tb_per_s: float, tflops: float) -> float:
        """The least time of a forward pass, averaged over these routings."""
        local = [call.routing.ids[self._is_local(call.routing.ids)] for call in self.calls]
        touched = sum(len(ids.unique()) for ids in local) / len(local)
        rows = sum(map(len, local)) / len(local)
        return floor_us(self.shape, self.tokens, touched, rows, tb_per_s, tflops)

    @cached_property
    def _expected(self) -> Tensor:
        index, rows = self.checked
        x, (ids, topk_weights), experts = self.calls[index][:3]
        return reference.forward(x[rows], Routing(ids[rows], topk_weights[rows]), experts)

    def _is_local(self, ids: Tensor) -> Tensor:
        return (ids >= 0) & (ids < self.shape.num_experts)


class Workload:
    """One rank's weights, allocated once. On the meta device they take no memory."""

    def __init__(
        self,
        shape: Shape,
        activation: str,
        device: torch.device | str = "cuda",
        *,
        gpu: Gpu | None = None,
        routing: str = "uniform",
        seed: int = 0,
        bias: bool = False,
        zero_points: bool = False,
    ) -> None:
        self.shape, self.routing, self.seed = shape, routing, seed
        self.device, self._zero_points = torch.device(device), zero_points
        self.gpu = gpu or Gpu.of(self.device)
        format = get_format(shape.format)
        self.dtype = format.dtypes[0] if format.quantize is None else torch.bfloat16
        self._generator = None if self.device.type == "meta" else torch.Generator(self.device)
        self._batches: dict[tuple[int, str], Batch] = {}
        self._reseed(0)
        gate_up, down = self._weight("up"), self._weight("down")
        biases = [self._normal(*w.shape[:2]).mul_(0.1) if bias else None for w in (gate_up, down)]
        stored = sum(math.prod(w.shape) for w in (gate_up, down)) * format.bits / 8
        copies = min(_MOST_CALLS, math.ceil(_CACHE_MULTIPLE * self.gpu.cache_bytes / stored))
        self._copies: list[tuple[Experts, Weight, Weight]] = []
        for _ in range(1 if self._generator is None else copies):
            if self._copies:
                gate_up, down = map_weight(torch.clone, gate_up), map_weight(torch.clone, down)
            experts = gather_experts(
                gate_up, down, activation, biases[0], biases[1], shape.total_experts
            )
            self._copies.append((experts, gate_up, down))
        self.experts, self.gate_up, self.down = self._copies[0]

    def batch(self, tokens: int, routing: str | None = None) -> Batch:
        """Every caller gets the same draws, in any order and in any process."""
        routing = routing or self.routing
        if (tokens, routing) not in self._batches:
            self._reseed(tokens)
            x = self._normal(tokens, self.shape.hidden_size)
            count = _MOST_CALLS if tokens <= 8 else 4 if tokens <= 1024 else 2
            calls = (
                Call(x, self._routing(tokens, routing), *self._copies[index % len(self._copies)])
                for index in range(count)
            )
            self._batches[tokens, routing] = Batch(self.shape, tuple(calls))
        return self._batches[tokens, routing]

    def _reseed(self, stream: int) -> None:
        if self._generator is not None:
            self._generator.manual_seed((self.seed * 1_000_003 + stream) % 2**63)

    def _normal(self, *size: int) -> Tensor:
        values = torch.empty(size, dtype=self.dtype, device=self.device)
        return values if self._generator is None else values.normal_(generator=self._generator)

    def _routing(self, tokens: int, kind: str) -> Routing:
        if self._generator is not None:
            return draw_routing(kind, self.shape, tokens, self._generator)
        size = tokens, self.shape.top_k
        ids = torch.empty(size, dtype=torch.int32, device="meta")
        return Routing(ids, torch.empty(size, dtype=torch.float32, device="meta"))

    def _weight(self, name: str) -> Weight:
        rows, depth = self.shape.gemm(name)[:2]
        count, format = self.shape.num_experts, self.shape.format
        if get_format(format).quantize is None:
            return self._normal(count, rows, depth).mul_(depth**-0.5)
        distinct = 1 if self._generator is None else min(count, _DISTINCT_EXPERTS)
        plain = self._normal(distinct, rows, depth).mul_(depth**-0.5)
        options = {"zero_point": True} if self._zero_points else {}
        weight = _quantized(plain, format, self.shape.scale_block(name), **options)
        return weight.map(lambda tensor: _repeat(tensor, count))


@cache
def shard_blocks(
    hidden: int, inner: int, gated: bool, format: str, tp: int, block: Block | None = None
) -> tuple[Block, Block]:
    """The scale blocks of gate_up and down in one of `tp` shards of a quantised layer."""
    if get_format(format).quantize is None:
        return (0, 0), (0, 0)
    gate_up, down = (
        _quantized(torch.empty(1, *size, dtype=torch.bfloat16, device="meta"), format, block)
        for size in (((1 + gated) * inner, hidden), (hidden, inner))
    )
    if tp > 1:
        gate_up, down = gate_up.shard(1, 0, tp, 1 + gated), down.shard(2, 0, tp)
    return as_projection(gate_up).block, as_projection(down).block


def check_blocks(shape: Shape) -> None:
    """Refuse scale blocks that no weights of the shape's format have."""
    try:
        experts = Workload(shape, "swiglu" if shape.gated else "relu2", "meta").experts
    except ValueError as error:
        raise TunerError(f"dtype.up_block, dtype.down_block: {error}") from error
    if (found := experts.shape(shape.top_k)) != shape:
        raise TunerError(
            f"scale blocks {shape.up_block} and {shape.down_block} do not fit {shape.format} "
            f"weights of this size: use {found.up_block} and {found.down_block}"
        )


def _quantized(plain: Tensor, format: str, block: Block | None, **options: Any) -> QuantizedWeight:
    """Integer formats are quantised in the block's own groups, so that each has its own scale."""
    if block is None:
        return quantize(plain, format, **options)
    if format.startswith("int"):
        options["group_size"] = block[1]
    return _with_block(quantize(plain, format, **options), block)


def _with_block(weight: QuantizedWeight, block: Block) -> QuantizedWeight:
    """The weight with its scales laid on another grid, as a shard or a checkpoint has them."""
    current, (_, *sizes) = as_projection(weight).block, weight.shape

    def regrid(tensor: Tensor) -> Tensor:
        for dim, size, old, new in zip((1, 2), sizes, current, block, strict=True):
            if tensor is not weight.values and old != new:
                starts = torch.arange(0, size, new or size) // (old or size)
                tensor = tensor.index_select(dim, starts.to(tensor.device))
        return tensor

    return weight.map(regrid)


def _repeat(tensor: Tensor, count: int) -> Tensor:
    """`count` experts, which repeat those of `tensor` in order."""
    out = tensor.new_empty(count, *tensor.shape[1:])
    if not tensor.is_meta:
        for piece in out.split(len(tensor)):
            piece.copy_(tensor[: len(piece)])
    return out
