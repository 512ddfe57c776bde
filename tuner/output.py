"""What the reports of all modes share: tables, file names, versions and figures."""

import html
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import triton

from tuner.errors import printable

Rows = Sequence[Sequence[str]]  # the heading, then the body

_MOST_NAME_BYTES = 240
# An underscore inside a word is no markup.
_MARKUP = re.compile(r"[\\`*\[\]~$#]|(?<![^\W_])_|_(?![^\W_])")


def markdown_table(rows: Rows, figures: bool = True, padded: bool = False) -> str:
    """With `figures`, all columns but the first align right. `padded` also suits a console."""
    rows = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    first, *widths = _widths(rows) if padded else [0] * len(rows[0])
    mark = ":" * figures
    rule = ["-" * max(first, 3), *(f"---{mark}".rjust(width, "-") for width in widths)]
    return "\n".join(
        f"| {' | '.join([title.ljust(first), *map(str.rjust, cells, widths)])} |"
        for title, *cells in (rows[0], rule, *rows[1:])
    )


def console_table(rows: Rows, figures: bool = True) -> str:
    widths, align = _widths(rows), str.rjust if figures else str.ljust
    return "\n".join("  ".join(map(align, row, widths)).rstrip() for row in rows)


def show(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


def plain_text(text: object) -> str:
    """A user's text, on one line that Markdown shows as it is."""
    return _MARKUP.sub(r"\\\g<0>", html.escape(printable(text), quote=False))


def code_span(text: object) -> str:
    line = printable(text)
    ticks, gap = _fence(line, 1), " " * ("`" in line)
    return f"{ticks}{gap}{line}{gap}{ticks}"


def code_block(text: str, language: str = "") -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def safe_name(text: str) -> str:
    """`text` as a part of a file's name. If it is too long for one, a digest replaces its end."""
    name = re.sub(r"[^\w-]+", "_", text).encode()
    if len(name) > _MOST_NAME_BYTES:
        name = name[: _MOST_NAME_BYTES - 8] + b"%08x" % zlib.crc32(name)
    return name.decode(errors="ignore")


def base_versions() -> dict[str, str]:
    """The releases that every time depends on."""
    return {"torch": str(torch.__version__), "triton": triton.__version__}


def format_versions(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def can_plot() -> bool:
    return find_spec("matplotlib") is not None


@contextmanager
def figure(path: Path, dpi: int, **options: Any) -> Iterator[Any]:
    """Yields the axes of a matplotlib figure, and then saves it."""
    from matplotlib.figure import Figure

    drawing = Figure(**options)
    yield drawing.subplots()
    path.parent.mkdir(parents=True, exist_ok=True)
    drawing.savefig(path, dpi=dpi)


def _fence(text: str, least: int) -> str:
    """More backticks than `text` has in a row."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _widths(rows: Rows) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]
