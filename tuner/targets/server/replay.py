"""Recorded trials of a server's kernel, which stand in for the GPU."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, zip_longest
from pathlib import Path

from moe.tables.server_files import TILE_KEYS
from moe.tiles.shape import Shape
from tuner.config.job import Job
from tuner.config.limits import check_range
from tuner.config.names import GROUPS, canonical
from tuner.errors import TunerError
from tuner.peers.common import ServerTile
from tuner.workload.sheets import SheetRow, number, read_rows

_JOB_COLUMNS = ("hw", "model", "tp", "ep", "dtype")
_COLUMNS = (*_JOB_COLUMNS, "tokens", *TILE_KEYS, "us")
_MOST_TITLE_ROWS = 20
_WHOLE = re.compile(r"\+?([0-9]{1,18})([.,]00?)?")  # "1.000" may mean a thousand.
_YES, _NO = ("1", "true", "yes", "y", "t"), ("", "0", "false", "no", "n", "f")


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
    for row, cells in _rows(path):
        jobs[key := tuple(cells[column] for column in _JOB_COLUMNS)] = None
        if key != wanted:
            continue
        try:
            tile = ServerTile.from_json({name: _count(cells, name) for name in TILE_KEYS})
            if reason := tile.out_of_range(job.gpu):
                raise ValueError(reason)
            check_range("batch_sizes", tokens := _count(cells, "tokens"))
            us, is_default = _time(cells["us"], row.delimiter), _is_set(cells.get("is_default", ""))
        except ValueError as error:
            raise TunerError(f"replay={path}, line {row.line}: {error}") from None
        tile, trials = tile.within_scale(served), found.setdefault(tokens, RecordedTrials())
        trials.us[tile] = min(us, trials.us.get(tile, math.inf))
        if is_default:
            trials.default = tile
    if not found:
        held = "; ".join(map(_overrides, islice(jobs, 20))) or "no trial"
        raise TunerError(
            f"replay={path} has nothing for {_overrides(wanted)}. It holds {held}: use one"
        )
    return dict(sorted(found.items()))


def recorded_jobs(path: Path) -> list[list[str]]:
    """The overrides of each job that the file has trials of."""
    jobs = dict.fromkeys(tuple(row[column] for column in _JOB_COLUMNS) for _, row in _rows(path))
    return [
        [f"{name}={value}" for name, value in zip(_JOB_COLUMNS, job, strict=True)] for job in jobs
    ]


def _rows(path: Path) -> Iterator[tuple[SheetRow, dict[str, str]]]:
    """Each row below the heading, and its cells by column. A title may stand above the heading."""
    try:
        rows = read_rows(path)
        heading = _heading(rows)
        for row in rows:
            if not len(row.cells) <= len(heading) <= row.width:
                raise ValueError(
                    f"line {row.line}: {row.width} values for {len(heading)} columns; give one each"
                )
            cells = dict(zip_longest(heading, row.cells, fillvalue=""))
            if _spelling(cells["tokens"]) != "tokens":  # Files that were joined repeat the heading.
                yield row, cells | {name: _name(name, cells[name]) for name in _JOB_COLUMNS}
    except ValueError as error:
        raise TunerError(f"replay={path}: {error}") from None


def _heading(rows: Iterator[SheetRow]) -> list[str]:
    known = {_spelling(column): column for column in (*_COLUMNS, "is_default")}
    missing = list(_COLUMNS)
    for row in islice(rows, _MOST_TITLE_ROWS + 1):
        names = [known.get(_spelling(cell), "") for cell in row.cells]
        if twice := [column for column in known.values() if names.count(column) > 1]:
            raise ValueError(f"its heading has the column {twice[0]} twice: keep one")
        missing = min(missing, [column for column in _COLUMNS if column not in names], key=len)
        if not missing:
            return names
    raise ValueError(f"it lacks these columns in its heading: {', '.join(missing)}; add them")


def _spelling(cell: str) -> str:
    return re.sub(r"[\s_-]+", "", cell.lower())


@lru_cache(maxsize=256)
def _name(column: str, cell: str) -> str:
    """A cell as the job's override would be read."""
    if column in GROUPS:
        return canonical(column, cell) or cell
    return str(int(whole[1])) if (whole := _WHOLE.fullmatch(cell)) else cell


def _count(cells: dict[str, str], column: str) -> int:
    if not (whole := _WHOLE.fullmatch(cells[column])) or int(whole[1]) < 1:
        raise ValueError(f"{column}={cells[column][:40]!r}: write a plain whole number above 0")
    return int(whole[1])


def _time(text: str, delimiter: str) -> float:
    """An empty cell, NaN or infinity marks a tile that failed."""
    try:
        if (us := number(text or "inf", delimiter)) <= 0:
            raise ValueError("give a time above 0")
    except ValueError as error:
        raise ValueError(f"us={text[:40]!r}: {error}, or nothing for a failure") from None
    return math.inf if math.isnan(us) else us


def _is_set(text: str) -> bool:
    if (word := _name("is_default", text).lower()) not in _YES + _NO:
        raise ValueError(f"is_default={text[:40]!r}: write 1 or 0")
    return word in _YES


def _overrides(values: tuple[str, ...]) -> str:
    return " ".join(f"{name}={value}" for name, value in zip(_JOB_COLUMNS, values, strict=True))
