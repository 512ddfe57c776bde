"""One measure's results, as its JSON file holds them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from moe.tables.files import write_atomically
from tuner.errors import TunerError

FORMAT_VERSION = 1
OURS = ("moe", "moe_untuned", "moe_new_count", "moe_invariant")


@dataclass
class Reading:
    """A contender's best entry."""

    entry: str  # its tiles, or how it was run
    error: float  # relative to the reference
    noise: float  # half the laps' interquartile range, as a share of their median
    us: float | None = None
    bytes: float | None = None


@dataclass
class Row:
    """One shape at one token count."""

    shape: str
    sizes: dict[str, Any]  # the fields of moe.tiles.shape.Shape
    tokens: int
    tables: list[str] = field(default_factory=list)  # the tables in use, if any covers this row
    floor_us: float | None = None
    readings: dict[str, Reading] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # why each could not take part
    failed: dict[str, str] = field(default_factory=dict)
    baseline: str | None = None  # the shape that this one was timed in turns with

    def values(self, unit: str) -> dict[str, float]:
        """The readings by contender. `vllm_tuned` keeps vLLM's own tile if no other beats it."""
        found = {name: getattr(reading, unit) for name, reading in self.readings.items()}
        if "vllm" in found and "vllm_tuned" in found:
            found["vllm_tuned"] = min(found["vllm"], found["vllm_tuned"])
        return found


@dataclass
class Results:
    measure: str
    device: str
    routing: str
    command: str
    versions: dict[str, str]
    ceilings: dict[str, float] | None = None  # the rates behind the floor, measured in the run
    rows: list[Row] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # the measure's peers that were not asked for

    @property
    def unit(self) -> str:
        return "bytes" if self.measure == "memory" else "us"

    @property
    def shapes(self) -> dict[str, list[Row]]:
        names = dict.fromkeys(row.shape for row in self.rows)
        return {name: [row for row in self.rows if row.shape == name] for name in names}

    def write(self, path: Path) -> None:
        body = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_atomically(path, json.dumps(body, indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            body = json.loads(path.read_bytes())
            if (version := body.pop("format_version")) != FORMAT_VERSION:
                raise ValueError(f"format_version is {version!r}, and this release reads 1")
            results = cls(**body | {"rows": [Row(**row) for row in body["rows"]]})
            for row in results.rows:
                row.readings = {name: Reading(**v) for name, v in row.readings.items()}  # type: ignore[arg-type]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise TunerError(
                f"{path} holds no benchmark results ({type(error).__name__}: {error}): pass a JSON "
                "file that mode=bench wrote"
            ) from None
        return results
