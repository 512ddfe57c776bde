"""The server's own kernels that ours can be timed against."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from moe.integrations.serving.backends import source_of
from moe.tables.server_names import VLLM, Server
from moe.tiles.shape import Shape
from tuner.config.job import Job
from tuner.peers.base import NotApplicableError
from tuner.peers.common import is_installed
from tuner.peers.registry import bind_backend, default_backend, vllm_backend
from tuner.targets import TARGETS
from tuner.targets.base import Cell, Target
from tuner.targets.server.backends import as_served
from tuner.timing import Run
from tuner.workload.batches import Batch

_PADDINGS = (1, 64, 128)  # A server pads I to a multiple that its kernel takes.


class Baseline(NamedTuple):
    name: str
    is_default: bool
    job: Job  # the work as this kernel takes it
    bind: Callable[[Batch], Run]  # It is pickled, and called in a worker.


def find_baselines(server: Server, job: Job) -> tuple[list[Baseline], str | None]:
    """The server's default and one other of its kernels; and why the default is missing, if so."""
    if not is_installed(server):
        return [], f"{server.title} is not installed"
    default, found = default_backend(job, server), []
    missing = None if default else f"the tuner does not know {server.title}'s default for this GPU"
    stored = replace(job, shape=replace(job.shape, format=source_of(job.format)[1]))
    others = ("triton", "humming", "marlin") if server is VLLM else ("triton",)
    for name in dict.fromkeys(filter(None, (default, *others))):
        try:
            found.append(
                _baseline(server, name, name == default, job if name == default else stored)
            )
        except ValueError as error:
            missing = f"{name}: {error}" if name == default else missing
    return found[: 1 + (missing is None)], missing


def _baseline(server: Server, name: str, is_default: bool, job: Job) -> Baseline:
    if name != "triton" and server is not VLLM:
        raise NotApplicableError(f"the tuner calls only {server.title}'s Triton kernel")
    refusals = []
    for variant in _variants(server, job):
        try:
            if name == "triton":
                target = TARGETS[server.package](replace(variant, target=server.package))
                return Baseline(name, is_default, target.job, partial(_on_triton, target))
            vllm_backend(name).check(variant)
            return Baseline(name, is_default, variant, partial(bind_backend, name, variant))
        except ValueError as error:
            refusals.append(error)
    raise refusals[-1]


def _variants(server: Server, job: Job) -> Iterator[Job]:
    """The job itself, then with a plain activation and no biases, then also padded."""
    activation = "swiglu" if job.shape.gated else "relu2"
    plain = {**job.layer, "activation": activation, "expert_bias": False}
    grouped = job.format.startswith("int")  # The servers' integer Triton kernel takes no bias.
    for unit, layer in product(_PADDINGS, [plain] if grouped else [job.layer, plain]):
        yield replace(job, layer=layer, shape=_padded(as_served(server, job.shape), unit))


def _padded(shape: Shape, unit: int) -> Shape:
    return replace(shape, intermediate_size=-(-shape.intermediate_size // unit) * unit)


def _on_triton(target: Target, batch: Batch) -> Run:
    """The kernel on the tile that the installed server picks with no folder of the user's."""
    target, cell = target.prepared(), Cell(batch.tokens)
    return target.bind(batch, cell, target.default(cell))
