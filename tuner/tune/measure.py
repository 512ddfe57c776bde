"""The timer that measures: it compiles in the pool, then checks and times in one GPU process."""

import asyncio
import math
import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Hashable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from tuner.errors import TunerError
from tuner.targets.base import Cell, Choice, Target
from tuner.timing import Clock
from tuner.tune import session
from tuner.tune.journal import OUT_OF_MEMORY
from tuner.tune.rig import COMPILING_MULTIPLE, Turns
from tuner.tune.search import Request, Trial
from tuner.workers.compile_pool import Built, CompilePool
from tuner.workers.processes import Queue, Worker, WorkerError

UNCHANGED = "the hint does not change the binary"
_SET_UP_S = 600
_MOST_CRASHES = 12  # If this many candidates crash before any works, the fault is not theirs.


async def build(
    pool: CompilePool, target: Target, cell: Cell, choices: Sequence[Choice], priority: float
) -> dict[Choice, Built]:
    """Compile each choice's kernels for the job's GPU."""
    dry_runs = [partial(session.dry_run, target, cell, choice) for choice in choices]
    return dict(zip(choices, await pool.build(dry_runs, priority), strict=True))


class Measurer:
    """A `search.Timer`. After `explore_until`, it times only each search's final round."""

    def __init__(
        self,
        target: Target,
        pool: CompilePool,
        worker: Worker,
        clock: Callable[[], Clock],
        explore_until: float,
        turns: Turns,
    ) -> None:
        self.target, self._pool, self._clock, self._turns = target, pool, clock, turns
        self._queue, self._explore_until = Queue([worker]), explore_until
        self._order = {cell: index for index, cell in enumerate(target.cells())}
        self._opened = False
        self._crashes: float = 0  # the crashes before the first success
        self._inert: set[str] = set()  # the kinds of hints that leave the binary unchanged
        self._faults: dict[Hashable, str] = {}  # how each of the target's suspects failed
        self.seconds: dict[str, float] = defaultdict(float)
        self.cut_short = False  # whether the time ran out on a candidate

    async def open(self) -> None:
        """Allocate the weights, and let the target learn what it must from its server."""
        async with self._queue.borrow(-1) as worker:
            await self._open(worker)

    async def compile_ahead(self) -> None:
        """Keep the pool busy while the GPU is set up and the defaults are timed."""
        builds = []
        for cell, priority in self._order.items():
            if likely := self.target.likely(cell):
                builds.append(build(self._pool, self.target, cell, likely, priority + 0.5))
        await asyncio.gather(*builds)

    async def __call__(self, request: Request) -> Mapping[Choice, Trial]:
        trials = await self._build_and_time(request)
        self.cut_short |= len(trials) < len(request.choices)
        return trials

    async def _build_and_time(self, request: Request) -> dict[Choice, Trial]:
        final, priority = request.is_final, self._order[request.cell]
        trials = {c: Trial(error=UNCHANGED) for c in request.choices if self._is_inert(request, c)}
        choices = [choice for choice in request.choices if choice not in trials]
        anchors = [] if request.anchor is None or not choices else [request.anchor]
        left = None if final or self._explore_until == math.inf else self._left()
        if not choices or left == 0:
            return trials
        try:
            building = build(self._pool, self.target, request.cell, anchors + choices, priority)
            trials |= self._not_worth_timing(request, await asyncio.wait_for(building, left))
        except asyncio.TimeoutError:
            return trials
        if choices := [choice for choice in choices if choice not in trials]:
            async with self._queue.borrow(priority) as worker:
                if final or self._left():
                    trials |= await self._time(worker, request, choices)
        return trials

    def _left(self) -> float:
        return max(self._explore_until - time.monotonic(), 0)

    def _is_inert(self, request: Request, choice: Choice) -> bool:
        return request.kinds.get(choice) in self._inert

    def _not_worth_timing(
        self, request: Request, built: Mapping[Choice, Built]
    ) -> dict[Choice, Trial]:
        trials = {}
        for choice in request.choices:
            if choice in built and built[choice].error:
                trials[choice] = Trial(error=built[choice].error)
            elif choice in request.kinds and built.get(choice) == built[request.anchor]:
                trials[choice] = Trial(error=UNCHANGED)
                self._inert.add(request.kinds[choice])
        return trials

    async def _time(
        self, worker: Worker, request: Request, choices: list[Choice]
    ) -> dict[Choice, Trial]:
        """Time the choices in turns with the anchor. One that fails does not affect the others."""
        runners = list(
            dict.fromkeys([*([] if request.anchor is None else [request.anchor]), *choices])
        )
        final, failed = request.is_final, {}
        loaded: list[Choice] = []
        # Another back end compiles its kernels at its first call, and not in our pool.
        patience = COMPILING_MULTIPLE if request.stage == "backends" else 1
        while pending := [c for c in runners if c not in failed and c not in loaded]:
            suspect = self.target.suspect(pending[0])
            if suspect in self._faults:
                failed[pending[0]] = Trial(error=self._faults[suspect])
                continue
            await self._open(worker)
            try:
                args = request.cell, pending[0], request.stage, not loaded
                error = await self._call(worker, "checking", session.load, *args, patience=patience)
            except WorkerError as crash:
                error, loaded = str(crash), []
                if suspect is not None:  # A hang would cost a timeout at every batch size.
                    self._faults[suspect] = f"at T={request.cell}, {error}"
                self._crashes += 1
                if self._crashes >= _MOST_CRASHES:
                    raise TunerError(f"every candidate fails on this GPU: {error}") from None
            if error is None:
                self._crashes = -math.inf
                loaded.append(pending[0])
            else:
                failed[pending[0]] = Trial(error=error)
        trials = {choice: failed[choice] for choice in choices if choice in failed}
        rest = [choice for choice in choices if choice not in failed]
        if not rest:
            return trials
        try:
            timings, floor_us = await self._call(
                worker, "timing", session.time_laps, request.cell, final
            )
        except WorkerError as crash:
            if len(rest) == 1:
                return trials | {rest[0]: Trial(error=str(crash))}
            for choice in rest:  # One at a time, to find the culprit.
                trials |= await self._time(worker, request, [choice])
            return trials
        if request.anchor is not None and request.anchor not in timings:
            reason = f"its anchor failed: {failed[request.anchor].error}"
            return trials | {choice: Trial(error=reason) for choice in rest}
        anchor_us, anchor_noise = timings.get(request.anchor, (None, 0.0))
        for choice in rest:
            us, noise = timings[choice]
            trials[choice] = Trial(us, noise, anchor_us, anchor_noise, floor_us)
        return trials

    async def _open(self, worker: Worker) -> None:
        if self._opened and worker.alive:
            return
        try:
            async with self._using("setting up"):
                if worker.alive and not await worker.call(session.release, timeout_s=_SET_UP_S):
                    worker.stop()
                args = self.target, self._clock, self.target.preloads and not self._opened
                self.target = await worker.call(session.start, *args, timeout_s=_SET_UP_S)
            async with self._using("timing"):
                await worker.call(session.measure_ceilings, timeout_s=_SET_UP_S)
        except WorkerError as error:
            worker.stop()
            if worker.method != "spawn" and re.search("fork|initialization error", str(error)):
                worker.method = "spawn"  # Some import started CUDA in the fork server.
                return await self._open(worker)
            hint = ": free the GPU, or raise tp or ep" if OUT_OF_MEMORY in str(error) else ""
            raise TunerError(f"cannot set up the work on the GPU ({error}){hint}") from None
        self._opened = True

    async def _call(
        self, worker: Worker, activity: str, function: Any, *args: Any, patience: int = 1
    ) -> Any:
        timeout_s = self.target.job.timeout_s * patience
        async with self._using(activity):
            try:
                return await worker.call(function, *args, timeout_s=timeout_s)
            except WorkerError:
                worker.stop()  # After an illegal access, every later call would fail too.
                raise

    @asynccontextmanager
    async def _using(self, activity: str) -> AsyncIterator[None]:
        async with self._turns.alone() if activity == "timing" else self._turns.shared():
            started = time.monotonic()
            try:
                yield
            finally:
                self.seconds[activity] += time.monotonic() - started
