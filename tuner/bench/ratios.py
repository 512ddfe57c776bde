"""The ratios that a report is made of. Each is a function of a row, and None where undefined."""

from collections.abc import Callable, Iterable
from statistics import geometric_mean

from tuner.bench.results import OURS, Results, Row

Value = Callable[[Row], float | None]

FASTEST = "the best peer"
FLOOR = "the floor"


def reading(row: Row, unit: str, who: str) -> float | None:
    """A contender's value, or the best peer's, or the floor."""
    found = row.values(unit)
    if who == FASTEST:
        return min((found[name] for name in found if name not in OURS), default=None)
    return row.floor_us if who == FLOOR else found.get(who)


def gain(results: Results, over: str = FASTEST, of: str = "moe", unit: str | None = None) -> Value:
    """How many times as much `over` takes as `of`: above 1, `of` is better."""
    unit = unit or results.unit
    return lambda row: _ratio(reading(row, unit, over), reading(row, unit, of))


def baseline_of(results: Results) -> Callable[[Row], Row | None]:
    """A row's named baseline at its token count; for any other quantised shape, that in bf16."""
    rows = {(row.shape, row.tokens): row for row in results.rows}

    def find(row: Row) -> Row | None:
        name = row.baseline or row.shape.removesuffix(row.sizes["format"]) + "bf16"
        return rows.get((name, row.tokens)) if name != row.shape else None

    return find


def gain_over_baseline(results: Results, over: str = "moe") -> Value:
    """How many times as much `over` takes on the baseline as we do on the row's own shape."""
    find, unit = baseline_of(results), results.unit

    def value(row: Row) -> float | None:
        other = find(row)
        return _ratio(reading(other, unit, over), reading(row, unit, "moe")) if other else None

    return value


def comparisons(results: Results) -> dict[tuple[str, str], list[Row]]:
    """The rows that have a baseline, by what differs: ("bf12", "bf16")."""
    find, found = baseline_of(results), dict[tuple[str, str], list[Row]]()
    for row in results.rows:
        if other := find(row):
            shared = other.shape.rpartition("_")[0] + "_"
            key = row.shape.removeprefix(shared), other.shape.removeprefix(shared)
            found.setdefault(key, []).append(row)
    return found


def peers(rows: Iterable[Row]) -> list[str]:
    return sorted({name for row in rows for name in row.readings} - set(OURS))


def defined(rows: Iterable[Row], value: Value) -> list[Row]:
    return [row for row in rows if value(row)]


def mean(rows: Iterable[Row], value: Value) -> float:
    return geometric_mean(filter(None, map(value, rows)))


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None
