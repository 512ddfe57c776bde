"""The tiles for a call: from a tuned table if one covers it, else from the cost model."""

import glob
import logging
import os
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import triton

from moe.formats.registry import FORMATS
from moe.tables import server_files
from moe.tables.files import user_path
from moe.tables.table import Provenance, read_table, table_name
from moe.tiles.gpu import INTERPRETER, Gpu
from moe.tiles.limits import pass_refusal
from moe.tiles.ranking import BUCKETS, default_tiles
from moe.tiles.shape import Shape
from moe.tiles.tile import Tiles

FOLDER_VARIABLE = "MOE_TUNED_CONFIG_FOLDER"
SHIPPED = Path(__file__).parent / "shipped"
_REACH = 3  # Between two distant entries, each serves counts up to this factor from its own.

_log = logging.getLogger("moe")
_read_shipped = cache(read_table)


class _Places(NamedTuple):
    folders: tuple[Path, ...]
    shipped: bool


class _Source(NamedTuple):
    path: Path
    entries: dict[str, dict[int, Tiles]]  # by pass and token count; all can run there
    sizes: dict[str, list[int]]  # each pass's token counts, ascending
    # By pass and entry, a count up to which it is known to run. Fewer tokens never refuse a tile.
    sure: dict[str, dict[int, int]]
    origins: dict[tuple[int, str], Provenance]  # by token count and pass; none for a server's file

    @property
    def predicted(self) -> bool:
        return {origin.source for origin in self.origins.values()} == {"predicted"}


_Where = _Places | str | None  # set by `tables_from`, or the variable's value
_chosen: list[_Places] = []


def tiles_for(
    shape: Shape,
    tokens: int,
    gpu: Gpu,
    pass_name: str = "forward",
    without: frozenset[str] = frozenset(),
) -> Tiles:
    """Tiles that can run the call and use none of the kernels named in `without`."""
    return _tiles_for(_where(), shape, tokens, gpu, pass_name, without)


def tuned_tiles(shape: Shape, tokens: int, gpu: Gpu, pass_name: str = "forward") -> Tiles | None:
    """A table's tiles for the call, or None if no table covers it."""
    return _from_tables(_sources(_where(), shape, gpu), shape, tokens, gpu, pass_name, frozenset())


def shipped_tiles(shape: Shape, tokens: int, gpu: Gpu, pass_name: str = "forward") -> list[Tiles]:
    """What won for this call in the shipped tables of any GPU, if it can run on this one."""
    start, end = table_name(shape, replace(gpu, name="\0")).split("\0")
    paths = sorted(SHIPPED.glob(f"{glob.escape(start)}*{glob.escape(end)}"))
    entries = filter(None, (_read_shipped(path).get((tokens, pass_name)) for path in paths))
    return [entry.tiles for entry in entries if not pass_refusal(entry.tiles, shape, tokens, gpu)]


def table_paths(shape: Shape, gpu: Gpu) -> list[Path]:
    """The files that are in use for this shape, in the order that they are asked."""
    return list(dict.fromkeys(source.path for source in _sources(_where(), shape, gpu)))


