"""Which experts the tokens of a workload choose."""

import json
import re
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from moe.inputs import Routing
from moe.tiles.shape import Shape
from tuner.errors import TunerError

# The deviation of a bias that each expert's logits share. The logits' own is 1.
_SKEW = {"uniform": 0.0, "skewed": 1.0}
_INTEGER = re.compile(r"[+-]?\d+(\.0*(e\+00)?)?")


def draw_routing(kind: str, shape: Shape, tokens: int, generator: torch.Generator) -> Routing:
    """int32 ids over the experts of all ranks, and fp32 weights. This rank's experts come first."""
    device = generator.device

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device)

    if kind in _SKEW:
        logits = normal(tokens, shape.total_experts) + _SKEW[kind] * normal(shape.total_experts)
        logits, ids = logits.topk(shape.top_k)
    else:  # Neighbouring tokens tend to agree, so they stay together.
        recorded = _read(kind, shape)
        first = int(torch.randint(len(recorded), (), generator=generator, device=device))
        ids = recorded[torch.arange(first, first + tokens) % len(recorded)].to(device)
        logits = normal(tokens, shape.top_k)
    return Routing(ids.int().contiguous(), logits.softmax(-1))


def check_routing(kind: str, shape: Shape) -> None:
    if kind not in _SKEW:
        _read(kind, shape)


def routing_identity(kind: str, shape: Shape) -> str:
    """The routing's name, which changes with a file's content."""
    if kind in _SKEW:
        return kind
    ids = _read(kind, shape).flatten()
    checksum = int(((ids + 2) * (torch.arange(len(ids)) % 65521 + 1)).sum()) % 2**32
    return f"{Path(kind).name}:{checksum:08x}"


def _read(kind: str, shape: Shape) -> Tensor:
    path = Path(kind).expanduser()
    if not path.is_file():
        raise TunerError(f"routing={kind}: use uniform, skewed, or a file of top-k ids")
    try:
        ids = _parse(path, path.stat().st_mtime_ns)
    except Exception as error:  # Each of the loaders has its own kinds.
        reason = str(error).strip().partition("\n")[0]
        raise TunerError(f"routing={kind}: cannot read top-k ids from it: {reason}") from error
    if ids.dim() < 2 or ids.shape[-1] != shape.top_k or ids.numel() == 0:
        raise TunerError(
            f"routing={kind} has shape {list(ids.shape)}: expected [tokens, {shape.top_k}]"
        )
    if (largest := int(ids.max())) >= shape.total_experts:
        raise TunerError(
            f"routing={kind} names expert {largest}: this model's ids end at "
            f"{shape.total_experts - 1}"
        )
    return ids.reshape(-1, shape.top_k)


@lru_cache(maxsize=4)
def _parse(path: Path, modified: int) -> Tensor:
    suffix = path.suffix.lower()
    if suffix in (".pt", ".pth"):
        ids = torch.as_tensor(torch.load(path, map_location="cpu", weights_only=True))
    elif suffix == ".npy":
        import numpy

        ids = torch.tensor(numpy.load(path, allow_pickle=False).tolist())
    elif suffix == ".json":
        ids = torch.tensor(json.loads(path.read_bytes()))
    else:
        data = path.read_bytes()
        ids = torch.tensor(_rows(data.decode(json.detect_encoding(data), "replace")))
    if ids.is_floating_point() and not bool((ids == ids.round()).all()):
        raise ValueError("it holds fractions; save the ids, not the weights")
    return ids.long()


def _rows(text: str) -> list[list[int]]:
    """One token a line. Blank lines, comments and a heading are skipped."""
    rows: list[list[int]] = []
    for number, line in enumerate(text.splitlines(), 1):
        cells = re.findall(r"""[^\s,;|"'\[\]]+""", line.partition("#")[0])
        whole = [_INTEGER.fullmatch(cell) is not None for cell in cells]
        worded = any(cell[0].isalpha() for cell in cells) and 2 * sum(whole) <= len(cells)
        if not cells or (worded and not rows):
            continue
        if not all(whole) or (rows and len(cells) != len(rows[0])):
            raise ValueError(f"line {number} is {line.strip()[:60]!r}; give k whole numbers a line")
        rows.append([int(float(cell)) for cell in cells])
    return rows
