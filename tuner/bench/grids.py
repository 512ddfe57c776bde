"""The shapes and token counts that a run covers."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from moe.formats.registry import FORMATS
from moe.tiles.ranking import BATCH_SIZES
from tuner.config.compose import compose_job
from tuner.config.job import Job, split_shape
from tuner.config.schema import chosen

TOKENS = (1, 8, 64, 256, 1024, 4096, 16384)
# model, format, tp, ep
_REFERENCE = (
    ("qwen3_235b", "bf16", 4, 1),
    ("qwen3_235b", "fp8", 4, 1),
    ("qwen3_235b", "fp8", 1, 4),
    ("glm45", "bf16", 8, 1),
    ("hunyuan3", "bf16", 1, 4),
    ("nemotron_nano", "bf16", 1, 1),
)
_TRAINING = ((16384, 2048, 768), (24576, 1536, 256), (32768, 4096, 1024))  # T, H, I


class Case(NamedTuple):
    name: str
    job: Job
    tokens: tuple[int, ...]
    position: int = 0  # among the cases of this run


def cases(job: Job) -> list[Case]:
    """The job's grid, or its own shape. `batch_sizes`, if given, replaces the token counts."""
    grids = {None: _own, "reference": _reference, "formats": _formats, "training": _training}
    found = {case.name: case for case in grids[job.bench.grid](job)}
    sizes = None if tuple(job.batch_sizes) == BATCH_SIZES else tuple(job.batch_sizes)
    return [
        found[name]._replace(tokens=sizes or found[name].tokens, position=index)
        for index, name in enumerate(chosen("shapes", job.bench.shapes, found, found))
    ]


def _own(job: Job) -> Iterator[Case]:
    case = _case(job, job.model, job.layer, job.format, job.tp, job.ep)
    yield case._replace(job=replace(case.job, shape=job.shape))  # Overrides may have refined it.


def _reference(job: Job) -> Iterator[Case]:
    for model, format, tp, ep in _REFERENCE:
        layer = compose_job([f"model={model}", "hw=h100"]).layer  # Any listed GPU would do.
        yield _case(job, model, layer, format, tp, ep)


def _formats(job: Job) -> Iterator[Case]:
    for format in ("bf16", *(name for name, format in FORMATS.items() if format.quantize)):
        yield _case(job, job.model, job.layer, format, job.tp, job.ep)


def _training(job: Job) -> Iterator[Case]:
    for tokens, hidden, inner in _TRAINING:
        layer = {"hidden_size": hidden, "intermediate_size": inner, "num_experts": 128, "top_k": 8}
        yield _case(job, f"h{hidden}_i{inner}", layer, "bf16", 1, 1)._replace(tokens=(tokens,))


def _case(job: Job, model: str, layer: Mapping[str, Any], format: str, tp: int, ep: int) -> Case:
    layer = {**layer, "expert_bias": False}  # Not every peer takes a bias, so nobody gets one.
    shape = split_shape(layer, format, tp, ep)
    splits = [f"{name}{ranks}" for name, ranks in (("tp", tp), ("ep", ep)) if ranks > 1]
    job = replace(job, model=model, layer=layer, shape=shape, tp=tp, ep=ep, passes=("forward",))
    return Case("_".join([model, *splits, format]), job, TOKENS)
