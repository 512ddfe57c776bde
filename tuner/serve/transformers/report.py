"""The results as Markdown, which is also what the console shows."""

from collections.abc import Callable, Mapping
from typing import Any

from tuner.output import code_span, format_versions, markdown_table, plain_text
from tuner.serve.results import describe_weights

Figures = Mapping[str, Any]  # one contender's results at one concurrency, as in the JSON file

_TITLES = {"default": "transformers", "untuned": "moe, untuned", "tuned": "moe, tuned"}
_RATES = {
    "requests_per_s": "Requests/s",
    "output_tokens_per_s": "Output tokens/s",
    "total_tokens_per_s": "Total tokens/s",
}
_LATENCIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "itl_ms": "ITL"}
_STATISTICS = {"mean": "mean", "median": "median", "p99": "P99"}
_DECODING = {
    "graphs": "from a CUDA graph",
    "inductor": "under torch.compile (reduce-overhead)",
    "none": "eagerly",
}


def document(record: Mapping[str, Any]) -> str:
    concurrencies = dict.fromkeys(result["concurrency"] for result in record["results"])
    tables = (table(record["results"], concurrency) for concurrency in concurrencies)
    return "\n\n".join([heading(record), *tables]) + "\n"


def heading(record: Mapping[str, Any]) -> str:
    versions = format_versions(record["versions"])
    weights = describe_weights(record)
    lines = [
        f"# Serving {plain_text(record['model'])} on {record['device']}",
        "",
        f"- Command: {code_span(record['command'])}",
        f"- {record['layers']} layers in {record['dtype']} with {weights}; {versions}",
        f"- {record['input_len']} tokens in and {record['output_len']} out, {record['rounds']} "
        f"timed batches; every contender decodes {_DECODING[record['compile']]}",
        *(f"- {note}" for note in record["notes"]),
    ]
    return "\n".join(lines)


def table(results: list[Figures], concurrency: int) -> str:
    columns = [result for result in results if result["concurrency"] == concurrency]

    def row(title: str, cell: Callable[[Figures], str]) -> list[str]:
        return [title, *(result.get("error") or cell(result) for result in columns)]

    def figures(title: str, key: str, statistic: str | None = None) -> list[str]:
        return row(title, lambda r: f"{r[key][statistic] if statistic else r[key]:.2f}")

    rows = [[f"Concurrency {concurrency}", *(_TITLES[r["contender"]] for r in columns)]]
    rows += [figures(title, key) for key, title in _RATES.items()]
    for key, title in _LATENCIES.items():
        rows += [figures(f"{title} {name}, ms", key, s) for s, name in _STATISTICS.items()]
    if any("speed_up" in result for result in columns):
        rows.append(row("Output tokens/s against transformers", lambda r: f"{r['speed_up']:.2f}x"))
        rows.append(row("First tokens equal to transformers'", lambda r: f"{r['agreement']:.0%}"))
    return markdown_table(rows, padded=True)


def summary(results: list[Figures]) -> str:
    """The last contender's result at each concurrency."""
    last = {result["concurrency"]: result for result in results}
    return ", ".join(f"{_brief(result)} at concurrency {n}" for n, result in last.items())


def _brief(result: Figures) -> str:
    if "error" in result:
        return result["error"]
    gain = f" ({result['speed_up']:.2f}x transformers)" if "speed_up" in result else ""
    return f"{result['output_tokens_per_s']:.0f} tokens/s{gain}"
