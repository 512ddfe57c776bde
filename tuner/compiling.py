"""Compiles candidates in a pool of processes with no GPU, into Triton's cache on disk.

Candidates share most of their kernels. So a worker first lists a candidate's kernels without
compiling any, and each distinct kernel then becomes one task.
"""

import asyncio
import hashlib
import importlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from unittest.mock import patch

from triton.runtime.jit import JITFunction

from moe.runtime.compile import compile_only
from tuner.errors import TunerError, one_line
from tuner.processes import Queue, Worker, WorkerError
from tuner.targets.base import Cell, Choice, Target
from tuner.targets.moe import resolve

_TIMEOUT_MULTIPLE = 4  # A compilation may take this many times as long as a run.
_TENSOR_MEMORY_COLUMNS = 512


class Built(NamedTuple):
    digest: str = ""  # equal for equal machine code
    error: str | None = None  # why it does not build or fit


class Compiler:
    """One job's use of the pool."""

    def __init__(self, workers: list[Worker]) -> None:
        self._workers, self._queue = workers, Queue(workers)
        self._kernels: dict[str, asyncio.Task[Built]] = {}
        self.seconds = 0.0  # summed over the workers

    @property
    def kernels(self) -> int:
        """How many were compiled or found in the cache."""
        return sum(task.done() and not task.cancelled() for task in self._kernels.values())

    async def preload(self, modules: Sequence[str]) -> None:
        async def load() -> None:
            async with self._queue.borrow(-1) as worker:
                with suppress(WorkerError):  # The measuring worker reports it.
                    await worker.call(import_modules, modules, timeout_s=None)

        await asyncio.gather(*(load() for _ in self._workers))

    async def build(
        self, target: Target, cell: Cell, choices: Sequence[Choice], priority: float
    ) -> dict[Choice, Built]:
        listed = await self._list(target, cell, choices, priority)
        for choice, keys in listed.items():
            for index, key in enumerate(keys if isinstance(keys, list) else ()):
                if key not in self._kernels:
                    work = self._compile(target, cell, choice, index, priority)
                    self._kernels[key] = asyncio.create_task(work)
        built = {}
        for choice, keys in listed.items():
            if isinstance(keys, str):
                built[choice] = Built(error=keys)
            else:
                parts = [await asyncio.shield(self._kernels[key]) for key in keys]
                error = next((part.error for part in parts if part.error), None)
                built[choice] = Built(" ".join(part.digest for part in parts), error)
        return built

    async def close(self) -> None:
        for task in self._kernels.values():
            task.cancel()
        await asyncio.gather(*self._kernels.values(), return_exceptions=True)

    async def _list(
        self, target: Target, cell: Cell, choices: Sequence[Choice], priority: float
    ) -> dict[Choice, list[str] | str]:
        """Each choice's kernels, or why they cannot be launched."""
        try:
            return await self._call(priority, _list_kernels, target, cell, choices)
        except WorkerError as error:
            if len(choices) == 1:
                return {choices[0]: str(error)}
        return {c: (await self._list(target, cell, [c], priority))[c] for c in choices}

    async def _compile(
        self, target: Target, cell: Cell, choice: Choice, index: int, priority: float
    ) -> Built:
        try:
            return await self._call(priority, _compile_kernel, target, cell, choice, index)
        except WorkerError as error:
            return Built(error=f"compiling: {error}")

    async def _call(self, priority: float, function: Any, target: Target, *args: Any) -> Any:
        async with self._queue.borrow(priority) as worker:
            started, timeout_s = time.monotonic(), target.job.timeout_s * _TIMEOUT_MULTIPLE
            try:
                return await worker.call(function, target, *args, timeout_s=timeout_s)
            finally:
                self.seconds += time.monotonic() - started


# The rest runs in the workers.

_twins: dict[Any, Any] = {}  # workloads on the meta device


def import_modules(modules: Sequence[str]) -> None:
    for name in modules:
        importlib.import_module(name)


def _list_kernels(
    target: Target, cell: Cell, choices: Sequence[Choice]
) -> dict[Choice, list[str] | str]:
    listed: dict[Choice, list[str] | str] = {}
    for choice in choices:
        try:
            listed[choice] = [key for key, _ in _launches(target, cell, choice)]
        except TunerError:
            raise
        except Exception as error:
            listed[choice] = one_line(error)
    return listed


def _compile_kernel(target: Target, cell: Cell, choice: Choice, index: int) -> Built:
    gpu, kernel = target.job.gpu, _launches(target, cell, choice, index)[index][1]
    if kernel.metadata.shared > gpu.shared_memory:
        needed = f"{kernel.metadata.shared} bytes of shared memory"
        return Built(error=f"it needs {needed}, and {gpu.name} has {gpu.shared_memory}")
    if (getattr(kernel.metadata, "tmem_size", 0) or 0) > _TENSOR_MEMORY_COLUMNS:
        return Built(error=f"it needs {kernel.metadata.tmem_size} columns of tensor memory")
    if target.job.device and not gpu.is_amd:
        with suppress(Exception):  # Triton 3.6 would run a C compiler at the first launch.
            from triton.backends.nvidia.driver import CudaLauncher

            CudaLauncher(kernel.src, kernel.metadata)
    return Built(hashlib.sha256(kernel.kernel).hexdigest()[:12])


def _launches(
    target: Target, cell: Cell, choice: Choice, wanted: int | None = None
) -> list[tuple[str, Any]]:
    """A key for each launch of the choice, and the binary of number `wanted`."""
    job = target.job
    twin = job.shape, job.activation, job.gpu, job.layer.get("expert_bias")
    if twin not in _twins:
        _twins[twin] = job.workload("meta")
    target, choice = resolve(target, cell, choice)
    with compile_only(job.gpu), _intercepted(wanted) as launches:
        target.compile(_twins[twin].batch(cell.tokens), cell, choice)
    return launches


@contextmanager
def _intercepted(wanted: int | None) -> Iterator[list[tuple[str, Any]]]:
    """Triton's public hook cannot serialise the kernels' constants, so this patches its JIT."""
    launches: list[tuple[str, Any]] = []
    run, do_compile = JITFunction.run, JITFunction._do_compile

    def never_launch(function: Any, *args: Any, **options: Any) -> Any:
        return run(function, *args, **options | {"warmup": True})

    def compile_wanted(function: Any, key: str, signature: Any, device: Any, *args: Any) -> None:
        kernel = None
        if len(launches) == wanted:
            kernel = do_compile(function, key, signature, device, *args)
            del function.device_caches[device][0][key]  # A remembered kernel would go unlisted.
        name = f"{function.__module__} {function.__name__} {key}"
        launches.append((hashlib.sha256(name.encode()).hexdigest(), kernel))

    with patch.multiple(JITFunction, run=never_launch, _do_compile=compile_wanted):
        yield launches
