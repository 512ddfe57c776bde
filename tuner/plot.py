"""A report's plots."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from tuner.job import Job
from tuner.targets.base import Result

_LINES = {"default_us": "Default", "us": "Tuned", "layer_us": "MoELayer", "floor_us": "Floor"}


def sections(results: Sequence[Result], job: Job, image: Path) -> list[str]:
    """A Mermaid chart, which survives pasting; and with matplotlib, an image of the times."""
    timed = [result for result in results if result.us]
    if not timed:
        return []
    found = [_speed_ups(timed, job)]
    if find_spec("matplotlib"):
        _draw_times(timed, job, image)
        found.append(f"![Microseconds by batch size]({image.name})")
    return found


def _speed_ups(results: Sequence[Result], job: Job) -> str:
    ratios = [round(r.default_us / r.us, 3) if r.us and r.default_us else 1.0 for r in results]
    labels = ", ".join(f'"{result.cell}"' for result in results)
    return "\n".join(
        [
            "```mermaid",
            "xychart-beta",
            f'  title "Speed-up over the default ({job.source})"',
            f'  x-axis "Batch size" [{labels}]',
            f'  y-axis "Speed-up" {min(*ratios, 1) - 0.05:.2f} --> {max(*ratios, 1) + 0.05:.2f}',
            f"  bar {ratios}",
            "```",
        ]
    )


def _draw_times(results: Sequence[Result], job: Job, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    for pass_name in job.passes:
        for field, label in _LINES.items():
            points = [r for r in results if r.cell.pass_name == pass_name and getattr(r, field)]
            if points:
                times = [getattr(result, field) for result in points]
                name = label if pass_name == "forward" else f"{label}, {pass_name}"
                style = "k:" if field == "floor_us" else ".-"
                axes.loglog([result.cell.tokens for result in points], times, style, label=name)
    axes.set(xlabel="Batch size", ylabel=f"Microseconds ({job.source})", title=job.title)
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
