"""Reading the tuned files of vLLM and SGLang."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import triton

from moe.tables.files import read_json, token_count
from moe.tables.server_names import NAME, SERVERS, SGLANG, Server, with_shared_expert
from moe.tiles.gpu import Gpu
from moe.tiles.shape import FORWARD, Shape
from moe.tiles.tile import Tile, Tiles

TILE_KEYS = (
    "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"
)  # fmt: skip
# What else the servers accept in an entry: their own switches, and Triton's compiler options.
OPTION_KEYS = (
    "SPLIT_K", "USE_TMA", "num_ctas", "maxnreg", "waves_per_eu", "matrix_instr_nonkdim", "kpack",
    "grf_mode", "COMPACT_SCALE_LOAD",
)  # fmt: skip
_GEMMS = ("fc1", "fc2")  # In vLLM's files for nvfp4_emulation, an entry has a tile for each.

Entry = Mapping[str, Any]  # the keyword arguments of one launch


@dataclass(frozen=True)
class ServerFile:
    """A checked file. `down` is the second GEMM's entries, if it has its own."""

    path: Path
    entries: Mapping[int, Entry]  # by token count, in the file's order
    triton_version: str | None = None
    down: "ServerFile | None" = None

    def entry(self, tokens: int) -> Entry:
        """The servers' rule: the nearest token count, and the earlier one on a tie."""
        above = bisect_left(self._sizes, (tokens, 0))
        neighbours = self._sizes[max(above - 1, 0) : above + 1]
        return self.entries[min(neighbours, key=lambda each: (abs(each[0] - tokens), each[1]))[0]]

    @cached_property
    def _sizes(self) -> list[tuple[int, int]]:
        """The token counts in ascending order, each with its place in the file."""
        return sorted((size, place) for place, size in enumerate(self.entries))

    def covers(self, tokens: int) -> bool:
        """Whether a size within a factor of two was tuned, or sizes on both sides."""
        return min(self.entries) <= 2 * tokens and tokens <= 2 * max(self.entries)

    def tiles(self, shape: Shape, tokens: int) -> Tiles:
        """The entry for `tokens` as tiles of our own kernels, on which it was never timed."""
        up = self.entry(tokens)
        down = self.down.entry(tokens) if self.down else up
        entries = up, down if _has_tile(down) else up
        return {
            name: _adapted(tile_of(entry), name, shape)
            for name, entry in zip(FORWARD, entries, strict=True)
        }


def tile_of(entry: Entry) -> Tile:
    """An entry's blocks, group, warps and stages. Triton's defaults fill in the last two."""
    if not isinstance(entry, Mapping):
        raise ValueError(f"{entry!r} is no tile: expected an object with BLOCK_SIZE_M")
    for key, value in entry.items():
        if key not in TILE_KEYS + OPTION_KEYS:
            raise ValueError(f"unknown key {key!r}: use {', '.join(TILE_KEYS + OPTION_KEYS)}")
        if not isinstance(value, int | str):
            raise ValueError(f"{key}={value!r}: expected a whole number")
    return Tile.from_json({key: entry[key] for key in TILE_KEYS if key in entry})


def read(path: Path | str) -> ServerFile:
    """Load a file of either server. A ValueError names the file, and the key at fault."""
    path = Path(path)
    name = NAME.fullmatch(path.name)
    if name and name["backend"]:
        raise ValueError(
            f"{path} tunes the {name['backend']} back end, which has no Triton tiles: use another"
        )
    body = read_json(path)
    version = body.pop("triton_version", None)
    is_down = path.stem.endswith("_down")
    by_gemm = name is not None and name["dtype"] == "nvfp4_emulation"
    entries: dict[int, Entry] = {}
    second: dict[int, Entry] = {}
    for key, entry in body.items():
        try:
            if (tokens := token_count(key, 0)) in entries:
                raise ValueError("this token count appears twice: keep one")
            if by_gemm:
                entry, second[tokens] = _split_by_gemm(entry)
                tile_of(second[tokens])
            if not is_down or _has_tile(entry):
                tile_of(entry)
        except ValueError as error:
            raise ValueError(f"{path}, key {key[:40]!r}: {error}") from None
        entries[tokens] = entry
    if not entries:
        raise ValueError(f"{path} holds no entry: tune it again, or remove it")
    if by_gemm:
        return ServerFile(path, entries, version, ServerFile(path, second, version))
    beside = path.with_name(f"{path.stem}_down.json")
    return ServerFile(path, entries, version, read(beside) if beside.is_file() else None)


def find(folder: Path | str, shape: Shape, gpu: Gpu) -> ServerFile | None:
    """The file that either server would take from a user's folder for these experts."""
    shapes = [(server, shape) for server in SERVERS.values()]
    shapes.append((SGLANG, with_shared_expert(shape)))
    for server, experts in shapes:
        if found := find_for(server, Path(folder), experts, gpu):
            return found
    return None


def find_for(server: Server, folder: Path, shape: Shape, gpu: Gpu) -> ServerFile | None:
    try:
        name = server.file_name(shape, gpu.name)
    except ValueError:  # The server cannot run these experts, so it has no file for them.
        return None
    paths = (place / name for place in (folder, *_version_folders(folder)))
    return next((read(path) for path in paths if path.is_file()), None)


def shipped(package: str, shape: Shape, gpu: Gpu) -> ServerFile | None:
    """The file that comes with an installed server. The package is not imported."""
    spec, server = find_spec(package), SERVERS[package]
    if spec is None or spec.origin is None:
        return None
    return find_for(server, Path(spec.origin).parent / server.shipped_folder, shape, gpu)


def version_folder(version: str = triton.__version__) -> Path:
    """Where SGLang looks first, inside its folder."""
    return Path("configs", "triton_" + version.replace(".", "_"))


def _version_folders(folder: Path) -> Iterator[Path]:
    """SGLang's order: the installed Triton's folder, then the newest first."""
    yield folder / version_folder()
    versions = {}
    for place in folder.glob("configs/triton_*"):
        with suppress(ValueError):
            versions[tuple(map(int, place.name.split("_")[1:]))] = place
    yield from (versions[version] for version in sorted(versions, reverse=True))


def _split_by_gemm(entry: Entry) -> tuple[Entry, Entry]:
    if not isinstance(entry, Mapping) or sorted(entry) != list(_GEMMS):
        raise ValueError("expected an object with one tile under fc1 and one under fc2")
    return entry["fc1"], entry["fc2"]


def _has_tile(entry: Entry) -> bool:
    """vLLM's `_down` files mark the sizes that keep the main tile by a lone USE_TMA."""
    return entry != {"USE_TMA": False}


def _adapted(tile: Tile, name: str, shape: Shape) -> Tile:
    scale_k = shape.scale_block(name)[1] if shape.format == "fp8" else 0
    return replace(
        tile,
        block_m=max(tile.block_m, 16),
        block_k=min(tile.block_k, scale_k or tile.block_k),  # One step stays under one scale.
        swap=tile.block_m < 64 <= tile.block_n,
    )
