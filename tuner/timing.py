"""Times CUDA graphs against each other, and measures the rates that this GPU really reaches.

A lap is one timed replay of a contender's calls. The contenders take their laps in turns.
"""

import gc
import statistics
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from moe.formats.registry import get_format
from moe.tiles.gpu import Gpu

Run = Callable[[int], Any]  # makes call number i of a batch
Lap = Callable[[], float]  # makes all the calls once; returns microseconds a call
_Name = TypeVar("_Name", bound=Hashable)

ROUNDS = 9
_LEAST_NOISE = 0.0025  # A few laps can agree by chance; no two runs agree better than this.
_LAUNCH_CYCLES = 100_000


class Timing(NamedTuple):
    us: float  # the median lap
    noise: float  # half the laps' interquartile range, as a share of `us`


class Ceilings(NamedTuple):
    tb_per_s: float
    tflops: float  # bf16
    fp8_tflops: float

    def rates(self, format: str) -> tuple[float, float]:
        """The bandwidth and the matrix rate that limit a pass in this format."""
        fp8 = get_format(format).fp8 is not None
        return self.tb_per_s, self.fp8_tflops if fp8 else self.tflops

    @staticmethod
    def datasheet(gpu: Gpu) -> "Ceilings":
        return Ceilings(gpu.tb_per_s, gpu.tflops, gpu.tflops * (1 + gpu.has_fp8))


class Clock(Protocol):
    def record(self, run: Run, calls: int) -> Lap:
        """A lap of `run(0)` to `run(calls - 1)`. `run` has been called before."""

    def ceilings(self) -> Ceilings: ...


def capture_graph(work: Callable[[], Any], stream: Any, pool: Any = None) -> tuple[Any, Any]:
    """A CUDA graph of `work`, and the value that each replay refills. Capturing runs no kernel.

    Unlike `torch.cuda.graph`, this neither collects garbage nor empties the allocator.
    """
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    torch.cuda.synchronize()
    gc.disable()  # Freeing another graph would invalidate the capture.
    try:
        with torch.cuda.stream(stream):
            graph.capture_begin(pool=pool)
            try:
                return graph, work()
            finally:
                graph.capture_end()
    finally:
        if collecting:
            gc.enable()


class GraphClock:
    """Times CUDA graphs on the current device, each lap from an emptied cache.

    The graphs share one memory pool, so an output is valid only until another graph runs.
    """

    def __init__(self) -> None:
        self._gpu = Gpu.of(torch.device("cuda"))
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._filler = torch.zeros(2 * self._gpu.cache_bytes // 4, device="cuda")
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._filler.sum()
        # A memory pool is freed with its last graph, so this graph keeps it alive.
        self._keeper = self._capture(lambda _: self._filler.sum(), 1)

    def record(self, run: Run, calls: int) -> Lap:
        return partial(self._lap, self._capture(run, calls), calls, run)

    def ceilings(self) -> Ceilings:
        return _measure_ceilings(self._gpu)

    def _capture(self, run: Run, calls: int) -> Any:
        def all_calls() -> None:
            for call in range(calls):
                run(call)

        return capture_graph(all_calls, self._stream, self._pool)[0]

    def _lap(self, graph: Any, calls: int, run: Run) -> float:
        """Replay once. `run` is passed only to keep its tensors alive for the graph."""
        self._filler.sum()  # Reading evicts the weights, and leaves nothing to write back.
        torch.cuda._sleep(_LAUNCH_CYCLES)  # The host launches the graph meanwhile.
        self._start.record()
        graph.replay()
        self._end.record()
        self._end.synchronize()
        return self._start.elapsed_time(self._end) * 1e3 / calls


def time_runs(
    runs: Mapping[_Name, Run], calls: int, rounds: int = ROUNDS, clock: Clock | None = None
) -> dict[_Name, Timing]:
    """Time each contender's `calls` calls."""
    clock, laps = clock or GraphClock(), {}
    for name, run in runs.items():
        run(calls - 1)  # Nothing may compile or load during a capture.
        laps[name] = clock.record(run, calls)
    return take_turns(laps, rounds)


def take_turns(laps: Mapping[_Name, Lap], rounds: int) -> dict[_Name, Timing]:
    """A GPU slows as it heats, so the contenders alternate, and each round starts with another."""
    names = list(laps)
    times: dict[_Name, list[float]] = {name: [] for name in names}
    for index in range(rounds if names else 0):
        first = index * len(names) // rounds
        for name in names[first:] + names[:first]:
            times[name].append(laps[name]())
    return {name: _summarize(values) for name, values in times.items()}


def ceilings() -> Ceilings:
    """The current device's read bandwidth and matrix rates, measured once."""
    return _measure_ceilings(Gpu.of(torch.device("cuda")))


def _summarize(times: list[float]) -> Timing:
    median = statistics.median(times)
    if len(times) < 2 or median <= 0:
        return Timing(median, _LEAST_NOISE)
    low, _, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, max((high - low) / 2 / median, _LEAST_NOISE))


@cache
def _measure_ceilings(gpu: Gpu) -> Ceilings:
    side = 8192
    big, one = torch.randn(2**29, device="cuda"), torch.ones((), device="cuda")
    a, b = torch.randn(2, side, side, device="cuda", dtype=torch.bfloat16)
    runs: dict[str, Run] = {"read": lambda _: big.sum(), "bf16": lambda _: a @ b.T}
    if gpu.has_fp8:
        a8, b8 = a.to(gpu.fp8_dtype), b.to(gpu.fp8_dtype)
        runs["fp8"] = lambda _: torch._scaled_mm(a8, b8.T, one, one, out_dtype=torch.bfloat16)
    us = {name: timing.us for name, timing in time_runs(runs, calls=2, rounds=3).items()}
    tflops = [2 * side**3 / us.get(name, us["bf16"]) / 1e6 for name in ("bf16", "fp8")]
    return Ceilings(big.nbytes / us["read"] / 1e6, *tflops)
