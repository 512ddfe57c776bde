"""Rows of cells from text files, as scripts and spreadsheets save them."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from moe.tables.files import read_bytes

MOST_BYTES = 256 * 2**20
MOST_LINE = 65536  # characters

_DELIMITERS = ";\t|,"  # The comma comes last, since it is also a decimal mark.
_SAMPLE = 50  # lines that decide the delimiter
_DECLARED = re.compile(r'"?sep=(.)"?[;,\t]*\s*', re.IGNORECASE)
# A spreadsheet's errors, such as #N/A and #REF!, are values that went wrong, and no comments.
_COMMENT = re.compile(r"#(?!N/A|N/D|NV\b|[A-Z/0]+[!?]).*")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \xa0\u202f])\d{3}(\1\d{3})*(?!\1)([.,]\d+)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


class SheetRow(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at the end
    width: int  # the number of cells, with those empty ones
    delimiter: str


def read_rows(path: Path) -> Iterator[SheetRow]:
    """The rows that are neither empty nor comments.

    A fault is a ValueError that names it.
    """
    data = read_bytes(path, MOST_BYTES)
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace")
    lines = _lines(text)
    sample = list(islice(lines, _SAMPLE))
    if sample and (declared := _DECLARED.fullmatch(sample[0])):
        delimiter, sample[0] = declared[1], ""
    else:
        delimiter = max(_DELIMITERS, key=lambda mark: sum(mark in line for line in sample))
    try:
        reader = csv.reader(chain(sample, lines), delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield SheetRow(reader.line_num, cells, len(row), delimiter)
    except (csv.Error, TypeError) as error:
        raise ValueError(f"it is no CSV file ({error}): save it as plain text") from None


def number(text: str, delimiter: str) -> float:
    """A cell's number. Semicolons separate cells in the locales that have a decimal comma."""
    if delimiter != ";" and _THOUSANDS.fullmatch(text):
        raise ValueError("its comma may mark decimals or thousands: save with a decimal point")
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError("write a plain number") from None


def _lines(text: io.TextIOBase) -> Iterator[str]:
    while line := text.readline(MOST_LINE + 1):
        if len(line) > MOST_LINE:
            raise ValueError(
                f"a line passes the limit of {MOST_LINE} characters: break it into rows"
            )
        yield _COMMENT.sub("", line.replace("\ufeff", ""))
