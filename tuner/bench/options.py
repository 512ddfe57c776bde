"""The `bench.*` overrides."""

from dataclasses import dataclass
from typing import Any

from tuner.errors import TunerError

GRIDS = ("reference", "formats", "training")
MEASURES = ("time", "layer", "memory", "host", "training")
DEFAULT_PEERS = (
    "vllm", "vllm_tuned", "deep_gemm", "grouped_mm", "grouped_mm_gather", "liger"
)  # fmt: skip
PEERS = (*DEFAULT_PEERS, "grouped_mm_compiled")


@dataclass
class BenchOptions:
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
        return chosen("measure", self.measure, MEASURES, [default])

    @property
    def peer_names(self) -> list[str]:
        return chosen("peers", self.peers, PEERS, DEFAULT_PEERS)

    def check(self) -> None:
        chosen("grid", self.grid, GRIDS, [])
        chosen("peers", self.peers, PEERS, [])
        if not self.measures:
            raise TunerError(f"bench.measure=[]: choose from {', '.join(MEASURES)}")
        for name, least in (("vllm_trials", 0), ("liger_shapes", 0), ("rounds", 1)):
            if (value := getattr(self, name)) < least:
                raise TunerError(f"bench.{name}={value}: use {least} or more")


def chosen(option: str, given: Any, choices: Any, default: Any) -> list[str]:
    """An option that is one name or several, as a list."""
    if given is None:
        return list(default)
    names = list(given) if isinstance(given, list | tuple) else [given]
    for name in names:
        if name not in list(choices):
            raise TunerError(f"bench.{option}={name}: choose from {', '.join(choices)}")
    return list(dict.fromkeys(names))
