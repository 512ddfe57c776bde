"""What the two server targets share: the search, the baseline and the file."""

import json
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from moe.integrations.serving import PLAIN
from moe.tables import server_files
from moe.tables.files import locked, write_atomically
from moe.tables.server_files import ServerFile
from moe.tables.server_names import Server
from moe.tiles.ranking import BATCH_SIZES
from moe.tiles.shape import Shape
from tuner.config.job import Job
from tuner.errors import TunerError
from tuner.peers.common import (
    ServerExperts,
    ServerTile,
    entry_points,
    installed_version,
    is_installed,
    require,
)
from tuner.peers.formats import SERVER_FORMATS
from tuner.targets.base import LAYER, Cell, Choice, Result, Target
from tuner.targets.server.advice import DEFAULT, TRITON, Comparison, label
from tuner.targets.server.backends import as_served, backend_for, served_shapes
from tuner.targets.server.cost import candidates, predict_us
from tuner.targets.server.job import check, start_file, with_stand_in
from tuner.targets.server.launch import export, our_lines, serve_command
from tuner.targets.server.replay import read_trials
from tuner.targets.server.search import next_tiles
from tuner.timing import Run
from tuner.workload.batches import Batch, Call

# The cost model errs by a few percent, so a smaller predicted gain keeps the server's own tile.
_TRUSTED_GAIN = 1.02


