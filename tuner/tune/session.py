"""The workers' side of tuning: dry runs in the compile pool; checks and timing on the GPU."""

from collections.abc import Callable
from typing import Any

import torch
from triton.errors import TritonError

from moe.kernels.hopper import HopperUnavailableError
from tuner.errors import one_line
from tuner.targets.base import Cell, Choice, Target, UnavailableError
from tuner.targets.moe import resolve
from tuner.timing import ROUNDS, Ceilings, Clock, Lap, Timing, take_turns
from tuner.tune.journal import OUT_OF_MEMORY
from tuner.workload.batches import Workload

_TRIAL_ROUNDS = 3
_LEFT_OVER_BYTES = 2**32

_meta_workloads: dict[Any, Workload] = {}


def dry_run(target: Target, cell: Cell, choice: Choice) -> None:
    """Make the choice's launches on meta tensors."""
    target, choice = resolve(target, cell, choice)
    job = target.job
    key = job.shape, job.activation, job.gpu, job.layer.get("expert_bias")
    if key not in _meta_workloads:
        _meta_workloads[key] = job.workload("meta")
    target.compile(_meta_workloads[key].batch(cell.tokens), cell, choice)


class _Session:
    def __init__(self, target: Target, clock: Callable[[], Clock]) -> None:
        self.target, self.clock = target, clock()
        self.rates = Ceilings.datasheet(target.job.gpu).rates(target.job.format)
        self.workload = target.job.workload()
        self._workloads = {target.job.shape: self.workload}
        self.laps: dict[Choice, Lap] = {}

    def workload_of(self, target: Target) -> Workload:
        """A rival may take its weights in another format. It sees the same tokens and routings."""
        if target.job.shape not in self._workloads:
            self._workloads[target.job.shape] = target.job.workload()
        return self._workloads[target.job.shape]


_sessions: list[_Session] = []  # This holds only the current job's session.


def release() -> bool:
    """Free the last job's memory, and return whether no cache holds on to it."""
    _sessions.clear()
    if not torch.cuda.is_initialized():
        return True
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated() < _LEFT_OVER_BYTES


def start(target: Target, clock: Callable[[], Clock], prepare: bool) -> Target:
    """Allocate the job's weights. Returns the target, which `prepare` lets ask its server."""
    if (device := torch.device(target.job.device or "cpu")).type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(1)  # The cores are busy compiling.
    target.preload()  # A restarted worker would do it within a candidate's timeout.
    _sessions.append(_Session(target.prepared() if prepare else target, clock))
    _finish()
    return _sessions[0].target


def measure_ceilings() -> None:
    """Measure the GPU's bandwidth and matrix rate. No other job may use the GPU meanwhile."""
    (session,) = _sessions
    session.rates = session.clock.ceilings().rates(session.target.job.format)


def load(cell: Cell, choice: Choice, stage: str, first: bool) -> str | None:
    """Check a choice and capture its graph, or return why not. A fatal error is raised."""
    (session,) = _sessions
    if first:
        session.laps.clear()
    target, resolved = resolve(session.target, cell, choice)
    try:
        routing = "skewed" if stage == "skewed" else None
        batch = session.workload_of(target).batch(cell.tokens, routing)
        run = target.bind(batch, cell, resolved)
        error = target.error(batch, cell, run)
        if not error < batch.tolerance:
            return f"wrong output: its relative error is {error:.3g}"
        # Another call's results now lie in the freed memory, so the next choice cannot pass the
        # check by writing nothing.
        run(len(batch.calls) - 1)
    except torch.OutOfMemoryError:
        return OUT_OF_MEMORY
    except UnavailableError as reason:
        return str(reason)
    except (TritonError, HopperUnavailableError) as refusal:  # It was never launched.
        return one_line(refusal)
    finally:
        _finish()
    calls = len(batch.calls) // (2 if stage in ("trial", "hint") else 1)
    session.laps[choice] = session.clock.record(run, calls)
    return None


def time_laps(cell: Cell, final: bool) -> tuple[dict[Choice, Timing], float | None]:
    """The times of the loaded choices, and in the final round the least possible time."""
    (session,) = _sessions
    timings = take_turns(session.laps, ROUNDS if final else _TRIAL_ROUNDS)
    session.laps.clear()
    if not final or cell.pass_name != "forward":
        return timings, None
    return timings, session.workload.batch(cell.tokens).floor_us(*session.rates)


def _finish() -> None:
    """Leave the GPU idle, since another job may be next to time on it."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
