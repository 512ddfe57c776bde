"""What a peer is: another project's kernels for the same experts."""

from collections.abc import Callable, Collection
from importlib.util import find_spec
from typing import NamedTuple, TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tuner.config.job import Job
from tuner.timing import Run
from tuner.workload.batches import Batch, Call

Entries = dict[str, Run]  # Ways of doing the work, by label. The likely best comes first.
_Layout = TypeVar("_Layout")

_converted: WeakIdKeyDictionary = WeakIdKeyDictionary()


class NotApplicableError(ValueError):
    """A peer is not installed, or has no path for the work."""


class Peer(NamedTuple):
    """Both functions raise `NotApplicableError`. `check` does so without loading the peer."""

    check: Callable[[Job], None]
    entries: Callable[[Job, Batch], Entries]
    backend: str | None = None  # vLLM's name for it, if vLLM can run it
    warms: bool = True  # whether a first run in another process fills a cache that later runs use


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotApplicableError(reason)


def require_package(package: str, title: str) -> None:
    require(find_spec(package) is not None, f"{title} is not installed")


def require_layer(
    job: Job, formats: Collection[str], activations: Collection[str], bias: bool = False
) -> None:
    require(job.format in formats, f"it is timed in {', '.join(formats)}")
    require(job.activation in activations, f"it is timed with {', '.join(activations)}")
    require(bias or not job.layer.get("expert_bias"), "it is timed without expert biases")


def converted(batch: Batch, convert: Callable[[Call], _Layout]) -> list[_Layout]:
    """Each call's weights in a peer's layout, which is made once and lives as long as they do."""
    found = []
    for call in batch.calls:
        layouts = _converted.setdefault(call.gate_up, {})
        if convert not in layouts:
            layouts[convert] = convert(call)
        found.append(layouts[convert])
    return found


def interleave(rows: Tensor) -> Tensor:
    """Reorder [E, 2I, ...] from the gate's rows first to gate and up rows that alternate."""
    return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()