class ServerTarget(Target):
    """Times a server's installed Triton kernel, and writes the file that the server looks up."""

    preloads = True
    server: ClassVar[Server]
    experts: ClassVar[type[ServerExperts]]
    variable: ClassVar[str]  # the environment variable that names the user's folder

    def __init__(self, job: Job) -> None:
        self._own_activation, job = job.activation, with_stand_in(job)
        super().__init__(job)
        self.options = job.server
        try:
            self.shape = self.server.served(self.held())
            self.format = SERVER_FORMATS[job.format]
            check(self.server, job)
            self.file_name = self.server.file_name(self.shape, job.gpu.name)
            self.shipped = server_files.shipped(self.server.package, self.shape, job.gpu)
            self.start = start_file(job, self.variable, self.path().name)
            if job.mode == "tune":
                self._written()  # A broken file is reported now, and not after the search.
        except ValueError as error:
            raise TunerError(str(error)) from None
        self.trials = read_trials(job.replay, job, self.shape) if job.replay else {}
        self.own: dict[int, ServerTile] = {}  # the installed server's choices, once it is asked

    def held(self) -> Shape:
        """The experts that the server gives its kernel on one rank."""
        return self.job.shape

    @abstractmethod
    def rule(self, tokens: int) -> ServerTile:
        """The tested release's choice when it finds no file."""

    def weights(self, call: Call) -> list[Any]:
        """The gate_up and down weights that the server's kernel gets, then their biases."""
        return [call.gate_up, call.down, call.experts.gate_up.bias, call.experts.down.bias]

    def wrap(self, call: Call) -> ServerExperts:
        """The server's kernel on a call's weights."""
        gate_up, down, up_bias, down_bias = self.weights(call)
        activation, total = self.job.activation, self.shape.total_experts
        return self.experts(gate_up, down, activation, total, call.x.dtype, (up_bias, down_bias))

    def layer_shape(self) -> Shape:
        return as_served(self.server, self.job.shape, self.job.quantization.method)

    def rivals(self) -> Sequence[Choice]:
        if not self.options.compare or not backend_for(self.job.format):
            return []
        return [LAYER if name == PLAIN else name for name in served_shapes(self.layer_shape())]

    def cells(self) -> list[Cell]:
        sizes: Sequence[int] = self.job.batch_sizes
        if self.trials and tuple(sizes) == BATCH_SIZES:
            sizes = list(self.trials)
        if self.trials and (missing := [size for size in sizes if size not in self.trials]):
            raise TunerError(
                f"replay={self.job.replay} has no trials at {missing} tokens: choose batch_sizes "
                f"from {list(self.trials)}"
            )
        return [Cell(tokens) for tokens in sizes]

    def default(self, cell: Cell) -> ServerTile:
        if (trials := self.trials.get(cell.tokens)) and trials.default:
            return trials.default
        if cell.tokens in self.own:
            return self.own[cell.tokens]
        if self.shipped:
            return self._tile(self.shipped, cell)
        return self.rule(cell.tokens).within_scale(self.shape)

    def propose(self, cell: Cell, times: Mapping[Any, float]) -> Sequence[Any]:
        tiles = self.trials[cell.tokens].us if self.trials else candidates(self.shape, self.job.gpu)
        seeds = [self.default(cell), *([self._tile(self.start, cell)] if self.start else [])]
        seeds.append(self.rule(cell.tokens).within_scale(self.shape))
        seeds = [
            t
            for t in dict.fromkeys(seeds)
            if t not in times and (t in tiles if self.trials else not t.out_of_range(self.job.gpu))
        ]
        seeds = seeds[: max(self.max_trials - len(times), 0)]
        pool = list(dict.fromkeys([*tiles, *times, *seeds]))
        predicted = predict_us(pool, self.shape, cell.tokens, self.job.gpu)
        taken = dict.fromkeys(seeds, math.inf) | dict(times)
        return [*seeds, *next_tiles(pool, predicted, taken, self.max_trials)]

    def ranked(self, cell: Cell) -> Sequence[Any]:
        tiles = [self.default(cell), *candidates(self.shape, self.job.gpu)]
        predicted = predict_us(tiles, self.shape, cell.tokens, self.job.gpu)
        # A shipped file was measured on this GPU, which no prediction is.
        predicted[0] = 0 if self.shipped else predicted[0] / _TRUSTED_GAIN
        return list(dict.fromkeys(tiles[i] for i in predicted.argsort(stable=True).tolist()))

    def predicted_us(self, cell: Cell, choice: ServerTile) -> float:
        return float(predict_us([choice], self.shape, cell.tokens, self.job.gpu))

    def recorded(self) -> Callable[[Cell, Any], float]:
        return lambda cell, choice: self.trials[cell.tokens].us.get(choice, math.inf)

    def prepared(self) -> "ServerTarget":
        """Ask the server itself for its file's name and its tiles: a later release may differ."""
        batch = self.job.workload("meta").batch(1)
        try:
            experts = self.wrap(batch.calls[0])
        except ValueError as error:
            raise TunerError(str(error)) from None
        with entry_points(self.server):
            self.file_name = experts.file_name()
            for tokens in {*BATCH_SIZES, *self.job.batch_sizes}:
                entry = experts.own_entry(tokens, self.shape.top_k)
                self.own[tokens] = ServerTile.from_json(entry).within_scale(self.shape)
        return self

    def compile(self, batch: Batch, cell: Cell, choice: ServerTile) -> None:
        if is_installed(self.server):
            call = batch.calls[0]
            self.wrap(call).compile(*self.inputs(call), choice, self.job.gpu)

    def bind(self, batch: Batch, cell: Cell, choice: ServerTile) -> Run:
        calls = [(_wrapped(self, _ByWeights(call)), self.inputs(call)) for call in batch.calls]
        return lambda index: calls[index][0](*calls[index][1], choice)

    def inputs(self, call: Call) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens, ids and top-k weights that the server's kernel gets."""
        return call.x, *call.routing

    def versions(self) -> dict[str, str]:
        if self.job.source != "measured":
            return {}
        require(self.server)
        if (padded := self.shape.intermediate_size) != self.job.shape.intermediate_size:
            raise TunerError(
                f"{self.server.title} pads this shard to {padded}: measure it with "
                f"model.intermediate_size={padded * self.job.tp}, which gives the same file"
            )
        # A saved journal may hold int8 times of the per-channel kernel, which must not resume.
        kernel = {"int8": "group-wise"} if self.job.format == "int8" else {}
        return {self.server.package: installed_version(self.server)} | kernel

    def to_json(self, choice: ServerTile) -> dict[str, Any]:
        return choice.to_json()

    def path(self) -> Path:
        return self.job.folder / self.file_name

    def write(self, results: Sequence[Result]) -> None:
        """A server takes the nearest entry however far it is, so defaults fill the whole range."""
        entries: dict[int, Any] = {n: self.to_json(self.default(Cell(n))) for n in BATCH_SIZES}
        entries |= {result.cell.tokens: self.to_json(result.choice) for result in results}
        tuned = {result.cell.tokens for result in results if result.source != "untuned"}
        with locked(self.path()):
            kept = {n: entry for n, entry in self._written().items() if n not in tuned}
            entries |= {n: self.to_json(ServerTile.from_json(entry)) for n, entry in kept.items()}
            body = self.heading() | {str(tokens): entries[tokens] for tokens in sorted(entries)}
            write_atomically(self.path(), json.dumps(body, indent=4) + "\n")

    def heading(self) -> dict[str, Any]:
        """What the file holds before its entries."""
        return {}

    def notes(self) -> list[str]:
        title, notes = self.server.title, super().notes()
        if self._own_activation != self.job.activation:
            notes.append(
                f"{self.job.activation} stands in for {self._own_activation} in the timing."
            )
        if self.start:
            notes.append(f"The search starts from {self.start.path}.")
        if self.job.source == "predicted" and not is_installed(self.server):
            notes.append(f"{title} is not installed, so these tiles were not compiled.")
        if self.job.source == "replayed":
            notes.append(
                f"The times are read from {self.job.replay}, as those of {title}'s kernel."
            )
        elif self.shipped:
            kept = ", and no prediction replaces it" * (self.job.source == "predicted")
            notes.append(f"The default is the file that {title} ships for this shape{kept}.")
        elif is_installed(self.server):
            notes.append(
                f"The default is {title}'s built-in rule: it ships no file for this shape."
            )
        else:
            notes.append(
                f"The default is the rule of {title} {self.server.tested}. If {title} ships a file "
                "of this name, prefer that one: it was measured."
            )
        return notes

    def closing_lines(self) -> list[str]:
        """The lines that serve with the fastest back end that was timed."""
        fastest = (self.comparison or Comparison()).fastest()
        if fastest == DEFAULT:
            return [serve_command(self.server, self.job)]
        if fastest == TRITON:
            return [export(self.variable, self.job.folder), self.triton_command()]
        return our_lines(self.server, self.job, label(fastest))

    def triton_command(self) -> str:
        """The line that makes the server run its Triton kernel."""
        return serve_command(self.server, self.job, "triton")

    def _tile(self, file: ServerFile, cell: Cell) -> ServerTile:
        return ServerTile.from_json(file.entry(cell.tokens)).within_scale(self.shape)

    def _written(self) -> Mapping[int, Any]:
        return server_files.read(self.path()).entries if self.path().exists() else {}


class _ByWeights:
    """A cache key under which calls are equal if they use the same copy of the weights."""

    def __init__(self, call: Call) -> None:
        self.call = call

    def __hash__(self) -> int:
        return id(self.call.down)

    def __eq__(self, other: Any) -> bool:
        return self.call.down is other.call.down


@lru_cache(maxsize=32)
def _wrapped(target: ServerTarget, weights: _ByWeights) -> ServerExperts:
    """Laying weights out may copy them, so it is done once."""
    return target.wrap(weights.call)
