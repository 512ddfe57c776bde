"""Table files: tuned tiles by token count, and where they came from."""

import ast
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton

from moe.runtime.versions import release
from moe.tables.files import locked, read_json, token_count, write_atomically
from moe.tiles.gpu import Gpu
from moe.tiles.shape import PASSES, Shape
from moe.tiles.tile import Tile, Tiles

FORMAT_VERSION = 1
_TIMED_CODE = ("kernels/**/*.py", "formats/**/*.py", "runtime/launch.py", "activations/*.py")
_REMEDY = "correct the file, or remove it and tune again"


@dataclass(frozen=True)
class Provenance:
    source: str = "unknown"  # "measured" or "predicted"
    device: str = "unknown"
    triton: str = "unknown"
    kernel_revision: str = "unknown"
    routing: str = "unknown"

    @property
    def of_another_triton(self) -> bool:
        return release(self.triton) not in ((), release(triton.__version__))

    @property
    def of_other_kernels(self) -> bool:
        return self.kernel_revision != "unknown" and self.kernel_revision != kernel_revision()


class Entry(NamedTuple):
    tiles: Tiles
    provenance: Provenance


Table = dict[tuple[int, str], Entry]  # by token count and pass


def table_name(shape: Shape, gpu: Gpu) -> str:
    """The file's name: the name that vLLM would use, and then the sizes that it leaves out."""
    device = re.sub(r"[\s/]+", "_", gpu.name)
    parts = [f"E={shape.num_experts}", f"N={shape.intermediate_size}", f"device_name={device}"]
    parts.append(f"dtype={shape.format}")
    if any(shape.up_block):
        parts.append("block_shape=[{},{}]".format(*shape.up_block))
    if shape.down_block != shape.up_block:
        parts.append("down_block_shape=[{},{}]".format(*shape.down_block))
    parts += [f"H={shape.hidden_size}", f"top_k={shape.top_k}", f"gated={shape.gated}"]
    if shape.total_experts != shape.num_experts:
        parts.append(f"total_experts={shape.total_experts}")
    return ",".join(parts) + ".json"


@cache
def kernel_revision() -> str:
    """A digest of the code that a measured time depends on."""
    root = Path(__file__).parent.parent
    return code_digest(path for pattern in _TIMED_CODE for path in root.glob(pattern))


def code_digest(paths: Iterable[Path]) -> str:
    """A digest of Python files that comments, docstrings, formatting and file names leave alone."""
    sources = sorted(filter(None, map(_bare_source, paths)))
    return hashlib.sha256("\0".join(sources).encode()).hexdigest()[:12]


def read_table(path: Path) -> Table:
    body = read_json(path, _REMEDY)
    if type(version := body.get("format_version")) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"{path}: format_version is {version}, and this release reads {FORMAT_VERSION}; "
            "upgrade it: pip install --upgrade moe-triton"
        )
    try:
        return _parse(body)
    except ValueError as error:
        raise ValueError(f"{path}: {error}; {_REMEDY}") from error


def merge_table(path: Path, new: Table, provenance: Provenance) -> None:
    """Add entries to a file that other processes may be adding to.

    A measured entry gives way only to another measured one.
    """
    with locked(path):
        table = read_table(path) if path.exists() else {}
        for key, entry in new.items():
            protected = key in table and table[key].provenance.source == "measured"
            if entry.provenance.source == "measured" or not protected:
                table[key] = entry
        write_atomically(path, _format(table, provenance))


def _bare_source(path: Path) -> str:
    """The syntax tree without docstrings, as text."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = node.body[ast.get_docstring(node) is not None :]
    return _spell(tree) if tree.body else ""


def _spell(node: Any) -> str:
    """The same text on every Python, which neither `ast.dump` nor `ast.unparse` gives.

    Newer ones add fields that stay empty here, and 3.12 puts empty strings into f-strings.
    """
    if isinstance(node, list):
        return f"[{','.join(map(_spell, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    parts = dict(ast.iter_fields(node))
    if isinstance(node, ast.JoinedStr):
        parts["values"] = [it for it in node.values if getattr(it, "value", None) != ""]
    given = (f"{name}={_spell(it)}" for name, it in sorted(parts.items()) if it not in (None, []))
    return f"{type(node).__name__}({','.join(given)})"


def _format(table: Table, provenance: Provenance) -> str:
    """One tile a line. Entries from other runs list how their provenance differs."""
    configs: dict[int, list[str]] = {}
    exceptions: dict[int, dict[str, Any]] = {}
    head = asdict(provenance)
    for tokens, pass_name in sorted(table, key=lambda key: (key[0], key[1] != "forward")):
        tiles, origin = table[tokens, pass_name]
        lines = [f'      "{name}": {json.dumps(tile.to_json())}' for name, tile in tiles.items()]
        configs.setdefault(tokens, []).extend(lines)
        if differs := {key: value for key, value in asdict(origin).items() if value != head[key]}:
            exceptions.setdefault(tokens, {})[pass_name] = differs
    top = {"format_version": FORMAT_VERSION, **head}
    top |= {"exceptions": exceptions} if exceptions else {}
    body = ",\n".join(
        f'    "{tokens}": {{\n' + ",\n".join(lines) + "\n    }" for tokens, lines in configs.items()
    )
    opening = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in top.items())
    return f'{{\n{opening}  "configs": {{\n{body}\n  }}\n}}\n'


def _parse(body: Mapping[str, Any]) -> Table:
    version = body.get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(f"format_version is {version!r}, and this release reads {FORMAT_VERSION}")
    common, table = _provenance(Provenance(), body), {}
    exceptions = _object(body.get("exceptions", {}), "exceptions")
    for key, config in _object(body.get("configs"), "configs").items():
        try:
            tokens = token_count(key, 1)
        except ValueError as error:
            raise ValueError(f"configs has the key {key[:40]!r}, but {error}") from None
        differences = _object(exceptions.get(key, {}), f"exceptions.{key}")
        for pass_name, tiles in _passes(config, f"configs.{key}").items():
            own = _object(differences.get(pass_name, {}), f"exceptions.{key}.{pass_name}")
            if (tokens, pass_name) in table:
                raise ValueError(f"configs has the token count {tokens} twice")
            table[tokens, pass_name] = Entry(tiles, _provenance(common, own))
    return table


def _passes(config: Any, where: str) -> dict[str, Tiles]:
    known, tiles = [name for names in PASSES.values() for name in names], {}
    for name, entry in _object(config, where).items():
        if name not in known:
            raise ValueError(f"{where} has the key {name!r}, which is none of {', '.join(known)}")
        try:
            tiles[name] = Tile.from_json(entry)
        except ValueError as error:
            raise ValueError(f"{where}.{name}: {error}") from error
    found: dict[str, Tiles] = {}
    for pass_name, names in PASSES.items():
        missing = [name for name in names if name not in tiles]
        if not missing:
            found[pass_name] = {name: tiles[name] for name in names}
        elif len(missing) < len(names):
            raise ValueError(f"{where} lacks {missing[0]!r}")
    return found


def _provenance(base: Provenance, given: Mapping[str, Any]) -> Provenance:
    names = [field.name for field in fields(Provenance)]
    return replace(base, **{name: str(given[name]) for name in names if name in given})


def _object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} is {json.dumps(value)[:40]}, where an object belongs")
    return value
