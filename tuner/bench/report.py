"""A measure's results as Markdown. Nothing here needs a GPU."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean

from moe.tables.files import write_atomically
from tuner.bench.results import OURS, Results, Row
from tuner.output import Rows, can_plot, figure, format_versions, markdown_table

Value = Callable[[Row], float | None]

FASTEST = "the best peer"
_TITLES = {
    "time": "The experts' forward pass",
    "layer": "The whole layer, router included",
    "memory": "Peak extra memory in a call",
    "host": "Host time of an eager call",
    "training": "Forward plus backward",
}
_UNITS = {"us": ("us", 1), "bytes": ("MiB", 2**20)}


def write_report(results: Results, path: Path) -> str:
    """Write the Markdown and the plot beside the JSON file at `path`; return the Markdown."""
    text = markdown(results)
    if not can_plot():
        text += "\nThere is no plot, since matplotlib is not installed.\n"
    elif _defined(results.rows, gain(results)):
        _draw(results, path.with_suffix(".png"))
        text += f"\n![{_TITLES[results.measure]}]({path.with_suffix('.png').name})\n"
    write_atomically(path.with_suffix(".md"), text)
    return f"{text}\nWritten to {path.with_suffix('.md')}, from {path.name}"


def gain(results: Results, over: str = FASTEST, of: str = "moe") -> Value:
    """How many times as much `over` takes as `of`: above 1, `of` is better."""

    def value(row: Row) -> float | None:
        found = row.values(results.unit)
        if peers := [found[name] for name in found if name not in OURS]:
            found[FASTEST] = min(peers)
        if row.floor_us:
            found["the floor"] = row.floor_us
        return found[over] / found[of] if found.get(over) and found.get(of) else None

    return value


def headline(results: Results) -> str:
    value = gain(results)
    if not (rows := _defined(results.rows, value)):
        return f"{results.measure}: no peer to compare with"
    worst = min(rows, key=lambda row: value(row) or 0)
    return (
        f"{results.measure}: {_mean(rows, value):.2f}x over {FASTEST} (geometric mean of "
        f"{len(rows)} cells), at worst {value(worst):.2f}x ({_cell(worst)})"
    )


def progress(results: Results, row: Row) -> str:
    unit, scale = _UNITS[results.unit]
    found = [f"{name} {value / scale:.1f}" for name, value in row.values(results.unit).items()]
    failed = "".join(f"\n    {name} failed: {reason}" for name, reason in row.failed.items())
    return f"{results.measure}, {_cell(row)}: {', '.join(found)} {unit}{failed}"


def markdown(results: Results) -> str:
    versions = format_versions(results.versions)
    parts = [
        f"# {_TITLES[results.measure]}",
        f"Measured on {results.device}, with {results.routing} routing; {versions}.",
        f"```sh\n{results.command}\n```",
        headline(results) + ". Above 1, moe is better.",
        *_summaries(results),
        "## Every cell",
        _details(results),
        "\n".join(f"- {note}" for note in _notes(results)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _summaries(results: Results) -> Iterator[str]:
    rows = results.rows
    lines = {f"moe over {name}": gain(results, name) for name in (FASTEST, *_peers(rows))}
    lines[f"moe_untuned over {FASTEST}"] = gain(results, of="moe_untuned")
    lines["moe over moe_untuned"] = gain(results, "moe_untuned")
    lines["the floor's share of moe's time"] = gain(results, "the floor")
    yield _by_tokens("Geometric mean", {name: (rows, value) for name, value in lines.items()})
    for title, value in (
        (f"Over {FASTEST}", gain(results)),
        ("Over our bf16", _over_bf16(results)),
    ):
        yield _by_tokens(title, {name: (part, value) for name, part in results.shapes.items()})


def _over_bf16(results: Results) -> Value:
    """A quantised shape against the same one in bf16."""

    def ours(row: Row) -> float | None:
        return row.values(results.unit).get("moe")

    def key(row: Row) -> tuple[str, int]:
        return row.shape.removesuffix(row.sizes["format"]), row.tokens

    plain = {key(row): ours(row) for row in results.rows if row.sizes["format"] == "bf16"}

    def value(row: Row) -> float | None:
        theirs, mine = plain.get(key(row)), ours(row)
        return theirs / mine if theirs and mine and row.sizes["format"] != "bf16" else None

    return value


def _by_tokens(title: str, lines: dict[str, tuple[list[Row], Value]]) -> str:
    """Geometric means by token count. Lines with no value are left out."""
    defined = {name: _defined(rows, value) for name, (rows, value) in lines.items()}
    counts = sorted({row.tokens for rows in defined.values() for row in rows})
    body = []
    for name, rows in defined.items():
        groups = [[row for row in rows if row.tokens == count] for count in counts] + [rows]
        means = [f"{_mean(group, lines[name][1]):.2f}" if group else "" for group in groups]
        body += [[name, *means]] if rows else []
    return _table([f"{title}, by tokens", *map(str, counts), "All"], body)


def _details(results: Results) -> str:
    unit, scale = _UNITS[results.unit]
    names = [name for name in OURS if any(name in row.readings for row in results.rows)]
    names += _peers(results.rows)
    floor = any(row.floor_us for row in results.rows)

    def entry(row: Row, name: str) -> str:
        if name not in row.readings:
            return "failed" if name in row.failed else ""
        reading = row.readings[name]
        text = f"{row.values(results.unit)[name] / scale:.1f}"
        if results.measure == "training" and reading.us and reading.bytes is not None:
            text += (
                f" ({_flop(row) / reading.us / 1e6:.0f} TFLOP/s, {reading.bytes / 2**30:.3f} GiB)"
            )
        return text

    body = [
        [row.shape, str(row.tokens), *[f"{row.floor_us or 0:.1f}"] * floor]
        + [entry(row, name) for name in names]
        + [f"{max((reading.noise for reading in row.readings.values()), default=0):.1%}"]
        for row in results.rows
    ]
    return _table([f"Shape ({unit})", "Tokens", *["Floor"] * floor, *names, "Noise"], body)


def _flop(row: Row) -> float:
    """Forward plus backward is three products for each weight."""
    sizes = row.sizes
    weights = sizes["hidden_size"] * sizes["intermediate_size"] * (2 + sizes["gated"])
    return 6 * row.tokens * sizes["top_k"] * weights


def _notes(results: Results) -> Iterator[str]:
    rows = results.rows
    if errors := [reading.error for row in rows for reading in row.readings.values()]:
        yield f"Every output was checked first. The largest relative error was {max(errors):.2g}."
    if results.measure == "training":
        yield "GiB is the memory kept for the backward pass, beyond inputs and output."
    if rates := results.ceilings:
        yield (
            f"The floor rests on rates measured in the run: {rates['tb_per_s']:.2f} TB/s, "
            f"{rates['tflops']:.0f} TFLOP/s in bf16 and {rates['fp8_tflops']:.0f} in fp8."
        )
    if untuned := [row.shape for row in rows if not row.tables]:
        shapes = ", ".join(dict.fromkeys(untuned))
        yield f"No tuned table covered {len(untuned)} cells, of {shapes}: moe ran untuned there."
    for name, reason in dict.fromkeys(item for row in rows for item in row.skipped.items()):
        count = sum(row.skipped.get(name) == reason for row in rows)
        yield f"{name} sat out {count} of {len(rows)} cells: {reason}."
    for row in rows:
        for name, reason in row.failed.items():
            yield f"**{name} failed** on {_cell(row)}: {reason}"


def _peers(rows: Iterable[Row]) -> list[str]:
    return sorted({name for row in rows for name in row.readings} - set(OURS))


def _defined(rows: Iterable[Row], value: Value) -> list[Row]:
    return [row for row in rows if value(row)]


def _mean(rows: Iterable[Row], value: Value) -> float:
    return geometric_mean(filter(None, map(value, rows)))


def _cell(row: Row) -> str:
    return f"{row.shape} at T={row.tokens}"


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
