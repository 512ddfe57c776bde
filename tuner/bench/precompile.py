"""Compiles every contender's Triton kernels side by side, into Triton's cache on disk.

Triton hands its compilations to an executor as closures. Forked workers inherit those, along with
the peers' modules, so nothing is pickled or imported twice. They never touch the GPU.
"""

import gc
import multiprocessing
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import triton

from moe.runtime.compile import compile_only
from moe.runtime.launch import INTERPRETED
from moe.tiles.gpu import Gpu
from tuner.job import Job

_MOST_WORKERS = 16  # A container often sees more cores than it may use.
_NICENESS = 10  # The process that measures comes first.

Rehearsals = Mapping[Hashable, Callable[[], object]]
Wait = Callable[[Hashable | None], None]  # for one rehearsal's kernels; for all, given None

_inherited: list[Callable[[], Any]] = []


class _Collector(Executor):
    """Keeps each distinct compilation, and tells Triton that it failed."""

    def __init__(self) -> None:
        self.tasks: list[Callable[[], Any]] = []

    def submit(self, task: Any, /, *args: Any, **options: Any) -> Future[Any]:
        self.tasks.append(task)
        future: Future[Any] = Future()
        future.set_exception(NotImplementedError())
        return future


@contextmanager
def compiling(job: Job, rehearsals: Rehearsals) -> Iterator[Wait]:
    """Start on the kernels that the rehearsals launch, in their order.

    This only saves time: whatever fails here fails again, and is reported, in the real call.
    """
    tasks, ends = _collect(job, {} if INTERPRETED else rehearsals)
    if not tasks:
        yield lambda key: None
        return
    workers = job.workers or min(max(len(os.sched_getaffinity(0)) - 1, 1), _MOST_WORKERS)
    with multiprocessing.get_context("fork").Pool(workers, _start_worker, (tasks,)) as pool:
        pending = {
            index: pool.apply_async(_compile, (index, job.gpu)) for index in range(len(tasks))
        }

        def wait(key: Hashable | None) -> None:
            end = len(tasks) if key is None else ends.get(key, 0)
            for index in [index for index in pending if index < end]:
                pending.pop(index).wait(job.timeout_s)

        yield wait


def _collect(job: Job, rehearsals: Rehearsals) -> tuple[list[Any], dict[Hashable, int]]:
    """The compilations, and how many of them it takes to cover each rehearsal."""
    collector, ends, launch = _Collector(), {}, triton.JITFunction.run
    kernels: list[Any] = []

    def never_launch(kernel: Any, *args: Any, **options: Any) -> Any:
        kernels.append(kernel)
        return launch(kernel, *args, **options | {"warmup": True})

    with (
        compile_only(job.gpu),
        patch.object(triton.JITFunction, "run", never_launch),
        triton.AsyncCompileMode(collector, ignore_errors=True),
    ):
        for key, rehearse in rehearsals.items():
            with suppress(Exception):
                rehearse()
            ends[key] = len(collector.tasks)
        for kernel in kernels:  # Triton 3.8 would remember the failures in place of the binaries.
            kernel.device_caches.pop(triton.runtime.driver.active.get_current_device(), None)
    return collector.tasks, ends


def _start_worker(tasks: list[Callable[[], Any]]) -> None:
    gc.freeze()  # Collecting one of the parent's CUDA objects would call the driver.
    os.nice(_NICENESS)
    _inherited[:] = tasks


def _compile(index: int, gpu: Gpu) -> None:
    with suppress(Exception), compile_only(gpu):
        kernel = _inherited[index]()
        if kernel.metadata.target.backend == "cuda":
            from triton.backends.nvidia.driver import CudaLauncher

            CudaLauncher(kernel.src, kernel.metadata)  # Triton 3.6 runs a C compiler for this.
