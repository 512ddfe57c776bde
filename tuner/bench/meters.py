"""The meters. Each takes a contender's run, and returns a function that gives one reading."""

import time
from collections.abc import Callable
from functools import cache

import torch

from tuner.bench.contenders.base import BenchProblem
from tuner.timing import GraphClock, Lap, Run

Meter = Callable[[BenchProblem, Run], Lap]

HOST_CALLS = 32  # So few calls never fill the launch queue.
STEPS_IN_A_RUN = 8
_HEAD_START_CYCLES = 2_000_000


@cache
def _clock() -> GraphClock:
    return GraphClock()


def graph_time(problem: BenchProblem, run: Run) -> Lap:
    calls = len(problem.batch.calls)
    run(calls - 1)  # Nothing may compile or load during a capture.
    return _clock().record(run, calls)


def host_time(problem: BenchProblem, run: Run) -> Lap:
    """How long an eager call keeps Python busy."""
    calls = len(problem.batch.calls)

    def lap() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for index in range(HOST_CALLS):
            run(index % calls)
        return (time.perf_counter() - start) * 1e6 / HOST_CALLS

    return lap


def step_time(problem: BenchProblem, run: Run) -> Lap:
    """Forward plus backward, eagerly: a peer that waits for the host cannot be captured."""
    calls = len(problem.batch.calls)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def lap() -> float:
        torch.cuda._sleep(_HEAD_START_CYCLES)  # In training the host runs ahead of the GPU.
        start.record()
        for index in range(calls):
            problem.step(run, index)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / calls

    return lap


def wall_time(problem: BenchProblem, run: Run) -> Lap:
    """A run of steps from an idle GPU to an idle GPU, so that the host counts."""
    calls = len(problem.batch.calls)

    def lap() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for index in range(STEPS_IN_A_RUN):
            problem.step(run, index % calls)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / STEPS_IN_A_RUN

    return lap


def step_memory(problem: BenchProblem, run: Run) -> Lap:
    """The most that forward plus backward holds at once, output and gradients included."""
    return peak_memory(problem, lambda index: problem.step(run, index))


def peak_memory(problem: BenchProblem, run: Run) -> Lap:
    """The most that a call holds at once, its output included."""

    def lap() -> float:
        torch.cuda.reset_peak_memory_stats()
        before = _requested("current")
        run(0)
        return _requested("peak") - before

    return lap


def kept_memory(problem: BenchProblem, run: Run) -> Lap:
    """What the forward pass leaves behind for the backward pass, beyond inputs and output."""

    def lap() -> float:
        before = _requested("current")
        out = run(0)
        return _requested("current") - before - out.nbytes

    return lap


def _requested(which: str) -> int:
    """Count the requested bytes, since the allocator's blocks depend on what ran before."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]
