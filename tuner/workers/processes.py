"""Worker processes that may crash or hang at no cost but the call that they were making."""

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
from contextlib import asynccontextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tuner.errors import TunerError, one_line


class WorkerError(Exception):
    """A call raised, hung or killed its process."""


def start_server(preload: str) -> None:
    """Start the process that workers are forked from. It imports `preload` in the background."""
    if multiprocessing.get_start_method(allow_none=True) == "loky":
        # joblib's own method, which a new process would be asked to select and does not know.
        multiprocessing.set_start_method("spawn", force=True)
    multiprocessing.set_forkserver_preload([preload])
    multiprocessing.forkserver.ensure_running()


class Worker:
    """A process that calls functions, one at a time. It starts when it is needed, also anew."""

    def __init__(self, log: Path, preload: str, niceness: int = 0) -> None:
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
        except BaseException:  # cancelled: the late answer would be taken for the next call's
            self.stop()
            raise
        if error is not None:
            raise error
        return value

    def stop(self) -> None:
        if self._process is not None:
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
        args = theirs, dict(os.environ), self._log.resolve(), self._niceness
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
    """Lends out workers, to the lowest priority number first."""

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


def _serve(pipe: Connection, environment: dict[str, str], log: Path, niceness: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    os.environ.clear()
    os.environ.update(environment)  # The server's may be older.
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
    """Even if the parent is killed while this process hangs on the GPU."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
