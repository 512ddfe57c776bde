"""The one plot: our gain over the best peer, for each shape, by token count."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from tuner.bench.results import Results, Row


def draw(results: Results, gain: Callable[[Row], float | None], path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for (name, rows), marker in zip(
        results.shapes.items(), "os^Dv<>P" * len(results.rows), strict=False
    ):
        if points := sorted((row.tokens, value) for row in rows if (value := gain(row))):
            axes.plot(*zip(*points, strict=True), marker=marker, label=name)
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    counts = sorted({row.tokens for row in results.rows})
    axes.set_xticks(counts, labels=map(str, counts), rotation=45 * (len(counts) > 10))
    axes.set_xlabel("Tokens")
    axes.set_ylabel(f"Best peer's {'memory' if results.unit == 'bytes' else 'time'} / ours")
    axes.set_title(f"{results.device}: {results.measure}, {results.routing} routing")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small", ncols=2)
    figure.savefig(path, dpi=130)