def token_counts(shape: Shape, gpu: Gpu) -> list[int]:
    """Token counts that between them reach every result of `tiles_for`."""
    counts = {*BUCKETS, -(-(2**31) // shape.hidden_size)}
    for source in _sources(_where(), shape, gpu):
        for size in (size for entries in source.entries.values() for size in entries):
            # The two lower counts are the last at which the default tiles can apply.
            counts |= {size, size - 1, (size - 1) // _REACH}
    return sorted(counts - {0})


def user_folders() -> list[Path]:
    """The folder that the environment names, if it names one."""
    return [user_path(folder)] if (folder := os.environ.get(FOLDER_VARIABLE)) else []


@contextmanager
def tables_from(folders: Iterable[Path | str], shipped: bool = True) -> Iterator[None]:
    """In this context, the whole process looks in `folders` in place of the user's folder."""
    _chosen.append(_Places(tuple(map(Path, folders)), shipped))
    forget()
    try:
        yield
    finally:
        _chosen.pop()


def forget() -> None:
    """Read the files again. A CUDA graph keeps the tiles that it was captured with."""
    for cached in (_tiles_for, _sources, _read_folder, _read_shipped):
        cached.cache_clear()


def tuner_command(shape: Shape) -> str:
    """The command that writes this shape's table."""
    words = [
        f"model.hidden_size={shape.hidden_size}",
        f"model.intermediate_size={shape.intermediate_size}",
        f"model.num_experts={shape.total_experts}",
        f"model.top_k={shape.top_k}",
    ]
    words += [] if shape.gated else ["model.activation=relu2"]
    ranks, rest = divmod(shape.total_experts, shape.num_experts)
    words += [f"local_experts={shape.num_experts}"] if rest else [f"ep={ranks}"] * (ranks > 1)
    words.append(f"dtype={shape.format}")
    usual = FORMATS[shape.format].block or (0, 0)
    for name, block in (("up", shape.up_block), ("down", shape.down_block)):
        words += ["'dtype.{}_block=[{},{}]'".format(name, *block)] if block != usual else []
    return " ".join(["python -m tuner", *words])


def _where() -> _Where:
    return _chosen[-1] if _chosen else os.environ.get(FOLDER_VARIABLE)


@lru_cache(maxsize=65536)
def _tiles_for(
    where: _Where, shape: Shape, tokens: int, gpu: Gpu, pass_name: str, without: frozenset[str]
) -> Tiles:
    tuned = _from_tables(_sources(where, shape, gpu), shape, tokens, gpu, pass_name, without)
    return tuned or default_tiles(shape, tokens, gpu, pass_name, without)


def _from_tables(
    sources: Iterable[_Source],
    shape: Shape,
    tokens: int,
    gpu: Gpu,
    pass_name: str,
    without: frozenset[str],
) -> Tiles | None:
    for source in sources:
        sizes = source.sizes.get(pass_name)
        if not sizes or not sizes[0] <= tokens <= sizes[-1]:
            continue
        below, above = sizes[bisect_right(sizes, tokens) - 1], sizes[bisect_left(sizes, tokens)]
        for distance, size in sorted([(above / tokens, above), (tokens / below, below)]):
            tiles = source.entries[pass_name][size]
            wanted = distance <= _REACH and not any(t.kernel in without for t in tiles.values())
            sure = tokens <= source.sure[pass_name].get(size, size)
            if wanted and (sure or not pass_refusal(tiles, shape, tokens, gpu)):
                return tiles
    return None


@cache
def _sources(where: _Where, shape: Shape, gpu: Gpu) -> tuple[_Source, ...]:
    if not shape.standard_layout:  # Tables are tuned on the standard layout.
        return ()
    if not isinstance(where, _Places):
        where = _Places(tuple(user_folders()), shipped=True)
        if where.folders and not where.folders[0].is_dir():
            remedy = "name the folder that holds the tables, such as outputs/tuned/moe"
            warnings.warn(
                f"{FOLDER_VARIABLE}={where.folders[0]} is not a folder: {remedy}", stacklevel=2
            )
    users = filter(None, (_read_folder(folder, shape, gpu) for folder in where.folders))
    shipped = _read_folder(SHIPPED, shape, gpu) if where.shipped else None
    found = _in_order(users, shipped, shape, gpu)
    for path in dict.fromkeys(source.path for source in found):
        _log.info("Using the tuned tiles in %s", path)
    if not found and not _chosen:
        level = logging.INFO if gpu == INTERPRETER else logging.WARNING
        message = "No tuned table for this MoE shape on %s; the cost model chooses. To tune: %s"
        _log.log(level, message, gpu.name, tuner_command(shape))
    return found


def _in_order(
    users: Iterable[_Source], shipped: _Source | None, shape: Shape, gpu: Gpu
) -> tuple[_Source, ...]:
    """A user's entries come before the shipped ones, unless they are predicted or outdated."""
    origins = shipped.origins.values() if shipped else ()
    shipped_is_current = bool(origins) and not any(it.of_another_triton for it in origins)
    before, after = [], []
    for source in users:
        outdated = {
            key: origin
            for key, origin in source.origins.items()
            if origin.of_another_triton or (shipped and origin.of_other_kernels)
        }
        if source.predicted:
            after.append(source)
        elif outdated and shipped_is_current:
            current = {
                (size, pass_name): tiles
                for pass_name, entries in source.entries.items()
                for size, tiles in entries.items()
                if (size, pass_name) not in outdated
            }
            before += [_source(source.path, current, source.origins, shape, gpu)] if current else []
            after.append(source)
        else:
            before.append(source)
        if outdated:
            _warn_of_outdated(source.path, outdated.values(), shipped_is_current, shape)
    after.sort(key=lambda source: source.predicted)
    return (*before, *([shipped] if shipped else []), *after)


def _warn_of_outdated(
    path: Path, origins: Iterable[Provenance], gives_way: bool, shape: Shape
) -> None:
    versions = ", ".join(sorted({it.triton for it in origins if it.of_another_triton}))
    cause = "the kernels of another version of moe"
    if versions:
        cause = f"Triton {versions}, and this is {triton.__version__}"
    effect = "the shipped table comes before those entries" if gives_way else "they are still used"
    warnings.warn(
        f"{path} has entries that were tuned with {cause}: {effect}. To tune again: "
        f"{tuner_command(shape)}",
        stacklevel=2,
    )


@cache
def _read_folder(folder: Path, shape: Shape, gpu: Gpu) -> _Source | None:
    """Our table in the folder or, failing that, a server's file."""
    path, entries, origins = folder / table_name(shape, gpu), {}, {}
    if not path.is_file():  # A tile that suits a finer scale block also suits this one.
        path = folder / table_name(shape.as_shard(), gpu)
    if not path.is_file() and shape.top_k > 1 and shape.num_experts == shape.total_experts > 1:
        # SGLang adds a shared expert to the routed ones, which barely changes the best tiles.
        fewer = shape.num_experts - 1
        routed = replace(shape, num_experts=fewer, total_experts=fewer, top_k=shape.top_k - 1)
        names = (table_name(it, gpu) for it in (routed, routed.as_shard()))
        path = next((folder / name for name in names if (folder / name).is_file()), path)
    if path.is_file():
        table = read_table(path)
        entries = {key: entry.tiles for key, entry in table.items()}
        origins = {key: entry.provenance for key, entry in table.items()}
    elif theirs := server_files.find(folder, shape, gpu):
        path = theirs.path
        entries = {(size, "forward"): theirs.tiles(shape, size) for size in theirs.entries if size}
    return _source(path, entries, origins, shape, gpu) if entries else None


def _source(
    path: Path,
    entries: dict[tuple[int, str], Tiles],
    origins: dict[tuple[int, str], Provenance],
    shape: Shape,
    gpu: Gpu,
) -> _Source:
    runnable = _runnable(path, entries, shape, gpu)
    sizes = {pass_name: sorted(found) for pass_name, found in runnable.items()}
    sure = {
        pass_name: {
            size: following
            for size, following in pairwise(sizes[pass_name])
            if not pass_refusal(found[size], shape, following, gpu)
        }
        for pass_name, found in runnable.items()
    }
    return _Source(path, runnable, sizes, sure, origins)


def _runnable(
    path: Path, entries: dict[tuple[int, str], Tiles], shape: Shape, gpu: Gpu
) -> dict[str, dict[int, Tiles]]:
    """The entries, with the default in place of each that cannot run."""
    runnable: dict[str, dict[int, Tiles]] = {}
    refused = []
    for (size, pass_name), tiles in entries.items():
        if reason := pass_refusal(tiles, shape, size, gpu):
            refused.append((size, reason))
            tiles = default_tiles(shape, size, gpu, pass_name)
        runnable.setdefault(pass_name, {})[size] = tiles
    if refused:
        sizes = ", ".join(str(size) for size, _ in refused[:20]) + " and more" * (len(refused) > 20)
        warnings.warn(
            f"{path} asks for tiles that cannot run at {sizes} tokens, so the default runs there. "
            f"At {refused[0][0]}, {refused[0][1]}. Correct the file, or tune again",
            stacklevel=2,
        )
    return runnable
