"""Files of top-k ids that were recorded from real tokens."""

import re
from array import array
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moe.tables.files import parse_json, read_bytes
from tuner.workload.sheets import MOST_BYTES, SheetRow, number, read_rows

MOST_IDS = 2**26
_ID_BOUND = 2**31  # The kernels take int32.
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?(e[+-]?\d+)?", re.IGNORECASE)
_MISSING = re.compile(r"nan|inf(inity)?|n/?a|null|none|true|false", re.IGNORECASE)


def read_ids(path: Path) -> Tensor:
    """The file's ids, as int64. A fault is a ValueError that names it and the remedy."""
    status = path.stat()
    return _read(path, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=4)
def _read(path: Path, size: int, modified: int) -> Tensor:
    if size > MOST_BYTES:
        raise ValueError(
            f"it is larger than the limit of {MOST_BYTES >> 20} MiB: keep fewer tokens"
        )
    suffix = path.suffix.lower()
    if suffix not in _LOADERS:
        return _from_text(path)
    try:
        ids = _LOADERS[suffix](path)
    except Exception as error:  # Each of the loaders has its own kinds.
        reason = str(error).strip().partition("\n")[0][:200]
        raise ValueError(f"{reason}; save one array of numbers, [tokens, k]") from error
    return _whole(ids)


def _from_torch(path: Path) -> Tensor:
    return torch.as_tensor(torch.load(path, map_location="cpu", weights_only=True))


def _from_numpy(path: Path) -> Tensor:
    import numpy

    # Mapped, so that a header cannot ask for more memory than the file has.
    mapped = numpy.load(path, mmap_mode="r", allow_pickle=False)
    _check_count(mapped.size)
    return torch.from_numpy(mapped.astype("float64", casting="same_kind"))


def _from_json(path: Path) -> Tensor:
    body: Any = parse_json(read_bytes(path), path, "correct it")
    ids = torch.tensor(body, dtype=torch.float64)
    # Given a first row that is empty, torch looks at no other.
    if ids.numel() == 0:
        raise ValueError("its first row is empty")
    return ids


def _whole(ids: Tensor) -> Tensor:
    _check_count(ids.numel())
    if ids.is_complex() or ids.dtype == torch.bool or ids.is_meta or ids.layout != torch.strided:
        raise ValueError(f"it holds {ids.dtype}, {ids.layout}; save the ids as a dense array")
    values = ids.detach().double().flatten()
    wrong = ~((values == values.round()) & (values.abs() < _ID_BOUND))
    if wrong.any():
        first = int(wrong.byte().argmax())
        row = first // (ids.shape[-1] if ids.dim() else 1) + 1
        raise ValueError(f"row {row} holds {values[first]:g}; save the ids, not the weights")
    return values.long().view(ids.shape)


def _from_text(path: Path) -> Tensor:
    ids, width = array("q"), 0
    for row, cells in _body(read_rows(path)):
        try:
            values = [number(cell, row.delimiter) for cell in cells]
        except ValueError:
            values = []
        whole = all(value.is_integer() and abs(value) < _ID_BOUND for value in values)
        if not values or not whole or len(values) != (width := width or len(values)):
            raise ValueError(f"line {row.line} is {_shown(row)}; give k whole numbers a line")
        ids.extend(map(int, values))
        _check_count(len(ids))
    if not ids:
        return torch.empty(0, dtype=torch.int64)
    return torch.frombuffer(ids, dtype=torch.int64).view(-1, width).clone()


def _body(rows: Iterator[SheetRow]) -> Iterator[tuple[SheetRow, list[str]]]:
    """The rows below any title and heading, without the column of row numbers that pandas adds."""
    above: SheetRow | None = None
    for row in rows:
        if not _is_text(row):
            indexed = above is not None and not above.cells[0]
            _check_first(row, above, indexed)
            for each in chain([row], rows):
                if words := _words(each, indexed):
                    yield each, words
            return
        above = row


def _is_text(row: SheetRow) -> bool:
    """Whether it is a title or a heading. Above its index column, pandas writes `,0,1,...`."""
    words = _words(row)
    named = any(word[:1].isalpha() and not _MISSING.fullmatch(word) for word in words)
    numbers = sum(bool(_NUMBER.fullmatch(word)) for word in words)
    return (named and 2 * numbers <= len(words)) or row.cells == ["", *_counting(len(words) - 1)]


def _check_first(row: SheetRow, above: SheetRow | None, indexed: bool) -> None:
    """Refuse a first row, or a row above it, that may be either a heading or a token."""
    words = " ".join(row.cells).split()
    headed = indexed or (above is not None and len(_headings(above, row)) == len(words))
    if not headed and words == _counting(len(words)):
        raise ValueError(
            f"line {row.line} is {_shown(row)}, which may be a token or pandas' default heading; "
            "delete it if it is a heading, or else write a name for each column above it"
        )
    if above and headed and not indexed and any(map(_NUMBER.fullmatch, above.cells)):
        raise ValueError(f"line {above.line} is {_shown(above)}; give k whole numbers a line")


def _headings(above: SheetRow, row: SheetRow) -> list[str]:
    """The names in the row above, parted as the numbers are. A title has numbers among them."""
    if len(row.cells) > 1:
        return above.cells
    return [] if any(map(_NUMBER.fullmatch, _words(above))) else _words(above)


def _counting(count: int) -> list[str]:
    return list(map(str, range(count)))


def _shown(row: SheetRow) -> str:
    return repr(row.delimiter.join(row.cells)[:60])


def _words(row: SheetRow, first: int = 0) -> list[str]:
    """A cell may hold a printed list, or numbers with spaces between. An empty one is a word."""
    word = r"""[^\s,"'\[\]()]+""" if row.delimiter == "," else r"""[^\s"'\[\]()]+"""
    # A spreadsheet may write -1 as (1), which must not be read as 1.
    pattern = rf"^\(\d+\)$|{word}|^$"
    return [part for cell in row.cells[first:] for part in re.findall(pattern, cell)]


def _check_count(count: int) -> None:
    if count > MOST_IDS:
        raise ValueError(f"it has more than the limit of {MOST_IDS} ids: keep fewer tokens")


_LOADERS = {".pt": _from_torch, ".pth": _from_torch, ".npy": _from_numpy, ".json": _from_json}
