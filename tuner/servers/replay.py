"""Recorded trials of a server's kernel, which stand in for the GPU."""

import csv
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from moe.tables.server_files import TILE_KEYS
from moe.tiles.shape import Shape
from tuner.config.job import Job
from tuner.errors import TunerError
from tuner.servers.common import ServerTile

_JOB_COLUMNS = ("hw", "model", "tp", "ep", "dtype")
_COLUMNS = (*_JOB_COLUMNS, "tokens", *TILE_KEYS, "us")


@dataclass
class RecordedTrials:
    """All that was recorded at one token count."""

    us: dict[ServerTile, float] = field(default_factory=dict)  # infinity for a failure
    default: ServerTile | None = None


def read_trials(path: Path, job: Job, served: Shape) -> dict[int, RecordedTrials]:
    """The job's trials, by token count."""
    wanted = job.hw, job.model, str(job.tp), str(job.ep), job.format
    found: dict[int, RecordedTrials] = {}
    jobs: dict[tuple[str, ...], None] = {}
    for line, row in _rows(path):
        jobs[key := tuple(row[column] for column in _JOB_COLUMNS)] = None
        if key != wanted:
            continue
        try:
            tile = ServerTile.from_json({name: _count(row, name) for name in TILE_KEYS})
            trials, us = found.setdefault(_count(row, "tokens"), RecordedTrials()), _time(row["us"])
        except ValueError as error:
            raise TunerError(f"replay={path}, line {line}: {error}") from None
        tile = tile.within_scale(served)
        trials.us[tile] = min(us, trials.us.get(tile, math.inf))
        if row.get("is_default", "").lower() in ("1", "true"):
            trials.default = tile
    if not found:
        held = "; ".join(map(_overrides, jobs)) or "no trial"
        raise TunerError(f"replay={path} has nothing for {_overrides(wanted)}. It holds {held}")
    return dict(sorted(found.items()))


def recorded_jobs(path: Path) -> list[list[str]]:
    """The overrides of each job that the file has trials of."""
    jobs = dict.fromkeys(tuple(row[column] for column in _JOB_COLUMNS) for _, row in _rows(path))
    return [
        [f"{name}={value}" for name, value in zip(_JOB_COLUMNS, job, strict=True)] for job in jobs
    ]


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TunerError(f"replay={path}: {error.strerror}; give a CSV file of trials") from None
    lines = data.decode(json.detect_encoding(data), "replace").splitlines()
    # Spreadsheets save with any of these, by locale.
    reader = csv.reader(lines, delimiter=max(",;\t", key="".join(lines[:1]).count))
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise TunerError(f"replay={path} is no CSV file: {error}") from None
    rows = [(line, cells) for line, cells in rows if any(cells)]
    heading = rows[0][1] if rows else []
    if missing := [column for column in _COLUMNS if column not in heading]:
        raise TunerError(f"replay={path} lacks these columns in its heading: {', '.join(missing)}")
    for line, cells in rows[1:]:
        if len(cells) != len(heading):
            raise TunerError(
                f"replay={path}, line {line}: {len(cells)} values for {len(heading)} columns"
            )
        yield line, dict(zip(heading, cells, strict=True))


def _count(row: dict[str, str], column: str) -> int:
    if not row[column].isdecimal() or int(row[column]) < 1:
        raise ValueError(f"{column}={row[column]!r}: expected a whole number above 0")
    return int(row[column])


def _time(text: str) -> float:
    """An empty cell, NaN or infinity marks a tile that failed."""
    try:
        us = float(text or "inf")
    except ValueError:
        us = 0
    if us <= 0:
        raise ValueError(f"us={text!r}: expected a time above 0, or nothing for a failure")
    return math.inf if math.isnan(us) else us


def _overrides(values: tuple[str, ...]) -> str:
    return " ".join(f"{name}={value}" for name, value in zip(_JOB_COLUMNS, values, strict=True))
