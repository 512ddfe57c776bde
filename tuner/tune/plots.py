"""The figures of a job's report."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from tuner.config.job import Job
from tuner.errors import printable
from tuner.output import can_plot, code_block, figure
from tuner.targets.base import Result

_LINES = {"default_us": "Default", "us": "Tuned", "layer_us": "MoELayer", "floor_us": "Floor"}


def plots(results: Sequence[Result], job: Job, image: Path) -> list[str]:
    """A Mermaid chart, which survives pasting; and with matplotlib, an image of the times."""
    timed = [result for result in results if result.us]
    if not timed:
        return []
    found = [_chart(timed, job)]
    if can_plot():
        _draw_times(timed, job, image)
        found.append(f"![Microseconds by batch size]({quote(image.name)})")
    return found


def _chart(results: Sequence[Result], job: Job) -> str:
    """The speed-ups. A prediction has none, so its times stand in."""
    if job.source == "predicted":
        values = [round(result.us or 0, 1) for result in results]
        title, axis = "Time of a call", f'"Microseconds" 0 --> {1.05 * max(values):.0f}'
    else:
        values = [round(r.default_us / r.us, 3) if r.us and r.default_us else 1.0 for r in results]
        title = "Speed-up over the default"
        axis = f'"Speed-up" {min(*values, 1) - 0.05:.2f} --> {max(*values, 1) + 0.05:.2f}'
    labels = ", ".join(f'"{result.cell}"' for result in results)
    lines = [
        "xychart-beta",
        f'  title "{title} ({job.source})"',
        f'  x-axis "Batch size" [{labels}]',
        f"  y-axis {axis}",
        f"  bar {values}",
    ]
    return code_block("\n".join(lines), "mermaid")


def _draw_times(results: Sequence[Result], job: Job, path: Path) -> None:
    with figure(path, dpi=110, figsize=(7, 4)) as axes:
        for pass_name in job.passes:
            for column, label in _LINES.items():
                points = [
                    r for r in results if r.cell.pass_name == pass_name and getattr(r, column)
                ]
                if points:
                    times = [getattr(result, column) for result in points]
                    label = "Predicted" if job.source == "predicted" else label
                    name = label if pass_name == "forward" else f"{label}, {pass_name}"
                    style = "k:" if column == "floor_us" else ".-"
                    axes.loglog([result.cell.tokens for result in points], times, style, label=name)
        axes.set(xlabel="Batch size", ylabel=f"Microseconds ({job.source})")
        axes.set_title(printable(job.title), parse_math=False)
        axes.legend()
