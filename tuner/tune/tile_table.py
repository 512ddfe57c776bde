"""The tiles that a job chose, as a table in words."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import groupby

from moe.tiles.tile import Tile
from tuner.targets.base import Result

LEGEND = (
    "A tile is the block that one GPU program computes in a step: M tokens by N weight rows, over "
    "K inputs. Stages is the length of its load pipeline. docs/tables.md explains the rest."
)
_HEADING = ["Batch size", "GEMM", "Kernel", "Tile M x N x K", "Warps", "Stages", "Other settings"]
_SWITCHES = {
    "swap": "swapped operands",
    "tma": "TMA loads",
    "flatten": "one pipeline across tiles",
    "widen": "16-bit activations",
    "specialize": "specialised warps",
    "dot_scaled": "block-scaled MMA",
}


def tile_rows(results: Sequence[Result]) -> list[list[str]]:
    """A heading, then a row for each GEMM. Neighbouring batch sizes with equal tiles share it."""
    rows = [_HEADING]
    for choice, run in groupby(results, key=lambda result: result.choice):
        first, *others = (str(result.cell) for result in run)
        sizes = f"{first} to {others[-1]}" if others else first
        for gemm, tile in choice.items() if isinstance(choice, Mapping) else [("both", choice)]:
            if isinstance(tile, Tile):
                block = f"{tile.block_m} x {tile.block_n} x {tile.block_k}"
                counts = str(tile.num_warps), str(tile.num_stages)
                rows.append([sizes, gemm, tile.kernel, block, *counts, _settings(tile)])
                sizes = ""
    return rows


def _settings(tile: Tile) -> str:
    words = [f"{tile.group_m} row blocks a group"] * (tile.group_m > 1)
    words += [f"persistent, {tile.persistent} an SM"] * (tile.persistent > 0)
    on = (field.name for field in fields(tile) if getattr(tile, field.name) is True)
    words += [_SWITCHES.get(name, name) for name in on]
    words += [f"cache hint {hint}" for hint in (tile.cache_modifier, tile.eviction_policy) if hint]
    words += [f"{key}={value}" for key, value in getattr(tile, "options", ())]
    return "; ".join(words)
