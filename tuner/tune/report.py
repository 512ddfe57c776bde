"""What a job prints, and its Markdown report."""

import json
import math
import re
import shlex
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from moe.tables.files import locked, read_json, write_atomically
from tuner.config.job import Job
from tuner.output import (
    code_block,
    code_span,
    console_table,
    format_versions,
    markdown_table,
    plain_text,
    safe_name,
    show,
)
from tuner.targets.base import Choice, Result, Target
from tuner.tune.journal import Journal, conditions
from tuner.tune.measure import UNCHANGED
from tuner.tune.plots import plots
from tuner.tune.search import Request, Trial
from tuner.tune.tile_table import LEGEND, tile_rows

_SOURCES = {
    "measured": "Measured on this machine's {}.",
    "replayed": "Replayed from trials recorded on the {}; nothing ran here.",
    "predicted": "Predicted by the cost model, not measured: this machine has no {}.",
}


@dataclass
class Outcome:
    """All that a job found out."""

    target: Target
    results: list[Result] = field(default_factory=list)
    ended: str | None = None  # why it stopped early
    journal: Journal | None = None
    kernels: int = 0
    seconds: float = 0.0
    compiling_s: float = 0.0
    gpu_seconds: Mapping[str, float] = field(default_factory=dict)

    @property
    def speed_up(self) -> float | None:
        """The geometric mean over the cells that have both times."""
        ratios = [r.default_us / r.us for r in self.results if r.us and r.default_us]
        return statistics.geometric_mean(ratios) if ratios else None

    def trials(self, stage: str) -> list[Trial]:
        used = self.journal.trials if self.journal else []
        return [trial for request, _, trial in used if request.stage == stage]


def artifact(job: Job, kind: str, suffix: str) -> Path:
    """Where a job keeps a file that is not its table."""
    shape = job.shape
    model = Path(job.model.removesuffix("config.json")).name or "model"
    sizes = f"E{shape.num_experts}-N{shape.intermediate_size}-H{shape.hidden_size}-k{shape.top_k}"
    words = [model, sizes, job.format, job.gpu.name, job.source]
    words += [] if job.routing == "uniform" else [Path(job.routing).stem]
    return job.out / kind / job.target / (safe_name("-".join(words)) + suffix)


def heading(target: Target) -> list[str]:
    job, shape = target.job, target.job.shape
    experts = f"{shape.num_experts} of {shape.total_experts} experts"
    sizes = f"H={shape.hidden_size}, I={shape.intermediate_size}, k={shape.top_k}"
    blocks = f", scale blocks {shape.up_block} and {shape.down_block}" * any(shape.up_block)
    return [
        f"{job.title}, target={job.target}",
        f"One GPU holds {experts}: {sizes}, {job.activation}{blocks}.",
        _SOURCES[job.source].format(job.gpu.name),
    ]


def show_progress(result: Result, done: int, total: int, started: float) -> None:
    state = f"{result.us:.1f} us" if result.us else result.source
    elapsed = time.monotonic() - started
    print(f"[{done}/{total} {elapsed:.0f} s] T={result.cell}: {state}", flush=True)


def show_failures(request: Request, trials: Mapping[Choice, Trial]) -> None:
    for choice, trial in trials.items():
        if trial.error not in (None, UNCHANGED):
            print(f"  skipped at T={request.cell}: {choice}: {trial.error}", flush=True)


def publish(outcome: Outcome) -> None:
    """Write the report, and print its tables and findings."""
    target, job = outcome.target, outcome.target.job
    path, rows = artifact(job, "reports", ".md"), _rows(outcome)
    findings = [*_verdict(outcome), *_effort(outcome), *_clashes(target), *target.notes()]
    versions = format_versions(conditions(target)["versions"])
    tiles = tile_rows(outcome.results)
    backends = [target.comparison.rows()] if target.comparison and target.comparison.ratios else []
    title, *facts = map(plain_text, heading(target))
    sections = [
        f"# {title}",
        " ".join(facts),
        code_block(job.command, "sh"),
        f"- Device: {plain_text(job.gpu.name)} ({job.gpu.arch})\n- Versions: {versions}\n"
        f"- Routing: {plain_text(job.routing)}, seed {job.seed}\n"
        f"- File: {code_span(target.path().name)}",
        markdown_table(rows),
        markdown_table(tiles, figures=False),
        LEGEND,
        *map(markdown_table, backends),
        "\n".join(f"- {plain_text(line)}" for line in findings),
        *plots(outcome.results, job, path.with_suffix(".png")),
        code_block("\n".join(target.closing_lines())),
    ]
    write_atomically(path, "\n\n".join(sections) + "\n")
    shown = [*console_table(tiles, figures=False).splitlines(), LEGEND]
    for table in (rows, *backends):
        shown += ["", *console_table(table).splitlines()]
    files = [f"Report: {path}", f"Table ({job.source}): {target.path()}"]
    show("", *shown, "", *findings, *files, *target.closing_lines())


