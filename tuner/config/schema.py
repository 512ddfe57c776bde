"""The overrides that the tuner takes. Hydra checks names and types against these classes.

Nothing here imports torch, so that a typo is answered at once.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from tuner.errors import TunerError

_PACKAGE = Path(__file__).resolve().parents[1]
# Installed, conf/ lies inside the package; in a checkout, beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

GRIDS = ("reference", "formats", "training")
MEASURE_NAMES = ("time", "layer", "memory", "host", "training")
DEFAULT_PEERS = (
    "vllm", "vllm_tuned", "deep_gemm", "grouped_mm", "grouped_mm_gather", "liger"
)  # fmt: skip
PEERS = (*DEFAULT_PEERS, "grouped_mm_compiled")
CONTENDERS = ("default", "untuned", "tuned")
COMPILE_MODES = ("graphs", "inductor", "none")


@dataclass
class ModelConfig:
    """MoELayer's arguments that describe a model.

    None leaves one to the checkpoint, or to MoELayer's default.
    """

    hidden_size: int | None = None
    intermediate_size: int | None = None
    num_experts: int | None = None
    top_k: int | None = None
    activation: str | None = None
    scoring: str | None = None
    renormalize: bool | None = None
    routed_scaling_factor: float | None = None
    num_groups: int | None = None
    top_groups: int | None = None
    selection_bias: bool | None = None
    router_bias: bool | None = None
    router_dtype: str | None = None
    router_jitter: float | None = None
    expert_bias: bool | None = None
    weight_on_input: bool | None = None
    shared_intermediate_size: int | None = None
    shared_gate: bool | None = None


@dataclass
class HardwareConfig:
    """The fields of `moe.tiles.gpu.Gpu`, for a GPU that is not in this machine.

    If `name` is None or that of a GPU present, the device is asked and the others are ignored.
    """

    name: str | None = None
    arch: str | None = None
    multiprocessors: int | None = None
    shared_memory: int | None = None
    cache_bytes: int | None = None
    tb_per_s: float | None = None
    tflops: float | None = None


@dataclass
class FormatConfig:
    format: str = "bf16"
    # [rows, depth] under one scale, for weights that were not quantised in the format's usual way.
    up_block: list[int] | None = None
    down_block: list[int] | None = None


@dataclass
class BenchOptions:
    """The `bench.*` overrides."""

    grid: str | None = None  # None takes the job's own shape
    # The next three are each a list, or one name.
    shapes: Any = None  # of the grid; None takes all
    measure: Any = None  # None takes "training" for that grid, else "time"
    peers: Any = None  # None takes DEFAULT_PEERS
    vllm_folder: str | None = None  # of tuned vLLM files, besides the one under `out`
    vllm_trials: int = 0  # also try this many of the tiles predicted to suit vLLM best
    liger_shapes: int = 1  # Liger runs on the first so many: it tunes 240 kernels for each.
    rounds: int = 9
    name: str | None = None  # starts the results' file names

    @property
    def measures(self) -> list[str]:
        default = "training" if self.grid == "training" else "time"
        return chosen("measure", self.measure, MEASURE_NAMES, [default])

    @property
    def peer_names(self) -> list[str]:
        return chosen("peers", self.peers, PEERS, DEFAULT_PEERS)

    def check(self) -> None:
        chosen("grid", self.grid, GRIDS, [])
        chosen("peers", self.peers, PEERS, [])
        if not self.measures:
            raise TunerError(f"bench.measure=[]: choose from {', '.join(MEASURE_NAMES)}")
        for name, least in (("vllm_trials", 0), ("liger_shapes", 0), ("rounds", 1)):
            if (value := getattr(self, name)) < least:
                raise TunerError(f"bench.{name}={value}: use {least} or more")


@dataclass
class ServeOptions:
    """The `serve.*` overrides."""

    weights: str | None = None  # a checkpoint's folder or hub id
    layers: int | None = None  # keep only the first so many
    input_len: int = 256
    output_len: int = 32
    concurrency: Any = field(default_factory=lambda: [1, 16, 64])  # a list, or one number
    rounds: int = 3  # timed batches for each contender and concurrency
    compile: str | None = None  # how decoding steps run: graphs on a GPU, none on the CPU
    contenders: list[str] = field(default_factory=lambda: list(CONTENDERS))
    device: str | None = None  # "cpu" tries the benchmark out without a GPU

    @property
    def concurrencies(self) -> list[int]:
        return as_list(self.concurrency)

    def check(self) -> None:
        if not self.concurrencies or any(type(n) is not int or n < 1 for n in self.concurrencies):
            raise TunerError(
                f"serve.concurrency={self.concurrency}: give counts of 1 or more, as in [1,16,64]"
            )
        for name, least in (("layers", 1), ("input_len", 2), ("output_len", 2), ("rounds", 1)):
            if (value := getattr(self, name)) is not None and value < least:
                raise TunerError(f"serve.{name}={value}: use {least} or more")
        if self.compile not in (None, *COMPILE_MODES):
            raise TunerError(f"serve.compile={self.compile}: use one of {', '.join(COMPILE_MODES)}")
        if not self.contenders or not set(self.contenders) <= set(CONTENDERS):
            raise TunerError(
                f"serve.contenders={self.contenders}: choose from {', '.join(CONTENDERS)}"
            )
        if self.device not in (None, "cpu"):
            raise TunerError(
                f"serve.device={self.device}: use cpu, or choose a GPU with CUDA_VISIBLE_DEVICES"
            )


@dataclass
class ServerOptions:
    """The `server.*` overrides."""

    # A file of either server, or a folder of them, whose tiles are tried first. Unset, it is the
    # folder that the server's environment variable names.
    start: str | None = None
    # Whether SGLang runs the shared expert as one more routed expert. Unset, its own rule decides.
    fused_shared_expert: bool | None = None
    # The Triton release that SGLang will run on, which names its folder. Unset, the installed one.
    triton_version: str | None = None


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    hf_model: str | None = None
    hw: HardwareConfig = field(default_factory=HardwareConfig)
    dtype: FormatConfig = field(default_factory=FormatConfig)
    tp: int = 1
    ep: int = 1
    local_experts: int | None = None  # in place of `ep`, if the ranks' shares are uneven
    batch_sizes: Any = None
    passes: Any = "forward"
    target: str = "moe"
    mode: str = "tune"
    routing: str = "uniform"
    max_trials: int | None = None
    budget_s: float | None = None
    timeout_s: float = 30.0
    workers: int | None = None
    resume: bool = True
    replay: str | None = None
    out: str = "outputs"
    seed: int = 0
    bench: BenchOptions = field(default_factory=BenchOptions)
    serve: ServeOptions = field(default_factory=ServeOptions)
    server: ServerOptions = field(default_factory=ServerOptions)


def group_files(group: str) -> dict[str, Path]:
    """The choices of a config group, such as "model", by name."""
    return {path.stem: path for path in sorted((CONF / group).glob("*.yaml"))}


def as_list(given: Any) -> list[Any]:
    """An override that is one value or a list of them, as a list without repeats."""
    values = given if isinstance(given, list | tuple) else [given]
    return list({repr(value): value for value in values}.values())  # They may be unhashable.


def chosen(
    option: str, given: Any, choices: Collection[str], default: Collection[str]
) -> list[str]:
    """A `bench.*` override that is one name or several, as a list."""
    if given is None:
        return list(default)
    names = as_list(given)
    for name in names:
        if name not in list(choices):
            raise TunerError(f"bench.{option}={name}: choose from {', '.join(choices)}")
    return names


ConfigStore.instance().store(name="schema", node=Config)
