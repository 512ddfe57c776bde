"""Compiles the kernels of dry runs that cannot be pickled, while this process goes on measuring.

Forked workers inherit the listed kernels along with the peers' modules, where each worker of a
`CompilePool` would import vLLM again. They never touch the GPU.
"""

import gc
import multiprocessing
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress

from moe.runtime.compile import build_launcher, listing
from moe.runtime.launch import INTERPRETED
from moe.tiles.gpu import Gpu
from tuner.workers.compile_pool import NICENESS, DryRun
from tuner.workers.processes import worker_count

Wait = Callable[[Hashable | None], None]  # It waits for one dry run's kernels, or all for None.
_Compile = Callable[[], object]  # compiles one kernel, and returns its binary

_inherited: list[_Compile] = []


@contextmanager
def compiling(
    dry_runs: Mapping[Hashable, DryRun], gpu: Gpu, workers: int | None, timeout_s: float
) -> Iterator[Wait]:
    """Start on the kernels that the dry runs launch, in their order.

    This only saves time: whatever fails here fails again, and is reported, in the real call.
    """
    kernels, ends = _distinct_kernels({} if INTERPRETED else dry_runs, gpu)
    if not kernels:
        yield lambda key: None
        return
    workers = workers or worker_count(len(kernels))
    with multiprocessing.get_context("fork").Pool(workers, _start_worker, (kernels,)) as pool:
        pending = {index: pool.apply_async(_compile, (index,)) for index in range(len(kernels))}

        def wait(key: Hashable | None) -> None:
            end = len(kernels) if key is None else ends.get(key, 0)
            for index in [index for index in pending if index < end]:
                pending.pop(index).wait(timeout_s)

        yield wait


def _distinct_kernels(
    dry_runs: Mapping[Hashable, DryRun], gpu: Gpu
) -> tuple[list[_Compile], dict[Hashable, int]]:
    """The kernels, and how many of them it takes to cover each dry run."""
    ends = {}
    with listing(gpu) as kernels:
        for key, dry_run in dry_runs.items():
            with suppress(Exception):
                dry_run()
            ends[key] = len(kernels)
    return list(kernels.values()), ends


def _start_worker(kernels: list[_Compile]) -> None:
    gc.freeze()  # Collecting one of the parent's CUDA objects would call the driver.
    os.nice(NICENESS)
    _inherited[:] = kernels


def _compile(index: int) -> None:
    with suppress(Exception):
        build_launcher(_inherited[index]())
