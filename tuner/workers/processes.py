"""Worker processes. If one crashes or hangs, only the call that it was making is lost."""

import asyncio
import heapq
import itertools
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import threading
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tuner.errors import TunerError, one_line

_MOST_WORKERS = 32  # A container often sees more cores than it may use.


def worker_count(tasks: int = _MOST_WORKERS) -> int:
    """One worker for each core that this process may use, but no more than there are tasks."""
    return max(1, min(tasks, len(os.sched_getaffinity(0)), _MOST_WORKERS))


class WorkerError(Exception):
    """A call raised, hung or killed its process."""


def start_server(preload: str) -> None:
    """Start the process that workers are forked from. It imports `preload` in the background."""
    if multiprocessing.get_start_method(allow_none=True) == "loky":
        # A new process would be told to use joblib's start method, which it does not know.
        multiprocessing.set_start_method("spawn", force=True)
    multiprocessing.set_forkserver_preload([preload])
    multiprocessing.forkserver.ensure_running()


class Worker:
    """A process that calls functions, one at a time. It starts, or restarts, when it is needed.

    One that `has_children` may start processes of its own, which end with it.
    """

    def __init__(
        self, log: Path, preload: str, niceness: int = 0, has_children: bool = False
    ) -> None:
        self._has_children = has_children
        self._log, self._preload, self._niceness = log, preload, niceness
        self._process: Any = None
        self.method = "forkserver"  # or "spawn", which is seconds slower but inherits nothing

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.is_alive()

    async def call(self, function: Callable[..., Any], *args: Any, timeout_s: float | None) -> Any:
        if not self.alive:
            self._start()
        try:
            self._pipe.send((function, args))
            await asyncio.wait_for(self._answered(), timeout_s)
            value, error = self._pipe.recv()
        except asyncio.TimeoutError:
            self.stop()
            raise WorkerError(f"no answer in {timeout_s:g} s") from None
        except (EOFError, OSError):
            self._process.join(1)
            code = self._process.exitcode
            self.stop()
            raise WorkerError(f"its process died with exit code {code}") from None
        except BaseException:  # The call was cancelled. Its late answer would go to the next call.
            self.stop()
            raise
        if error is not None:
            raise error
        return value

    def stop(self) -> None:
        if self._process is not None:
            if self._has_children:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._pipe.close()
            self._process.join(5)  # Its GPU memory is free only once it has gone.
            self._process = None

    def _start(self) -> None:
        self.stop()
        start_server(self._preload)
        self._log.parent.mkdir(parents=True, exist_ok=True)
        context: Any = multiprocessing.get_context(self.method)
        self._pipe, theirs = context.Pipe()
        args = theirs, dict(os.environ), self._log.resolve(), self._niceness, self._has_children
        process = context.Process(target=_serve, args=args, daemon=True)
        process.start()
        self._process = process
        theirs.close()

    async def _answered(self) -> None:
        loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), self._pipe.fileno()
        loop.add_reader(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(descriptor)


class Queue:
    """Lends workers to their callers, the lowest priority number first."""

    def __init__(self, workers: list[Worker]) -> None:
        self._idle = list(reversed(workers))
        self._waiting: list[tuple[float, int, asyncio.Future[Worker]]] = []
        self._tickets = itertools.count()

    @asynccontextmanager
    async def borrow(self, priority: float) -> AsyncIterator[Worker]:
        if self._idle:
            worker = self._idle.pop()
        else:
            turn: asyncio.Future[Worker] = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiting, (priority, next(self._tickets), turn))
            try:
                worker = await turn
            except asyncio.CancelledError:
                if turn.done() and not turn.cancelled():
                    self._give_back(turn.result())
                raise
        try:
            yield worker
        finally:
            self._give_back(worker)

    def _give_back(self, worker: Worker) -> None:
        while self._waiting:
            turn = heapq.heappop(self._waiting)[2]
            if not turn.done():
                turn.set_result(worker)
                return
        self._idle.append(worker)


def _serve(
    pipe: Connection, environment: dict[str, str], log: Path, niceness: int, has_children: bool
) -> None:
    if has_children:
        multiprocessing.current_process().daemon = False
        os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    os.environ.clear()
    os.environ.update(environment)  # The fork server's copy may be out of date.
    os.nice(niceness)
    with log.open("ab") as file:  # A failing compiler prints pages.
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((function(*args), None))
        except TunerError as error:
            pipe.send((None, TunerError(str(error))))
        except Exception as error:
            traceback.print_exc()
            pipe.send((None, WorkerError(one_line(error))))


def _end_with_parent() -> None:
    """Exit when the parent does, even if this process hangs on the GPU."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
