"""Each GEMM as something that can be timed alone."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor

from moe.activations import IDENTITY
from moe.formats.device.operands import Rows
from moe.kernels.down import project_and_combine, project_down
from moe.kernels.grad_weight import weight_gradient
from moe.kernels.prepare import fp8_group, handed_group, prepare
from moe.kernels.schedule import PassContext
from moe.kernels.sort import Plan, sort_by_expert
from moe.kernels.up import project_up
from moe.tiles.gpu import Gpu
from moe.tiles.tile import Tile
from tuner.timing import Run
from tuner.workload.batches import Batch


class Stages:
    """A batch's GEMMs. The rows are already sorted, and the down GEMM's already quantised."""

    def __init__(self, batch: Batch, gpu: Gpu) -> None:
        self._batch, self._gpu = batch, gpu
        self._plans: dict[int, list[Plan]] = {}
        self._quantized: dict[tuple[int, int], Rows] = {}

    def run(self, name: str, tile: Tile) -> Run:
        """Call it once outside a CUDA graph first: that prepares its inputs."""
        stage: Callable[..., Any] = getattr(self, f"_{name}")

        def run(index: int) -> Any:
            plan = self._plan(tile)[index]
            return stage(
                self._batch.calls[index], PassContext(plan, self._batch.shape, self._gpu), tile
            )

        return run

    def _plan(self, tile: Tile) -> list[Plan]:
        ids = [call.routing.ids for call in self._batch.calls]
        if not tile.sorts:
            return [Plan(each) for each in ids]
        if tile.block_m not in self._plans:
            sizes = self._batch.shape.num_experts, tile.block_m, tile.block_m
            self._plans[tile.block_m] = [sort_by_expert(each, *sizes, self._gpu) for each in ids]
        return self._plans[tile.block_m]

    def _random_rows(self, width: int) -> Tensor:
        x, routing = self._batch.calls[0][:2]
        return x.new_empty(routing.ids.numel(), width).normal_()

    @cached_property
    def _hidden(self) -> Tensor:
        return self._random_rows(self._batch.shape.intermediate_size)

    @cached_property
    def _saved(self) -> Tensor:
        return self._random_rows(self._batch.shape.gemm("up").columns)

    def _up(self, inputs: Any, context: PassContext, tile: Tile) -> Any:
        gate_up, down, activation = inputs.experts[:3]
        group = handed_group(down, tile)
        return project_up(inputs.x, gate_up, activation, context, tile, group=group)

    def _down(self, inputs: Any, context: PassContext, tile: Tile) -> Any:
        down = inputs.experts.down
        if (form := (fp8_group(down, tile), handed_group(down, tile))) not in self._quantized:
            self._quantized[form] = prepare(Rows(self._hidden), down, 1, tile, self._gpu)[0]
        hidden = self._quantized[form]
        if tile.kind.combines:
            return project_and_combine(hidden, down, inputs.routing.topk_weights, context, tile)
        return project_down(hidden, down, inputs.x.dtype, context, tile)

    def _grad_hidden(self, inputs: Any, context: PassContext, tile: Tile) -> Any:
        return project_up(inputs.x, inputs.experts.down.transposed(), IDENTITY, context, tile)

    def _grad_input(self, inputs: Any, context: PassContext, tile: Tile) -> Any:
        weights = inputs.experts.gate_up.transposed()
        return project_down(Rows(self._saved), weights, inputs.x.dtype, context, tile)

    def _grad_gate_up(self, inputs: Any, context: PassContext, tile: Tile) -> Any:
        return weight_gradient(inputs.x, self._saved, False, context, tile)

    def _grad_down(self, inputs: Any, context: PassContext, tile: Tile) -> Any:
        return weight_gradient(inputs.x, self._hidden, True, context, tile)
