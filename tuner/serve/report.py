"""A comparison of servers as Markdown for a pull request, and as a plot.

Records of earlier releases lack `formats`, `routing` and `cache_bytes_per_token`.
"""

import shlex
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from moe.integrations.serving import NAMES, PLAIN
from tuner.output import code_block, code_span, figure, format_versions, markdown_table, plain_text
from tuner.serve.backends import DEFAULT, is_ours
from tuner.serve.engines import ENGINES
from tuner.serve.results import describe_weights

Record = Mapping[str, Any]
Result = Mapping[str, Any]  # one back end's part of it

_RATE, _TTFT = "output_throughput", "median_ttft_ms"
FIGURES = {  # by their names in the file of `vllm bench serve`
    _RATE: "Output tokens/s",
    "request_throughput": "Requests/s",
    "total_token_throughput": "Total tokens/s",
    **{
        f"{statistic.lower()}_{latency.lower()}_ms": f"{latency} {statistic}, ms"
        for latency in ("TTFT", "TPOT", "ITL")
        for statistic in ("mean", "median", "P99")
    },
}
_SIZES = ("weights_gib", "kv_cache_tokens")
_PLOTTED = (_RATE, _TTFT, "median_tpot_ms", "median_itl_ms")


def timed(result: Result) -> bool:
    return bool(result["runs"]) and "error" not in result


def document(record: Record, plot: str | None = None) -> str:
    engine = ENGINES[record["engine"]]
    results = [result for result in record["results"] if timed(result)]
    parts = [_heading(record)]
    for concurrency in record["concurrencies"]:
        if columns := [result for result in results if _values(result, concurrency, _RATE)]:
            parts.append(_figures(columns, concurrency))
    if results:
        parts.append(
            f"Each figure is the median over the rounds of what `{engine.benchmark}` reported. "
            "Noise is half the range over the rounds, as a share of the median."
        )
        parts += [f"![Throughput and latencies]({plot})"] * bool(plot)
        parts += ["## Servers", _servers(record, results)]
    notes = [note for result in record["results"] for note in _notes(result)]
    if all(result["backend"] != DEFAULT for result in record["results"]):
        notes.append(f"{engine.title}'s default back end was not run, and may be faster than these")
    parts.append("\n".join(f"- {note}" for note in notes))
    parts += ["## Commands", code_block(_commands(record), "sh")]
    return "\n\n".join(parts) + "\n"


def summary(record: Record) -> str:
    """The fastest back end at each concurrency, and the memory that packing freed."""
    results, parts = [result for result in record["results"] if timed(result)], []
    for concurrency in record["concurrencies"]:
        rates = {it["backend"]: _median(it, concurrency, _RATE) for it in results}
        best = max(rates, key=rates.__getitem__)
        others = [name for name in rates if name not in NAMES and name != best]
        gains = "".join(f", {rates[best] / rates[name]:.2f}x {name}" for name in others)
        parts.append(f"{best} {rates[best]:.0f} tokens/s{gains} at concurrency {concurrency}")
    parts += [f"{name} frees {gib:.1f} GiB" for name, gib in _freed(results).items() if gib >= 0.1]
    return "; ".join(parts)


def plot(record: Record, path: Path) -> None:
    results, counts = [it for it in record["results"] if timed(it)], record["concurrencies"]
    width = 0.8 / len(results)
    with figure(path, 120, figsize=(13, 3.6), layout="constrained") as first:
        drawing = first.figure
        first.remove()
        for axes, key in zip(drawing.subplots(1, len(_PLOTTED)), _PLOTTED, strict=True):
            for index, result in enumerate(results):
                spans = [_values(result, count, key) for count in counts]
                middles = [statistics.median(span) for span in spans]
                below = [middle - min(span) for middle, span in zip(middles, spans, strict=True)]
                above = [max(span) - middle for middle, span in zip(middles, spans, strict=True)]
                places = [i - 0.4 + (index + 0.5) * width for i in range(len(counts))]
                axes.bar(places, middles, width, yerr=[below, above], label=result["backend"])
            axes.set_xticks(range(len(counts)), map(str, counts))
            axes.set(xlabel="Requests at once", title=FIGURES[key])
        drawing.axes[0].legend()
        title = f"{Path(record['model']).name} in {record['dtype']} on {record['device']}"
        drawing.suptitle(title, parse_math=False)


def _values(result: Result, concurrency: int, key: str) -> list[float]:
    return [run[key] for run in result["runs"] if run["concurrency"] == concurrency]


def _median(result: Result, concurrency: int, key: str) -> float:
    return statistics.median(_values(result, concurrency, key))


