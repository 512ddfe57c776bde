"""The processes that jobs work with, and how several jobs share one GPU."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

from tuner.config.job import Job
from tuner.tune import PRELOAD
from tuner.workers.compile_pool import CompilePool, compile_workers
from tuner.workers.processes import Queue, Worker

COMPILING_MULTIPLE = 4  # A compilation may take this many times as long as a run.


class Turns:
    """Any number of processes may check candidates on the GPU, but one that times has it alone."""

    def __init__(self) -> None:
        self._gate, self._idle, self._users = asyncio.Lock(), asyncio.Event(), 0
        self._idle.set()

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[None]:
        async with self._gate:
            self._users += 1
            self._idle.clear()
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._idle.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._gate:
            await self._idle.wait()
            yield


class Rig:
    """One compiling pool, and a measuring worker for each of the jobs that run at a time.

    The workers live on, for a multirun's next job.
    """

    def __init__(self, job: Job, at_once: int = 1) -> None:
        self._compilers = _compilers(job.workers, log_path(job))
        self._compiling = Queue(self._compilers)
        self.measuring = Queue([_measurer(log_path(job), lane) for lane in range(at_once)])
        self.turns = Turns()

    def pool(self, job: Job, rank: int) -> CompilePool:
        """The job's use of the pool. A job of a lower rank goes first."""
        timeout_s = job.timeout_s * COMPILING_MULTIPLE
        shared = self._compiling, rank
        return CompilePool(self._compilers, job.gpu, bool(job.device), timeout_s, shared)


def log_path(job: Job) -> Path:
    return job.out / "logs" / "workers.log"


@cache
def _compilers(count: int | None, log: Path) -> list[Worker]:
    return compile_workers(count, log, PRELOAD)


@cache
def _measurer(log: Path, lane: int) -> Worker:
    return Worker(log, PRELOAD)
