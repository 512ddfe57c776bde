"""A measure's results as Markdown. Nothing here needs a GPU."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, cycle
from pathlib import Path

from moe.tables.files import write_atomically
from tuner.bench import ratios
from tuner.bench.notes import MEMORY_NOTES, cell_name, not_timed, notes
from tuner.bench.ratios import FASTEST, Value, defined, gain, gain_over_baseline, mean
from tuner.bench.results import OURS, Results, Row
from tuner.output import (
    Rows,
    can_plot,
    code_block,
    figure,
    format_versions,
    markdown_table,
    plain_text,
)

Lines = dict[str, tuple[list[Row], Value]]

_TITLES = {
    "time": "The experts' forward pass",
    "layer": "The whole layer, router included",
    "memory": "Peak extra memory in a call",
    "host": "Host time of an eager call",
    "training": "Forward plus backward",
    "step": "A training step by the wall clock",
    "frozen": "A step through frozen experts",
    "lora": "A LoRA step",
    "invariant": "The cost of batch invariance",
}
_UNITS = {"us": ("us", 1), "bytes": ("MiB", 2**20)}
_COSTS = {"moe_new_count": "a token count never seen before", "moe_invariant": "batch invariance"}
_LEVEL = 0.98  # Two runs can differ by 2%, so only a speed-up below this counts as a loss.
_PREFILL = 1024


def write_report(results: Results, path: Path) -> str:
    """Write the Markdown and the plot beside the JSON file at `path`; return the Markdown."""
    text = markdown(results)
    if not can_plot():
        text += "\nThere is no plot, since matplotlib is not installed.\n"
    elif defined(results.rows, gain(results)):
        _draw(results, path.with_suffix(".png"))
        text += f"\n![{_TITLES[results.measure]}]({path.with_suffix('.png').name})\n"
    write_atomically(path.with_suffix(".md"), text)
    return f"{text}\nWritten to {path.with_suffix('.md')}, from {path.name}"


def headline(results: Results) -> str:
    parts, value = [], gain(results)
    if rows := defined(results.rows, value):
        worst = min(rows, key=lambda row: value(row) or 0)
        lost = sum((value(row) or 0) < _LEVEL for row in rows)
        parts.append(
            f"{mean(rows, value):.2f}x over {FASTEST} (geometric mean of {len(rows)} cells), at "
            f"worst {value(worst):.2f}x ({cell_name(worst)}), with {lost} under {_LEVEL}"
        )
    value = gain_over_baseline(results)
    for (name, other), rows in ratios.comparisons(results).items():
        if rows[0].baseline and defined(rows, value):
            least = min(filter(None, map(value, rows)))
            parts.append(
                f"{name} {mean(rows, value):.2f}x over our {other} (at worst {least:.2f}x)"
            )
    for who, title in _COSTS.items():
        if rows := defined(results.rows, value := gain(results, who)):
            parts.append(f"{title} takes {mean(rows, value):.2f}x the time")
    return f"{results.measure}: {'; '.join(parts) or 'no peer to compare with'}"


def progress(results: Results, row: Row) -> str:
    unit, scale = _UNITS[results.unit]
    found = [f"{name} {value / scale:.1f}" for name, value in row.values(results.unit).items()]
    failed = "".join(f"\n    {name} failed: {reason}" for name, reason in row.failed.items())
    return f"{results.measure}, {cell_name(row)}: {', '.join(found)} {unit}{failed}"


def markdown(results: Results) -> str:
    versions, absent = format_versions(results.versions), _bullets(not_timed(results))
    parts = [
        f"# {_TITLES[results.measure]}",
        plain_text(f"Measured on {results.device}, with {results.routing} routing; {versions}."),
        code_block(results.command, "sh"),
        plain_text(headline(results)) + ". A cell is one shape at one token count, and a speed-up "
        "above 1 means that moe is better.",
        *_summaries(results),
        "## Every cell",
        _details(results),
        _bullets(notes(results)),
        absent and f"## Not timed\n\n{absent}",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _summaries(results: Results) -> Iterator[str]:
    yield _by_tokens("Geometric mean", dict(_means(results)))
    for title, value in (
        (f"Over {FASTEST}", gain(results)),
        ("Over our own baseline", gain_over_baseline(results)),
    ):
        shapes = results.shapes.items()
        yield _by_tokens(title, {plain_text(name): (part, value) for name, part in shapes})
    if results.measure == "frozen":
        yield _frozen_costs(results)


def _means(results: Results) -> Iterator[tuple[str, tuple[list[Row], Value]]]:
    rows = results.rows
    yield f"moe over {FASTEST}", (rows, gain(results))
    if len(formats := dict.fromkeys(row.sizes["format"] for row in rows)) > 1:
        for format in formats:
            part = [row for row in rows if row.sizes["format"] == format]
            yield f"moe over {FASTEST} in {format}", (part, gain(results))
    for (name, other), part in ratios.comparisons(results).items():
        yield f"our {name} over our {other}", (part, gain_over_baseline(results))
        yield f"our {name} over {FASTEST} in {other}", (part, gain_over_baseline(results, FASTEST))
    for name in ratios.peers(rows):
        yield f"moe over {name}", (rows, gain(results, name))
    yield f"moe_untuned over {FASTEST}", (rows, gain(results, of="moe_untuned"))
    yield "moe over moe_untuned", (rows, gain(results, "moe_untuned"))
    for who in _COSTS:
        yield f"{who}'s time as a multiple of moe's", (rows, gain(results, who))
    if results.measure == "lora":
        yield "moe's share of peft's memory", (rows, gain(results, "moe", "peft", "bytes"))
    yield "the floor's share of moe's time", (rows, gain(results, ratios.FLOOR))


def _frozen_costs(results: Results) -> str:
    find, value, body = ratios.baseline_of(results), gain_over_baseline(results), []
    for row in defined(results.rows, value):
        own, other = (ratios.reading(r, "bytes", "moe") or 0 for r in (row, find(row) or row))
        time = f"{1 / (value(row) or 1):.2f}"
        body.append([plain_text(row.shape), str(row.tokens), time, f"{(own - other) / 2**20:+.0f}"])
    return _table(["Against frozen bf16", "Tokens", "Time as a multiple", "MiB more"], body)


def _by_tokens(title: str, lines: Lines) -> str:
    """Geometric means by token count. Lines with no value are left out."""
    found = {name: defined(rows, value) for name, (rows, value) in lines.items()}
    counts = sorted({row.tokens for rows in found.values() for row in rows})
    columns = {str(count): [count] for count in counts}
    if 1 < len(prefill := [count for count in counts if count >= _PREFILL]) < len(counts):
        columns[f"From {prefill[0]}"] = prefill
    columns["All"], body = counts, []
    for name, rows in found.items():
        groups = [[row for row in rows if row.tokens in some] for some in columns.values()]
        means = [f"{mean(group, lines[name][1]):.2f}" if group else "" for group in groups]
        body += [[name, *means]] if rows else []
    return _table([f"{title}, by tokens", *columns], body)


def _details(results: Results) -> str:
    unit, scale = _UNITS[results.unit]
    names = [name for name in OURS if any(name in row.readings for row in results.rows)]
    names += ratios.peers(results.rows)
    floor = any(row.floor_us for row in results.rows)

    def entry(row: Row, name: str) -> str:
        if name not in row.readings:
            return "failed" if name in row.failed else ""
        us, memory = row.readings[name].us, row.readings[name].bytes
        text = f"{row.values(results.unit)[name] / scale:.1f}"
        if not us or memory is None or results.measure not in MEMORY_NOTES:
            return text
        if results.measure == "training":
            return f"{text} ({_flop(row) / us / 1e6:.0f} TFLOP/s, {memory / 2**30:.3f} GiB)"
        return f"{text} ({memory / 2**20:.0f} MiB)"

    body = [
        [plain_text(row.shape), str(row.tokens), *[f"{row.floor_us or 0:.1f}"] * floor]
        + [entry(row, name) for name in names]
        + [f"{max((reading.noise for reading in row.readings.values()), default=0):.1%}"]
        for row in chain(*results.shapes.values())
    ]
    return _table([f"Shape ({unit})", "Tokens", *["Floor"] * floor, *names, "Noise"], body)


def _flop(row: Row) -> float:
    """The forward and backward passes together make three GEMMs with each weight."""
    sizes = row.sizes
    weights = sizes["hidden_size"] * sizes["intermediate_size"] * (2 + sizes["gated"])
    return 6 * row.tokens * sizes["top_k"] * weights


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _table(heading: Sequence[str], body: Rows) -> str:
    return markdown_table([heading, *body]) if body else ""


def _draw(results: Results, path: Path) -> None:
    """Our gain over the best peer, for each shape, by token count."""
    value, counts = gain(results), sorted({row.tokens for row in results.rows})
    with figure(path, dpi=130, figsize=(8, 4.5), layout="constrained") as axes:
        for (name, rows), marker in zip(results.shapes.items(), cycle("os^Dv<>P")):
            if points := sorted((row.tokens, ratio) for row in rows if (ratio := value(row))):
                axes.plot(*zip(*points, strict=True), marker=marker, label=name)
        axes.axhline(1, color="black", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, labels=map(str, counts), rotation=45 * (len(counts) > 10))
        axes.set_xlabel("Tokens")
        axes.set_ylabel(f"Best peer's {'memory' if results.unit == 'bytes' else 'time'} / ours")
        axes.set_title(f"{results.device}: {results.measure}, {results.routing} routing")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", ncols=2)
