"""What a report says in words: what was checked, what was not timed, and what failed."""

from collections import Counter
from collections.abc import Iterator

from tuner.bench import ratios
from tuner.bench.results import OURS, Results, Row
from tuner.output import plain_text

_NEVER_TIMED = {
    "time": "FlashInfer's CUTLASS and TRT-LLM kernels, SGLang's kernels and AITER",
    "training": "Transformer Engine, MegaBlocks and ScatterMoE",
}
MEMORY_NOTES = {
    "training": "GiB is the memory kept for the backward pass, beyond inputs and output.",
    "frozen": "MiB is the most that a step holds beyond its inputs and weights.",
    "lora": "MiB is the most that a step holds beyond its inputs, weights and adapters.",
}


def cell_name(row: Row) -> str:
    return f"{row.shape} at T={row.tokens}"


def notes(results: Results) -> Iterator[str]:
    rows = results.rows
    if errors := [reading.error for row in rows for reading in row.readings.values()]:
        yield f"Every output was checked first. The largest relative error was {max(errors):.2g}."
    if equal := [row for row in rows if "moe_invariant" in row.readings]:
        yield (
            f"In {len(equal)} of {len(rows)} cells, moe_invariant gave the same bits for a token "
            f"alone, in its batch, and in a batch of {max(row.tokens for row in rows)}."
        )
    if results.measure in MEMORY_NOTES:
        yield MEMORY_NOTES[results.measure]
    if rates := results.ceilings:
        yield (
            f"The floor rests on rates measured in the run: {rates['tb_per_s']:.2f} TB/s, "
            f"{rates['tflops']:.0f} TFLOP/s in bf16 and {rates['fp8_tflops']:.0f} in fp8."
        )
    if untuned := [row.shape for row in rows if not row.tables]:
        shapes = plain_text(", ".join(dict.fromkeys(untuned)))
        yield f"No tuned table covered {len(untuned)} cells, of {shapes}: moe ran untuned there."
    if wins := Counter(filter(None, (_best_peer(row, results.unit) for row in rows))):
        counts = ", ".join(f"{name} in {count}" for name, count in wins.most_common())
        yield f"Of {wins.total()} cells, the best peer was {counts}."
    for row in rows:
        for name, reason in row.failed.items():
            yield f"**{name} failed** on {plain_text(cell_name(row))}: {plain_text(reason)}"


def not_timed(results: Results) -> Iterator[str]:
    rows = results.rows
    absences = Counter(item for row in rows for item in row.skipped.items())
    for (name, reason), count in sorted(absences.items()):
        yield f"{name} took no part in {count} of {len(rows)} cells: {plain_text(reason)}."
    if results.left_out:
        yield f"Left out by `bench.peers`: {', '.join(results.left_out)}."
    if results.measure in _NEVER_TIMED:
        yield f"`mode=bench` cannot time {_NEVER_TIMED[results.measure]}."


def _best_peer(row: Row, unit: str) -> str | None:
    best = ratios.reading(row, unit, ratios.FASTEST)
    return next((n for n, v in row.values(unit).items() if v == best and n not in OURS), None)