def _rows(outcome: Outcome) -> list[list[str]]:
    def ratio(top: float | None, bottom: float | None, form: str) -> str:
        return form.format(top / bottom) if top and bottom else "-"

    results = outcome.results
    best = "Predicted us" if outcome.target.job.source == "predicted" else "Tuned us"
    columns = {
        "Batch size": [str(r.cell) + " (not tuned)" * (r.source == "untuned") for r in results],
        "Default us": [ratio(r.default_us, 1, "{:.1f}") for r in results],
        best: [ratio(r.us, 1, "{:.1f}") for r in results],
        "Speed-up": [ratio(r.default_us, r.us, "{:.3f}x") for r in results],
        "Noise": [ratio(r.noise, 1, "{:.1%}") for r in results],
        "Share of floor": [ratio(r.floor_us, r.us, "{:.0%}") for r in results],
        "MoELayer us": [ratio(r.layer_us, 1, "{:.1f}") for r in results],
        "MoELayer speed-up": [ratio(r.us, r.layer_us, "{:.2f}x") for r in results],
    }
    shown = [[name, *cells] for name, cells in columns.items() if set(cells) != {"-"}]
    return [list(row) for row in zip(*shown, strict=True)]


def _verdict(outcome: Outcome) -> list[str]:
    target, job = outcome.target, outcome.target.job
    done = [result for result in outcome.results if result.source != "untuned"]
    changed = sum(result.choice != target.default(result.cell) for result in done)
    lines = []
    if outcome.ended or len(done) < len(outcome.results):
        lines.append(
            f"{(outcome.ended or 'no candidate worked').capitalize()}: {len(done)} of "
            f"{len(outcome.results)} batch sizes were finished. The others keep their earlier "
            "entry, or get the default." + " Run it again to go on." * bool(outcome.ended)
        )
    if job.source == "predicted":
        lines.append(f"{outcome.kernels} kernels were compiled for {job.gpu.arch}; none was run.")
        if done and not changed:
            lines.append("These are the default's own tiles: only measuring can find faster ones.")
        if not target.outranked():
            lines.append(f"Next, measure. On a machine with that GPU, run: {_measuring(job)}")
    elif done and not changed:
        lines.append("Tuning gained nothing: the default is as fast, within the noise, everywhere.")
    elif changed:
        gain = f", by {outcome.speed_up:.3f}x over all (geometric mean)" if outcome.speed_up else ""
        lines.append(f"Tuning beat the default at {changed} of {len(done)} batch sizes{gain}.")
    return lines


def _measuring(job: Job) -> str:
    """The job's command for whichever GPU is present, since a card's variants differ in name."""
    return shlex.join(w for w in shlex.split(job.command) if not re.match(r"\+*hw[.=]", w))


def _effort(outcome: Outcome) -> list[str]:
    lines, trials, hints = [], outcome.trials("trial"), outcome.trials("hint")
    if outcome.journal:
        failed = sum(trial.us == math.inf for trial in trials)
        lines.append(
            f"{len(trials)} trials ran, of which {failed} failed; {len(outcome.trials('final'))} "
            f"finalists were timed again. {outcome.journal.resumed} of the job's "
            f"{len(outcome.journal.trials)} results came from the journal of an earlier run."
        )
    if hints:
        effects = [1 / trial.ratio - 1 for trial in hints if trial.error is None]
        lines.append(f"Cache hints: {len(effects)} of {len(hints)} changed the binary and ran")
        spread = ", with a gain of {:+.1%} to {:+.1%}, median {:+.1%}."
        figures = (min(effects), max(effects), statistics.median(effects)) if effects else ()
        lines[-1] += spread.format(*figures) if effects else "."
    spent = [f"{outcome.compiling_s:.1f} s of the pool's time on {outcome.kernels} kernels"]
    spent += [f"{seconds:.1f} s {activity}" for activity, seconds in outcome.gpu_seconds.items()]
    return [*lines, f"It took {outcome.seconds:.1f} s: {', '.join(spent)}."]


def _clashes(target: Target) -> list[str]:
    """A warning if other experts were tuned into this file. Servers' names leave out H and k."""
    job, shape, warnings = target.job, target.job.shape, []
    register = job.out / "journals" / job.target / "tables.json"
    work = f"H={shape.hidden_size}, k={shape.top_k} of {shape.total_experts}, gated={shape.gated}"
    with locked(register):
        try:
            tables = read_json(register, "it is started anew") if register.exists() else {}
        except ValueError as error:  # It only serves this warning, so the job goes on.
            tables, warnings = {}, [f"Warning: {error}."]
        name = str(target.path().relative_to(job.out))
        users = tables[name] if isinstance(tables.get(name), dict) else {}
        tables[name] = users | {work: job.model}
        write_atomically(register, json.dumps(tables, indent=2))
    return warnings + [
        f"Warning: {model} ({other}) was tuned into the same file, and its entries for these "
        "batch sizes are replaced. Give each model its own out= folder."
        for other, model in users.items()
        if other != work
    ]
