"""One job: a layer's shape on one GPU, and what to do with it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from moe.activations import get_activation
from moe.formats.registry import get_format
from moe.tables.lookup import tables_from, user_folders
from moe.tiles.gpu import Gpu
from moe.tiles.ranking import BATCH_SIZES
from moe.tiles.shape import PASSES, Shape
from tuner.config.bench import BenchOptions
from tuner.config.limits import MOST_BATCH_SIZES, check_range
from tuner.config.names import MODES
from tuner.config.quantization import Quantization
from tuner.config.schema import ServerOptions
from tuner.config.serve import ServeOptions
from tuner.errors import TunerError
from tuner.workload.batches import Block, Workload, shard_blocks
from tuner.workload.routing import check_routing

_SIZES = ("hidden_size", "intermediate_size", "num_experts", "top_k")


@dataclass(frozen=True)
class Job:
    """The work for one of tp x ep GPUs. `compose_job` makes it from overrides."""

    model: str  # the name in conf/model, the source given as `hf_model`, or "custom"
    layer: Mapping[str, Any]  # MoELayer's keyword arguments, before any split
    shape: Shape  # this GPU's share
    gpu: Gpu
    hw: str = "auto"  # the GPU's name in conf/hw; "auto" if it is not listed
    device: str | None = None  # where `gpu` is, such as "cuda:0"; None if not in this machine
    hf_model: str | None = None
    tp: int = 1
    ep: int = 1
    batch_sizes: tuple[int, ...] = BATCH_SIZES
    passes: tuple[str, ...] = ("forward",)
    target: str = "moe"
    mode: str = "tune"
    routing: str = "uniform"
    max_trials: int | None = None  # None leaves it to the target
    budget_s: float | None = None
    timeout_s: float = 30.0  # for one candidate's run; a compilation gets four times as long
    workers: int | None = None  # compiling processes; None takes one for each core
    resume: bool = True
    replay: Path | None = None
    out: Path = Path("outputs")
    seed: int = 0
    command: str = "python -m tuner"  # the command that repeats this job alone
    bench: BenchOptions = field(default_factory=BenchOptions)
    serve: ServeOptions = field(default_factory=ServeOptions)
    server: ServerOptions = field(default_factory=ServerOptions)
    hints: bool = True  # whether the best tiles are also tried under cache hints
    quantization: Quantization = field(default_factory=Quantization)

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise TunerError(f"mode={self.mode}: use one of {', '.join(MODES)}")
        if not self.batch_sizes or min(self.batch_sizes) < 1:
            raise TunerError(f"batch_sizes={list(self.batch_sizes)}: give counts of 1 or more")
        if len(self.batch_sizes) > MOST_BATCH_SIZES:
            raise TunerError(
                f"batch_sizes= has more than the limit of {MOST_BATCH_SIZES}: give fewer"
            )
        check_range("batch_sizes", *self.batch_sizes)
        if not self.passes or not set(self.passes) <= set(PASSES):
            raise TunerError(f"passes={list(self.passes)}: use forward, backward or both")
        if "backward" in self.passes and get_format(self.format).quantize is not None:
            raise TunerError(f"dtype={self.format} does not train: use bf16 with passes=backward")
        for name in ("max_trials", "budget_s", "timeout_s", "workers"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise TunerError(f"{name}={value}: use a number above 0")
        check_range("max_trials", self.max_trials or 1)
        check_range("workers", self.workers or 1)
        check_routing(self.routing, self.shape)

    @property
    def format(self) -> str:
        return self.shape.format

    @property
    def activation(self) -> str:
        return get_activation(self.layer.get("activation", "swiglu")).name

    @property
    def source(self) -> str:
        """Where the times come from: "measured", "replayed" or "predicted"."""
        return "replayed" if self.replay else "measured" if self.device else "predicted"

    @property
    def folder(self) -> Path:
        """The root of this job's tables."""
        return self.out / ("predicted" if self.source == "predicted" else "tuned") / self.target

    @property
    def layer_folders(self) -> list[Path]:
        """Where MoELayer looks for tables when this job runs it: under `out`, then the user's."""
        return [self.out / "tuned" / "moe", *user_folders()]

    @property
    def title(self) -> str:
        return f"{self.model} {self.format} tp={self.tp} ep={self.ep} on {self.gpu.name}"

    @contextmanager
    def selected(self) -> Iterator[None]:
        """In this context, calls run on the job's device and take their tiles from its folders."""
        index = -1 if self.device == "cpu" else self.device
        with tables_from(self.layer_folders), torch.cuda.device(index):
            yield

    def workload(
        self, device: torch.device | str | None = None, zero_points: bool = False
    ) -> Workload:
        """Random inputs on `device`, or on the job's. "meta" allocates nothing."""
        return Workload(
            self.shape,
            self.activation,
            device or self.device or "meta",
            gpu=self.gpu,
            routing=self.routing,
            seed=self.seed,
            bias=self.layer.get("expert_bias", False),
            zero_points=zero_points,
        )


def split_shape(
    layer: Mapping[str, Any], format: str, tp: int = 1, ep: int = 1, block: Block | None = None
) -> Shape:
    """What one of tp x ep GPUs holds of the layer with these keyword arguments.

    `block` is the whole layer's scale block, if that is not the format's usual one.
    """
    for name in _SIZES:
        if layer.get(name) is None:
            raise TunerError(f"model.{name} is not set: pass it, or model=NAME, or hf_model=PATH")
    hidden, inner, experts, top_k = sizes = [layer[name] for name in _SIZES]
    names = [*(f"model.{name}" for name in _SIZES), "tp", "ep"]
    for name, value in zip(names, [*sizes, tp, ep], strict=True):
        check_range(name, value)
    if layer.get("latent_size"):  # The experts see only the projected tokens.
        check_range("model.latent_size", hidden := layer["latent_size"])
    if top_k > experts:
        raise TunerError(f"model.top_k={top_k} exceeds the {experts} experts: lower it")
    if inner % tp:
        raise TunerError(f"tp={tp} does not divide the intermediate size, {inner}: use a divisor")
    if experts % ep:
        raise TunerError(f"ep={ep} does not divide the {experts} experts: use a divisor")
    try:
        gated = get_activation(layer.get("activation", "swiglu")).gated
    except ValueError as error:
        raise TunerError(f"model.activation: {error}") from error
    try:
        blocks = shard_blocks(hidden, inner, gated, format, tp, block)
    except ValueError as error:
        raise TunerError(f"dtype={format} tp={tp}: {error}") from error
    if layer.get("weight_on_input"):
        top_k = 1  # Each (token, slot) pair reaches the kernels as a token of its own.
    return Shape(hidden, inner // tp, experts // ep, experts, top_k, gated, format, *blocks)
