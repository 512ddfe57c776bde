"""What the tuner asks of a target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from moe.integrations.serving.backends import source_of
from moe.tables.server_names import DTYPES
from moe.tiles.shape import Shape
from tuner.config.job import Job
from tuner.errors import TunerError
from tuner.timing import Run
from tuner.workload.batches import Batch

if TYPE_CHECKING:
    from tuner.targets.server.advice import Comparison

# All that a target needs to run one pass: one tile, or one for each GEMM. It is hashable, can be
# pickled, and prints well.
Choice = Any
LAYER = "MoELayer"  # This choice runs our kernels on the tiles that the layer would look up.


class UnavailableError(Exception):
    """A choice cannot run here, which was found out before anything was launched."""


class Cell(NamedTuple):
    """A token count and a pass: the subject of one search, and the key of a table's entry."""

    tokens: int
    pass_name: str = "forward"

    def __str__(self) -> str:
        return str(self.tokens) + ("" if self.pass_name == "forward" else f" {self.pass_name}")


class Variant(NamedTuple):
    """A choice that is worth timing only if it compiles to another binary than its original."""

    choice: Choice
    kind: str  # Once a kind of hint leaves the binary unchanged, no more of it are compiled.


class Result(NamedTuple):
    """A cell's winner. Times are None where they are not known."""

    cell: Cell
    choice: Choice
    # The job's source. It is "untuned" if the run ended first, and `choice` is then the default.
    source: str
    us: float | None = None
    default_us: float | None = None
    noise: float | None = None  # the speed-up's relative spread
    floor_us: float | None = None
    layer_us: float | None = None  # MoELayer on the same work, if the target is another's kernel


class Target(ABC):
    """A kernel to tune and a file to write.

    A target is pickled to the worker processes, which call the methods under "Running". Nothing
    else may need the GPU or the server's package. Bad input raises TunerError.
    """

    default_trials: ClassVar[int] = 16
    preloads: ClassVar[bool] = False  # whether it has a `preload` and a `prepared` step

    def __init__(self, job: Job) -> None:
        self.job = job
        self.max_trials = job.max_trials or self.default_trials
        self.comparison: Comparison | None = None  # of the `rivals`, once they are timed

    def cells(self) -> list[Cell]:
        return [Cell(tokens, name) for name in self.job.passes for tokens in self.job.batch_sizes]

    # Searching.

    @abstractmethod
    def default(self, cell: Cell) -> Choice:
        """What runs with no table. It is timed first, and wins ties."""

    @abstractmethod
    def propose(self, cell: Cell, times: Mapping[Choice, float]) -> Sequence[Choice]:
        """The next choices to time; none, or none that is new, ends the search.

        `times` holds the microseconds of all choices tried, in order: first the default, and
        infinity for a failure. Keeping to `max_trials` is up to this method. The choices of one
        answer compile side by side, as do those of all cells. To resume, the same `times` must get
        the same answer.
        """

    def likely(self, cell: Cell) -> Sequence[Choice]:
        """What `propose` will answer first if the default works. It is compiled meanwhile."""
        return ()

    def checks_skew(self, cell: Cell) -> bool:
        """Whether a choice that beats the default must also keep up with it under skew."""
        return False

    def variants(self, cell: Cell, choice: Choice) -> Sequence[Variant]:
        """Cache hints to try on the best choice."""
        return ()

    def suspect(self, choice: Choice) -> Hashable | None:
        """The part of a choice to blame if it crashes or hangs. No other cell then runs it."""
        return None

    def layer_shape(self) -> Shape:
        """The experts as this library's kernels would get them from the target's user."""
        return self.job.shape

    def rivals(self) -> Sequence[Choice]:
        """What a user could run in place of this kernel. It is timed against the winners."""
        return ()

    @abstractmethod
    def ranked(self, cell: Cell) -> Sequence[Choice]:
        """Best first, by prediction. For an absent GPU, the first that builds and fits wins."""

    def predicted_us(self, cell: Cell, choice: Choice) -> float | None:
        return None

    def recorded(self) -> Callable[[Cell, Choice], float]:
        """Under `replay=`, what stands in for the GPU: microseconds, or infinity if unknown."""
        raise TunerError("replay= holds trials of a server's kernel: add target=vllm, or drop it")

    # Running, in a worker process.

    def preload(self) -> None:  # noqa: B027
        """Make the slow imports. Before measuring, all workers call it side by side."""

    def prepared(self) -> "Target":
        """The target to use from now on, holding whatever only the preloaded modules know.

        It is called once before measuring, on the GPU, and only if `preloads` is set.
        """
        return self

    @abstractmethod
    def compile(self, batch: Batch, cell: Cell, choice: Choice) -> None:
        """Launch the choice's Triton kernels on the batch's meta tensors, as `bind` would.

        There is no device: the pool turns each launch into a compilation for the job's GPU.
        """

    @abstractmethod
    def bind(self, batch: Batch, cell: Cell, choice: Choice) -> Run:
        """A function of i that runs `batch.calls[i]` and returns the output. It is captured."""

    def error(self, batch: Batch, cell: Cell, run: Run) -> float:
        """The relative error of what `bind` returned."""
        return batch.error(run)

    # Writing.

    def versions(self) -> dict[str, str]:
        """What the times depend on besides the job, torch and Triton. A change ends resuming.

        When measuring, this is the place to refuse a server that is not installed.
        """
        return {}

    @abstractmethod
    def to_json(self, choice: Choice) -> Any:
        """The choice as the journal holds it."""

    @abstractmethod
    def path(self) -> Path:
        """The table's file, under `job.folder`."""

    @abstractmethod
    def write(self, results: Sequence[Result]) -> None:
        """Merge results into the file, under `locked` and `write_atomically`.

        It is called with all results so far whenever a cell ends, and last with one for each cell.
        An "untuned" result never replaces an entry.
        """

    @abstractmethod
    def closing_lines(self) -> list[str]:
        """How to put the file to use."""

    def outranked(self) -> bool:
        """Whether a shipped, measured table would be used in place of the one that is written."""
        return False

    def notes(self) -> list[str]:
        """Anything else that the console and the report should say."""
        job, found = self.job, self.job.quantization
        if found.experts and found.experts.scheme is None:
            return [
                f"This job is for {job.format}, since no format here holds the checkpoint's "
                f"experts: {found.experts.declined}."
            ]
        if found.format not in (None, source_of(job.format)[1]):
            whose = "The checkpoint's experts are" if found.experts else f"{job.model} ships"
            target = " target=moe" * (job.target != "moe" and found.format not in DTYPES)
            return [
                f"{whose} in {found.format}, and this job is for {job.format}. For those weights, "
                f"use dtype={found.served}{target}."
            ]
        if found.format != found.served == job.format and found.format:
            return [
                f"The checkpoint asks for fp8 activations, so the servers run it in {job.format}. "
                f"For the table that MoELayer.from_pretrained looks up, add dtype={found.format}."
            ]
        return []
