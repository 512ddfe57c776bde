"""Microseconds for a whole `MoELayer` in inference, replayed from a CUDA graph.

    python docs/examples/time_layer.py qwen3_30b bf12,int4 1 8 64
    python docs/examples/time_layer.py qwen3_30b fp8 1 8 --against "env PYTHONPATH=../old python"

Each call in the graph has tokens of its own, and so other experts. A small kernel comes before it,
as a model's norm does, and counts in the time. `--against` names a Python with another moe or
another Triton. A GPU's clock drifts, so the processes take turns at each size, and a figure is the
median of its turns.
"""

import argparse
import shlex
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch
import triton

import moe

SIZES = {
    "qwen3_30b": (2048, 768, 128, 8),
    "qwen3_235b_tp4": (4096, 384, 128, 8),
    "qwen35_35b": (2048, 512, 256, 8),
}
KEYWORDS = {"qwen35_35b": {"shared_intermediate_size": 512, "shared_gate": True}}
CALLS, TURNS = 16, 6

Case = tuple[int, str, str]  # the number of tokens, the model and the format
Timer = Callable[[int], float]  # a case's index -> microseconds


@cache
def make_layer(model: str, format: str) -> moe.MoELayer:
    torch.manual_seed(0)
    keywords = KEYWORDS.get(model, {})
    layer = moe.MoELayer(*SIZES[model], **keywords, device="cuda", dtype=torch.bfloat16).eval()
    return layer if format == "bf16" else layer.quantize(format)


@cache
def make_batches(tokens: int, width: int) -> torch.Tensor:
    torch.manual_seed(tokens)
    return torch.randn(CALLS, tokens, width, device="cuda", dtype=torch.bfloat16)


@torch.inference_mode()
def capture(layer: moe.MoELayer, tokens: int, pool: tuple[int, int]) -> torch.cuda.CUDAGraph:
    batches = make_batches(tokens, layer.hidden_size)
    layer(batches[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
        for x in batches:
            layer(x * 1)
    return graph


def microseconds(graph: torch.cuda.CUDAGraph, rounds: int) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    graph.replay()
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = map(torch.cuda.Event.elapsed_time, events, events[1:])
    return statistics.median(milliseconds) * 1e3 / CALLS


def prepare(cases: list[Case]) -> tuple[str, Timer]:
    """Capture every case. Returns what this process runs on, and its timer."""
    pool = torch.cuda.graph_pool_handle()
    graphs = [capture(make_layer(model, format), tokens, pool) for tokens, model, format in cases]
    rounds = [min(max(1024 // tokens, 1), 9) for tokens, _, _ in cases]
    torch.cuda.synchronize()
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    setup = f"{Path(moe.__file__).parent}, {versions}, {torch.cuda.get_device_name()}"
    return setup, lambda index: microseconds(graphs[index], rounds[index])


def answer(process: subprocess.Popen) -> str:
    if not (line := process.stdout.readline()):
        sys.exit(f"{shlex.join(process.args)} ended early: see its error above")
    return line.strip()


def ask(process: subprocess.Popen, index: int) -> float:
    print(index, file=process.stdin, flush=True)
    return float(answer(process))


def report(cases: list[Case], timers: list[Timer]) -> None:
    """Print each timer's median and range for each case, and the first one's mean saving."""
    medians = []
    for index, (tokens, model, format) in enumerate(cases):
        turns: list[list[float]] = [[] for _ in timers]
        for turn in range(TURNS):
            for timer, times in list(zip(timers, turns, strict=True))[:: -1 if turn % 2 else 1]:
                times.append(timer(index))
        medians.append([statistics.median(times) for times in turns])
        shown = (f"{statistics.median(it):.1f} ({min(it):.1f} to {max(it):.1f})" for it in turns)
        print(f"{model:15} {format:5} {tokens:6}", *(f"{it:>27}" for it in shown), flush=True)
    for other in range(1, len(timers)):
        saved = statistics.mean(row[other] - row[0] for row in medians)
        print(f"Column 1 takes {saved:.2f} us less than column {other + 1}, on average")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", help=f"some of {','.join(SIZES)}")
    parser.add_argument("formats", help="bf16, or those of quantize(), with commas between")
    parser.add_argument("tokens", type=int, nargs="+")
    parser.add_argument("--against", action="append", default=[], metavar="PYTHON")
    parser.add_argument("--follow", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not set(models := args.models.split(",")) <= SIZES.keys():
        parser.error(f"models={args.models}: use some of {','.join(SIZES)}")
    if min(args.tokens) < 1:
        parser.error(f"tokens={min(args.tokens)}: use at least 1")
    cases = list(product(args.tokens, models, args.formats.split(",")))
    words = [__file__, args.models, args.formats, *map(str, args.tokens), "--follow"]
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    others = [start(shlex.split(python) + words) for python in args.against]
    setup, timer = prepare(cases)
    if args.follow:  # The first process asks for each turn, and ends this one by ending itself.
        print(setup, flush=True)
        for line in sys.stdin:
            print(timer(int(line)), flush=True)
        return
    for column, text in enumerate([setup, *map(answer, others)], 1):
        print(f"Column {column}: {text}")
    report(cases, [timer, *(partial(ask, process) for process in others)])


if __name__ == "__main__":
    main()
