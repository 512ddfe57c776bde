"""The shapes and token counts that a run covers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from moe.formats.registry import FORMATS
from moe.integrations.serving import A8, BF12, FP7
from moe.integrations.serving.backends import CHANGES
from moe.tiles.ranking import BATCH_SIZES
from tuner.config.compose import compose_job
from tuner.config.fields import chosen
from tuner.config.job import Job, split_shape

TOKENS = (1, 8, 64, 256, 1024, 4096, 16384)


class _Listed(NamedTuple):
    model: str
    formats: tuple[str, ...]  # The first is the baseline of the others.
    tp: int = 1
    ep: int = 1
    activation: str | None = None  # in place of the model's own, which some peer lacks


_REFERENCE = (
    _Listed("qwen3_235b", ("bf16",), tp=4),
    _Listed("qwen3_235b", ("fp8",), tp=4),
    _Listed("qwen3_235b", ("fp8",), ep=4),
    _Listed("glm45", ("bf16",), tp=8),
    _Listed("hunyuan3", ("bf16",), ep=4),
    _Listed("nemotron_nano", ("bf16",)),
)
_QWEN = (("qwen3_235b", 4), ("qwen3_30b", 1))
_WEIGHT_ONLY = [
    *(_Listed(model, (name,), tp) for name in ("int8", "int4", "mxfp4") for model, tp in _QWEN),
    _Listed("gpt_oss_120b", ("mxfp4",)),
]
_FP4 = [one._replace(formats=("mxfp4", "nvfp4")) for one in _WEIGHT_ONLY if "mxfp4" in one.formats]
_LARGE = (
    _Listed("kimi_k2", ("int4",), tp=8),
    _Listed("deepseek_v4_flash", ("mxfp4",), tp=4, activation="swiglu"),
    _Listed("deepseek_v3", ("fp8",), tp=8),
)
# No shipped table covers these, and the cost model was not fitted on them.
_MODELS = (
    _Listed("deepseek_v3", ("bf16", "bf12"), tp=8),
    _Listed("glm45_air", ("bf16", "bf12"), tp=2),
    _Listed("qwen3_next", ("int8",)),
    _Listed("mixtral_8x7b", ("int4",), tp=2),
    _Listed("gpt_oss_20b", ("mxfp4",)),
    *_LARGE,
    _Listed("minimax_m2", ("nvfp4",), tp=4),
)
_QWEN_FP8 = _Listed("qwen3_30b", ("fp8",))
_ACTIVATIONS = {
    "swiglu": "swiglu",
    "limit": "swiglu(limit=10.0)",
    "clamped": "swiglu_clamped(alpha=1.5, limit=8.0)",
    "step": "swiglu_step",
    "tanh": "geglu_tanh",
    "situ": "situ(beta=4.0, linear_beta=25.0)",
}
_TRAINING = ((16384, 2048, 768), (24576, 1536, 256), (32768, 4096, 1024))  # T, H, I
_FINETUNING = {"bf16": (512, 2048, 4096), "fp8": (4096,), "int4": (4096,)}


class Case(NamedTuple):
    name: str
    job: Job
    tokens: tuple[int, ...]
    position: int = 0  # among the cases of this run
    baseline: str | None = None  # the case that this one is compared with


def cases(job: Job) -> list[Case]:
    """The job's grid, or its own shape. `batch_sizes`, if given, replaces the token counts."""
    found = {case.name: case for case in _GRIDS[job.bench.grid](job)}
    sizes = None if tuple(job.batch_sizes) == BATCH_SIZES else tuple(job.batch_sizes)
    return [
        found[name]._replace(tokens=sizes or found[name].tokens, position=index)
        for index, name in enumerate(chosen("shapes", job.bench.shapes, found, found))
    ]


def by_baseline(cases: Iterable[Case]) -> list[list[Case]]:
    """Groups of cases that are timed in turns: a baseline, and those compared with it."""
    found: dict[str, list[Case]] = {}
    for case in cases:
        found.setdefault(case.baseline or case.name, []).append(case)
    return list(found.values())