def _heading(record: Record) -> str:
    layers, whole, ranks = record["layers"], record["all_layers"], record["tp"] * record["ep"]
    depth = "All layers" if layers == whole else f"**Cut to {layers} of {whole} layers**,"
    title = ENGINES[record["engine"]].title
    split = f", split over {ranks} GPUs by {'EP' if record['ep'] > 1 else 'TP'}" * (ranks > 1)
    lines = [
        f"# {title} serving {plain_text(record['model'])} on {record['device']}",
        "",
        f"- Command: {code_span(record['command'])}",
        f"- {depth} in {record['dtype']}, with {describe_weights(record)}{split}",
        f"- {record['input_len']} tokens in and {record['output_len']} out; a round sends "
        f"{record['waves']} x the concurrency in requests",
        f"- {format_versions(record['versions'])}",
    ]
    return "\n".join(lines)


def _figures(results: list[Result], concurrency: int) -> str:
    def row(title: str, cell: Callable[[Result], str]) -> list[str]:
        return [title, *map(cell, results)]

    def medians(key: str) -> list[str]:
        return row(FIGURES[key], lambda it: f"{_median(it, concurrency, key):.2f}")

    def against(baseline: Result) -> list[str]:
        rate = _median(baseline, concurrency, _RATE)
        title = f"Output tokens/s over {baseline['backend']}"
        return row(title, lambda it: f"{_median(it, concurrency, _RATE) / rate:.3f}x")

    def noise(key: str, title: str) -> list[str]:
        def cell(result: Result) -> str:
            values = _values(result, concurrency, key)
            share = (max(values) - min(values)) / 2 / statistics.median(values)
            return f"±{share:.1%}" if len(values) > 1 else "unknown"

        return row(f"Noise of {title}", cell)

    rows = [row(f"Concurrency {concurrency}", lambda it: it["backend"]), medians(_RATE)]
    # Plain `moe` is a baseline too, for the back ends after it, which pack or round more.
    baselines = [it for it in results if it["backend"] not in NAMES]
    baselines += [it for it in results[:-1] if it["backend"] == PLAIN]
    rows += [against(it) for it in baselines if len(results) > 1]
    rows += [medians(key) for key in FIGURES if key != _RATE]
    rows += [noise(_RATE, "output tokens/s"), noise(_TTFT, "median TTFT")]
    rows.append(row("Rounds", lambda it: str(len(_values(it, concurrency, _RATE)))))
    return markdown_table(rows, padded=True)


def _freed(results: list[Result]) -> dict[str, float]:
    """How many GiB of each GPU our back ends' weights take less than the default's."""
    sizes = {it["backend"]: it["weights_gib"] for it in results if it["weights_gib"]}
    if DEFAULT not in sizes:
        return {}
    return {name: sizes[DEFAULT] - sizes[name] for name in filter(is_ours, sizes)}


def _servers(record: Record, results: list[Result]) -> str:
    freed, token_bytes = _freed(results), record.get("cache_bytes_per_token")
    rows = [
        ["Back end", "Experts", "Weights, GiB", "Freed, GiB", "KV cache, tokens", "Took turns with"]
    ]
    for result in results:
        name, experts = result["backend"], ", ".join(result["experts"]) or "not logged"
        if formats := result.get("formats"):
            experts += f" in {' and '.join(formats)}"
        saving = f"{freed[name]:.2f}" if name in freed else ""
        if token_bytes and freed.get(name, 0) >= 0.1:
            saving += f" (room for {int(freed[name] * 2**30 / token_bytes):,} tokens)"
        weights, cache = (str(result[key] or "not logged") for key in _SIZES)
        rows.append([name, experts, weights, saving, cache, ", ".join(result["beside"]) or "none"])
    return markdown_table(rows, padded=True)


def _notes(result: Result) -> list[str]:
    name = code_span(result["backend"])
    if "error" in result:
        return [f"{name} **was not timed**: {plain_text(result['error'])}"]
    if not result["runs"]:
        return [f"{name} was not timed yet"]
    files = ", ".join(map(code_span, result["tiles"]))
    notes = [f"{name} read tiles from {files}" if files else f"{name} read no tuned file"]
    notes += [f"{name} logged: **{plain_text(line)}**" for line in result["declined"]]
    notes += [f"{name} logged: {plain_text(line)}" for line in result.get("routing", [])]
    if result["backend"] == DEFAULT and result["experts"] == ["TritonExperts"]:
        notes.append(f"{name} chose Triton here; with FlashInfer installed it may choose otherwise")
    if late := ", ".join(map(code_span, result["late_compiles"])):
        notes.append(f"{name} compiled after its start, in the warm-up or later: {late}")
    return notes


def _commands(record: Record) -> str:
    engine, lines = ENGINES[record["engine"]], []
    for result in record["results"]:
        variables = [f"{name}={shlex.quote(value)}" for name, value in result["variables"].items()]
        serve = shlex.join([*engine.server.command, *result["serve"]])
        bench = shlex.join([*engine.client.command, *result["bench"]])
        lines += [f"# {result['backend']}", " ".join([*variables, serve]), bench]
    return "\n".join(
        [*lines, "# The benchmark runs at each concurrency, with a new seed each round."]
    )
