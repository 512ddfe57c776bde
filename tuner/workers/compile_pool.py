"""Compiles kernels in a pool of processes with no GPU, into Triton's cache on disk.

Candidates share most of their kernels. So a worker first lists a candidate's kernels without
compiling any, and each distinct kernel then becomes one task.
"""

import asyncio
import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from moe.runtime.compile import build_launcher, listing
from moe.tiles.gpu import Gpu
from tuner.errors import TunerError, one_line
from tuner.workers.processes import Queue, Worker, WorkerError, worker_count

# A dry run makes some Triton launches on meta tensors, so that their kernels can be listed.
DryRun = Callable[[], object]

NICENESS = 10  # The process that measures must not wait for a core.
_PRIORITIES = 2**20  # One job may use this many priorities.
_TENSOR_MEMORY_COLUMNS = 512


class Built(NamedTuple):
    digest: str = ""  # equal for equal machine code
    error: str | None = None  # why it does not build or fit


def compile_workers(count: int | None, log: Path, preload: str) -> list[Worker]:
    """`count` workers, or one for each core."""
    return [Worker(log, preload, NICENESS) for _ in range(count or worker_count())]


class CompilePool:
    """One job's use of the workers. Its dry runs must be picklable.

    If the GPU is `present`, the kernels are also made ready to launch. Jobs that run side by side
    pass as `shared` the one queue of these workers, and their own rank in it.
    """

    def __init__(
        self,
        workers: list[Worker],
        gpu: Gpu,
        present: bool,
        timeout_s: float,
        shared: tuple[Queue, int] | None = None,
    ) -> None:
        self._workers = workers
        self._queue, self._rank = shared or (Queue(workers), 0)
        self._gpu, self._present, self._timeout_s = gpu, present, timeout_s
        self._kernels: dict[str, asyncio.Task[Built]] = {}
        self.seconds = 0.0  # summed over the workers

    @property
    def kernels(self) -> int:
        """How many were compiled or found in the cache."""
        return sum(task.done() and not task.cancelled() for task in self._kernels.values())

    async def preload(self, function: Callable[[], None]) -> None:
        """Call a slow set-up in all workers side by side, with no time limit."""

        async def load() -> None:
            async with self._queue.borrow(-1) as worker:
                with suppress(WorkerError):  # The measuring worker reports it.
                    await worker.call(function, timeout_s=None)

        await asyncio.gather(*(load() for _ in self._workers))

    async def build(self, dry_runs: Sequence[DryRun], priority: float = 0) -> list[Built]:
        """Compile the kernels of each dry run. The lowest priority number goes first."""
        listed = await self._list(dry_runs, priority)
        for dry_run, keys in zip(dry_runs, listed, strict=True):
            for index, key in enumerate(keys if isinstance(keys, list) else ()):
                if key not in self._kernels:
                    work = self._compile(dry_run, index, priority)
                    self._kernels[key] = asyncio.create_task(work)
        return [await self._outcome(keys) for keys in listed]

    async def close(self) -> None:
        for task in self._kernels.values():
            task.cancel()
        await asyncio.gather(*self._kernels.values(), return_exceptions=True)

    async def _outcome(self, keys: list[str] | str) -> Built:
        if isinstance(keys, str):
            return Built(error=keys)
        parts = [await asyncio.shield(self._kernels[key]) for key in keys]
        error = next((part.error for part in parts if part.error), None)
        return Built(" ".join(part.digest for part in parts), error)

    async def _list(self, dry_runs: Sequence[DryRun], priority: float) -> list[list[str] | str]:
        """Each dry run's kernels, or why they cannot be launched."""
        try:
            return await self._call(priority, _list_keys, dry_runs)
        except WorkerError as error:
            if len(dry_runs) == 1:
                return [str(error)]
        return [(await self._list([dry_run], priority))[0] for dry_run in dry_runs]

    async def _compile(self, dry_run: DryRun, index: int, priority: float) -> Built:
        try:
            return await self._call(priority, _compile_kernel, dry_run, index, self._present)
        except WorkerError as error:
            return Built(error=f"compiling: {error}")

    async def _call(self, priority: float, function: Callable[..., Any], *args: Any) -> Any:
        async with self._queue.borrow(self._rank * _PRIORITIES + priority) as worker:
            started = time.monotonic()
            try:
                return await worker.call(function, self._gpu, *args, timeout_s=self._timeout_s)
            finally:
                self.seconds += time.monotonic() - started


# The rest runs in the workers.


def _list_keys(gpu: Gpu, dry_runs: Sequence[DryRun]) -> list[list[str] | str]:
    listed: list[list[str] | str] = []
    for dry_run in dry_runs:
        try:
            listed.append(list(_kernels(gpu, dry_run)))
        except TunerError:
            raise
        except Exception as error:
            listed.append(one_line(error))
    return listed


def _compile_kernel(gpu: Gpu, dry_run: DryRun, index: int, present: bool) -> Built:
    kernel = list(_kernels(gpu, dry_run).values())[index]()
    if kernel.metadata.shared > gpu.shared_memory:
        needed = f"{kernel.metadata.shared} bytes of shared memory"
        return Built(error=f"it needs {needed}, and {gpu.name} has {gpu.shared_memory}")
    if (getattr(kernel.metadata, "tmem_size", 0) or 0) > _TENSOR_MEMORY_COLUMNS:
        return Built(error=f"it needs {kernel.metadata.tmem_size} columns of tensor memory")
    if present:
        build_launcher(kernel)
    return Built(hashlib.sha256(kernel.kernel).hexdigest()[:12])


def _kernels(gpu: Gpu, dry_run: DryRun) -> dict[str, Callable[[], Any]]:
    with listing(gpu) as kernels:
        dry_run()
    return kernels