def _own(job: Job) -> Iterator[Case]:
    case = _case(job, job.model, job.layer, job.format, job.tp, job.ep)
    yield case._replace(job=replace(case.job, shape=job.shape))  # Overrides may have refined it.


def _listed(grid: Iterable[_Listed], job: Job, **changes: Any) -> Iterator[Case]:
    for model, formats, tp, ep, activation in grid:
        layer = {**_preset(model), **changes, **({"activation": activation} if activation else {})}
        yield from _compared(_case(job, model, layer, format, tp, ep) for format in formats)


def _paired(grid: Iterable[_Listed], *backends: str) -> list[_Listed]:
    """The shapes whose format one of the back ends changes, in that format and in the new one."""
    changes = {old: new for backend in backends for old, new in CHANGES[backend].items()}
    return [
        one._replace(formats=(format, changes[format]))
        for one in grid
        if (format := one.formats[0]) in changes
    ]


@cache
def _preset(model: str) -> Mapping[str, Any]:
    return compose_job([f"model={model}", "hw=h100"]).layer  # Any listed GPU would do.


def _formats(job: Job) -> Iterator[Case]:
    for format in ("bf16", *(name for name, format in FORMATS.items() if format.quantize)):
        yield _case(job, job.model, job.layer, format, job.tp, job.ep)


def _activations(job: Job) -> Iterator[Case]:
    def case(label: str, activation: str) -> Case:
        layer = {**job.layer, "activation": activation}
        found = _case(job, job.model, layer, job.format, job.tp, job.ep)
        return found._replace(name=f"{found.name}_{label}")

    return _compared(case(*item) for item in _ACTIVATIONS.items())


def _training(job: Job) -> Iterator[Case]:
    for tokens, hidden, inner in _TRAINING:
        yield _sized(job, hidden, inner, "bf16", (tokens,))


def _finetuning(job: Job) -> Iterator[Case]:
    return _compared(_sized(job, 2048, 768, *item) for item in _FINETUNING.items())


def _compared(cases: Iterable[Case]) -> Iterator[Case]:
    first, *others = cases
    yield first
    yield from (case._replace(baseline=first.name) for case in others)


def _sized(job: Job, hidden: int, inner: int, format: str, tokens: tuple[int, ...]) -> Case:
    layer = {"hidden_size": hidden, "intermediate_size": inner, "num_experts": 128, "top_k": 8}
    return _case(job, f"h{hidden}_i{inner}", layer, format, 1, 1)._replace(tokens=tokens)


def _case(job: Job, model: str, layer: Mapping[str, Any], format: str, tp: int, ep: int) -> Case:
    layer = {**layer, "expert_bias": False}  # Not every peer takes a bias, so nobody gets one.
    shape = split_shape(layer, format, tp, ep)
    splits = [f"{name}{ranks}" for name, ranks in (("tp", tp), ("ep", ep)) if ranks > 1]
    job = replace(job, model=model, layer=layer, shape=shape, tp=tp, ep=ep, passes=("forward",))
    return Case("_".join([model, *splits, format]), job, TOKENS)


_GRIDS: dict[str | None, Callable[[Job], Iterator[Case]]] = {
    None: _own,
    "reference": partial(_listed, _REFERENCE),
    "formats": _formats,
    "training": _training,
    "bf12": partial(_listed, _paired(_REFERENCE, BF12)),
    "fp7": partial(_listed, _paired([*_REFERENCE, _QWEN_FP8], FP7)),
    "a8": partial(_listed, _paired(_WEIGHT_ONLY, A8), activation="swiglu"),
    "packed_models": partial(_listed, _paired(_LARGE, FP7, A8)),
    "weight_only": partial(_listed, _WEIGHT_ONLY, activation="swiglu"),
    "fp4": partial(_listed, _FP4, activation="swiglu"),
    "models": partial(_listed, _MODELS),
    "activations": _activations,
    "finetuning": _finetuning,
}
