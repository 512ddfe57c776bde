"""What `mode=check` prints."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from moe.formats.registry import FORMATS
from moe.integrations.serving import A8, PLAIN
from moe.integrations.serving.backends import source_of
from moe.tables.lookup import SHIPPED, table_paths, tables_from, tuner_command
from moe.tiles.gpu import INTERPRETER, Gpu
from tuner.check.deployment import ServingPlan, weight_bytes
from tuner.check.numbers import Accuracy
from tuner.check.speed import Speeds
from tuner.config.job import Job
from tuner.config.presets import presets
from tuner.output import console_table
from tuner.targets.server.launch import backend_flag

_LEVEL = 0.02  # Two runs can differ by this share, so a smaller gain or loss counts as neither.


class Verdict(NamedTuple):
    text: str
    backend: str | None  # the one to serve with; None leaves the choice to the server


def describe(deployment: ServingPlan) -> Iterator[str]:
    """The checkpoint, and what each back end makes of it."""
    job, server = deployment.job, deployment.server
    gpu = "" if job.gpu == INTERPRETER else f" on {job.gpu.name}"
    yield f"{job.model} with tp={job.tp} ep={job.ep}, for {server.title}{gpu}"
    layers = f" in {deployment.layers} layers" if deployment.layers else ""
    yield f"Experts: {job.layer['num_experts']}{layers}, stored as {_stored(job)}."
    if deployment.declined:
        return
    shape, own = deployment.backends[PLAIN].shape, job.shape.intermediate_size
    padded = f" (padded from {own})" * (shape.intermediate_size != own)
    yield (
        f"One GPU holds {shape.num_experts} a layer: H={shape.hidden_size}, "
        f"I={shape.intermediate_size}{padded}, k={shape.top_k}, {job.activation}."
    )
    yield from deployment.cautions
    for name, served in deployment.backends.items():
        yield ""
        yield f"{backend_flag(server, name)} runs them in {served.format}."
        yield f"  Memory: {_memory(deployment, name)}."
        yield f"  Tiles: {_tiles(served)}"


def accuracy_lines(found: Mapping[str, Accuracy]) -> list[str]:
    counts = list(next(iter(found.values())).errors)
    rows = [["Error against fp32", *(f"T={tokens}" for tokens in counts), "Bound"]]
    for name, (errors, tolerance, _) in found.items():
        cells = (f"{errors[tokens]:.4f}" if tokens in errors else "-" for tokens in counts)
        rows.append([name, *cells, f"{tolerance:.4f}"])
    return console_table(rows).splitlines()


def speed_lines(deployment: ServingPlan, speeds: Speeds) -> list[str]:
    if not speeds.us:
        return speeds.failures
    baseline = speeds.baseline
    rows = [["Microseconds", *(f"T={n}" for n in speeds.us), *["Speed-up"] * bool(baseline)]]
    for name in next(iter(speeds.us.values())):
        mean = [f"{speeds.mean(name):.2f}x"] if baseline else []
        rows.append([name, *(f"{us[name]:.1f}" for us in speeds.us.values()), *mean])
    return [*console_table(rows).splitlines(), *speeds.failures]


def verdict_without_gpu(deployment: ServingPlan) -> Verdict:
    flag, title = backend_flag(deployment.server, PLAIN), deployment.server.title
    if deployment.declined:
        return Verdict(f"{flag} leaves these experts to {title}: {deployment.declined}.", None)
    return Verdict(
        f"{flag} takes this checkpoint. Its numbers and its speed were not checked: for that, run "
        "this command on the GPU that will serve.",
        PLAIN,
    )


def verdict_on_gpu(deployment: ServingPlan, speeds: Speeds, no_default: str | None) -> Verdict:
    """The verdict if no number was wrong. A back end that rounds more is never chosen."""
    server, baseline = deployment.server, speeds.baseline
    text, compared = "The numbers are right.", baseline and baseline.is_default
    if baseline:
        other = f"{server.title}'s {'default, ' * baseline.is_default}{baseline.name}"
        mean = speeds.mean(PLAIN)
        pace = "faster than" if mean > 1 + _LEVEL else "SLOWER than" if mean < 1 - _LEVEL else ""
        text += f" {PLAIN} is {pace or 'level with'} {other}: {mean:.2f}x its speed, experts alone."
        lost = [
            f"T={n} ({it:.2f}x)" for n, it in speeds.speed_ups(PLAIN).items() if it < 1 - _LEVEL
        ]
        text += f" It is slower at {', '.join(lost)}." * bool(lost)
        for name in list(deployment.backends)[1:]:
            text += f" {name}, which rounds more, gives {speeds.mean(name):.2f}x."
        if mean < 1 - _LEVEL or (compared and not pace):
            return Verdict(f"{text} Keep {server.title}'s own choice.", None)
    if not compared:
        text += (
            f" {server.title}'s default was not timed ({no_default or 'see above'}) and may be "
            f"faster: compare them with mode=serve serve.engine={server.package}."
        )
    return Verdict(text, PLAIN)


def _stored(job: Job) -> str:
    backend, format = source_of(job.format)
    if not (experts := job.quantization.experts):
        return format + ", with fp8 activations" * (backend == A8)
    if experts.scheme is None:
        return f"{job.quantization.method or 'a scheme'}, in a form that we have no format for"
    rows, depth = experts.block
    words = [experts.scheme.name]
    if depth and FORMATS[experts.scheme.format].quantize:
        words.append(f"in groups of {depth}" if rows == 1 else f"in blocks of {rows} x {depth}")
    words += ["with zero points"] * experts.zero_points
    return ", ".join(words + ["with fp8 activations"] * experts.fp8_activations)


def _memory(deployment: ServingPlan, backend: str) -> str:
    def gib(name: str) -> float:
        size = weight_bytes(deployment.backends[name], deployment.zero_points)
        return size * (deployment.layers or 1) / 2**30

    own, plain = gib(backend), gib(PLAIN)
    text = f"{own:.2f} GiB of experts on each GPU" + " for each layer" * (not deployment.layers)
    return text + f", which frees {plain - own:.2f} GiB for the KV cache" * (own < plain)


def _tiles(job: Job) -> str:
    """With no GPU named, the answer is given for every listed GPU."""
    listed = {hw: Gpu(**fields) for hw, fields in presets("hw").items() if fields.get("name")}
    with tables_from(job.layer_folders):
        if job.gpu != INTERPRETER:
            paths = table_paths(job.shape, job.gpu)
            names = (f"the shipped {p.name}" if p.parent == SHIPPED else str(p) for p in paths)
            found = ", then ".join(names)
        else:
            covered = [hw for hw, gpu in listed.items() if table_paths(job.shape, gpu)]
            found = f"from a table on {', '.join(covered)}; elsewhere from the cost model"
            found *= bool(covered)
    return (
        found or f"no table applies, so the cost model picks. To tune: {tuner_command(job.shape)}"
    )
