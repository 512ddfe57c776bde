"""The overrides of `mode=bench`. Nothing here imports torch."""

# ruff: noqa: RUF009 (the calls return dataclass fields)

from dataclasses import dataclass
from typing import Any

from tuner.config.fields import chosen, name_field, names_field, path_field
from tuner.errors import TunerError

GRIDS = (
    "reference", "formats", "training", "bf12", "fp7", "a8", "weight_only", "fp4", "models",
    "packed_models", "activations", "finetuning",
)  # fmt: skip
MEASURE_NAMES = (
    "time", "layer", "memory", "host", "training", "step", "frozen", "lora", "invariant"
)  # fmt: skip
DEFAULT_PEERS = (
    "vllm", "vllm_tuned", "deep_gemm", "flashinfer", "flashinfer_fused", "humming", "marlin",
    "triton_kernels", "cutlass", "grouped_mm", "grouped_mm_eager", "grouped_mm_gather", "liger",
    "peft",
)  # fmt: skip
# These two compile or tune for minutes, so they run only when they are named.
PEER_NAMES = (*DEFAULT_PEERS, "grouped_mm_compiled", "sonic")
_LEAST = {"vllm_trials": 0, "liger_shapes": 0, "lora_rank": 1, "rounds": 1}
_MOST = 1024
_GRID_MEASURES = {"training": ["training"], "finetuning": ["step", "frozen", "lora", "host"]}


@dataclass
class BenchOptions:
    """The `bench.*` overrides."""

    grid: str | None = name_field()  # None takes the job's own shape
    # Each of the next three is a list, or one name.
    shapes: Any = names_field()  # of the grid; None takes all
    measure: Any = names_field()  # None takes "time", unless the grid has measures of its own
    peers: Any = names_field()  # None takes DEFAULT_PEERS
    vllm_folder: str | None = path_field()  # of tuned vLLM files, besides the one under `out`
    vllm_trials: int = 0  # also try this many of the tiles predicted to suit vLLM best
    liger_shapes: int = 1  # Liger tunes 240 kernels for each shape, so it runs on only this many.
    lora_rank: int = 16
    warm: bool = True  # first run the peers side by side, in processes that may crash
    rounds: int = 9
    name: str | None = path_field()  # starts the results' file names

    @property
    def measures(self) -> list[str]:
        default = _GRID_MEASURES.get(self.grid or "", ["time"])
        return chosen("measure", self.measure, MEASURE_NAMES, default)

    @property
    def peer_names(self) -> list[str]:
        return chosen("peers", self.peers, PEER_NAMES, DEFAULT_PEERS)

    def check(self) -> None:
        chosen("grid", self.grid, GRIDS, [])
        chosen("peers", self.peers, PEER_NAMES, [])
        if not self.measures:
            raise TunerError(f"bench.measure=[]: choose from {', '.join(MEASURE_NAMES)}")
        for name, least in _LEAST.items():
            if not least <= (value := getattr(self, name)) <= _MOST:
                raise TunerError(f"bench.{name}={value}: use {least} to {_MOST}")
