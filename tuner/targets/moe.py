"""`target=moe`: this library's kernels, and the tables that MoELayer reads."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import triton

from moe.integrations.serving import NAMES
from moe.kernels import passes
from moe.tables.lookup import (
    FOLDER_VARIABLE,
    forget,
    tables_from,
    tiles_for,
    tuned_tiles,
    tuner_command,
)
from moe.tables.server_names import VLLM
from moe.tables.table import (
    Entry,
    Provenance,
    Table,
    kernel_revision,
    merge_table,
    read_table,
    table_name,
)
from moe.tiles.candidates import hint_variants
from moe.tiles.cost import predict_us
from moe.tiles.ranking import RankedTiles, best, default_tiles, is_proven
from moe.tiles.tile import Tile
from tuner.errors import TunerError
from tuner.targets.base import LAYER, Cell, Choice, Result, Target, Variant
from tuner.targets.server.backends import as_served, backend_for, served_shapes
from tuner.targets.server.launch import export
from tuner.targets.shortlist import TileSet, diagonal, shortlists
from tuner.timing import Run
from tuner.workload.batches import Batch
from tuner.workload.gradients import backward_error, bind_backward
from tuner.workload.routing import routing_identity


class MoeTarget(Target):
    """A trial times a whole pass, since the GEMMs overlap and share the quantising."""

    default_trials = 24

    def default(self, cell: Cell) -> TileSet:
        return TileSet(default_tiles(self.job.shape, cell.tokens, self.job.gpu, cell.pass_name))

    def propose(self, cell: Cell, times: Mapping[TileSet, float]) -> Sequence[TileSet]:
        """In each family, vary one GEMM at a time; then put the winners together."""
        proposed: list[TileSet] = []
        for family in _shortlists(self, cell):
            sorts = TileSet(best(family)).sorts
            working = (c for c in times if c.sorts == sorts and times[c] < math.inf)
            untried = (choice for choice in diagonal(family) if choice not in times)
            base = next(working, None) or next(untried, None)
            if base is None:
                continue
            varied = {name: [base.swapped(name, t) for t in family[name]] for name in family}
            new = [c for choices in varied.values() for c in choices if c not in times]
            proposed += new or [
                TileSet({name: min(varied[name], key=times.__getitem__)[name] for name in family})
            ]
        return proposed

    def likely(self, cell: Cell) -> Sequence[TileSet]:
        return self.propose(cell, {self.default(cell): 1.0})

    def suspect(self, choice: TileSet) -> Hashable | None:
        new = {(n, t.compiled) for n, t in choice.items() if not is_proven(t, self.job.gpu)}
        return frozenset(new) or None

    def checks_skew(self, cell: Cell) -> bool:
        return self.job.routing == "uniform" and cell.pass_name == "forward" and cell.tokens > 1

    def variants(self, cell: Cell, choice: TileSet) -> Sequence[Variant]:
        return [
            Variant(choice.swapped(name, hinted), _hint_kind(hinted))
            for name, tile in choice.items()
            for hinted in hint_variants(tile)
        ]

    def ranked(self, cell: Cell) -> Sequence[TileSet]:
        found = [choice for family in _shortlists(self, cell) for choice in diagonal(family)]
        return [self.default(cell), *sorted(found, key=lambda c: self.predicted_us(cell, c))]

    def predicted_us(self, cell: Cell, choice: TileSet) -> float:
        return predict_us(choice, self.job.shape, cell.tokens, self.job.gpu)

    def compile(self, batch: Batch, cell: Cell, choice: TileSet) -> None:
        self.bind(batch, cell, choice)(0)

    def bind(self, batch: Batch, cell: Cell, choice: TileSet) -> Run:
        gpu = self.job.gpu
        if cell.pass_name == "backward":
            return bind_backward(batch, choice, gpu)
        return lambda index: passes.forward(*batch.calls[index][:3], choice, gpu)

    def error(self, batch: Batch, cell: Cell, run: Run) -> float:
        return backward_error(batch, run) if cell.pass_name == "backward" else batch.error(run)

    def versions(self) -> dict[str, str]:
        return {"kernel_revision": kernel_revision()}

    def to_json(self, choice: TileSet) -> Any:
        return {name: tile.to_json() for name, tile in choice.items()}

    def path(self) -> Path:
        return self.job.folder / table_name(self.job.shape, self.job.gpu)

    def write(self, results: Sequence[Result]) -> None:
        guessed = replace(self._provenance, source="predicted")
        table: Table = {
            result.cell: Entry(
                result.choice, guessed if result.source == "untuned" else self._provenance
            )
            for result in results
        }
        measured = any(result.source != "untuned" for result in results)
        try:
            old = read_table(self.path()) if self.path().exists() and not measured else {}
            head = next((entry.provenance for entry in old.values()), guessed)
            merge_table(self.path(), table, self._provenance if measured else head)
        except ValueError as error:
            raise TunerError(str(error)) from error
        forget()

    def outranked(self) -> bool:
        shape, gpu = self.job.shape, self.job.gpu
        with tables_from([]):
            shipped = (tuned_tiles(shape, tokens, gpu, name) for tokens, name in self.cells())
            return self.job.source == "predicted" and all(shipped)

    def notes(self) -> list[str]:
        if (served := as_served(VLLM, self.job.shape)) == self.job.shape:
            return super().notes()
        note = (
            f"vLLM lays out this shard in its own way. For its table, run: {tuner_command(served)}"
        )
        return [*super().notes(), note]

    def closing_lines(self) -> list[str]:
        shape = self.job.shape
        if self.outranked():
            return [
                f"A table that was measured on the {self.job.gpu.name} ships for this shape, and "
                "outranks any prediction. It is used by itself, so there is nothing to set."
            ]
        backend = backend_for(shape.format) if as_served(VLLM, shape) == shape else None
        users = f"MoELayer or `vllm serve --moe-backend {backend}`" if backend else "MoELayer"
        return [f"To make {users} use it:", f"  {export(FOLDER_VARIABLE, self.job.folder)}"]

    @cached_property
    def _provenance(self) -> Provenance:
        job = self.job
        routing = routing_identity(job.routing, job.shape) if job.device else "uniform"
        return Provenance(job.source, job.gpu.name, triton.__version__, kernel_revision(), routing)


@lru_cache(maxsize=1024)
def _shortlists(target: MoeTarget, cell: Cell) -> list[RankedTiles]:
    """The cache lies outside the target, because that is pickled for every compilation."""
    return shortlists(target.job, cell, target.max_trials)


def resolve(target: Target, cell: Cell, choice: Choice) -> tuple[Target, Choice]:
    """The target that runs a choice. `LAYER` and our back ends' names run on our kernels."""
    if choice != LAYER and choice not in NAMES:
        return target, choice
    shape = target.layer_shape()
    job = replace(target.job, shape=shape if choice == LAYER else served_shapes(shape)[choice])
    with tables_from(job.layer_folders):
        return MoeTarget(job), TileSet(tiles_for(job.shape, cell.tokens, job.gpu))


def _hint_kind(tile: Tile) -> str:
    """Whether a hint survives compilation depends on whether its load is pipelined."""
    return f"{tile.kernel} {tile.num_stages > 1} {tile.cache_modifier}{tile.eviction_policy}"
