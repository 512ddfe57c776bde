"""Microseconds for a whole `MoELayer` in inference, replayed from a CUDA graph.

    python docs/examples/time_layer.py qwen3_30b int4 1 8 64

Each call in the graph has tokens of its own, and so other experts. A small kernel comes before it,
as a model's norm does, and counts in the time.
"""

import statistics
import sys

import torch

import moe

SIZES = {"qwen3_30b": (2048, 768, 128, 8), "qwen3_235b_tp4": (4096, 384, 128, 8)}
CALLS = 16


def make_layer(model: str, format: str) -> moe.MoELayer:
    torch.manual_seed(0)
    layer = moe.MoELayer(*SIZES[model], device="cuda", dtype=torch.bfloat16).eval()
    return layer if format == "bf16" else layer.quantize(format)


@torch.inference_mode()
def capture(layer: moe.MoELayer, batches: torch.Tensor) -> torch.cuda.CUDAGraph:
    """`batches` is [CALLS, T, H], and must outlive the graph."""
    layer(batches[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for x in batches:
            layer(x * 1)
    return graph


def microseconds(graph: torch.cuda.CUDAGraph, rounds: int = 9) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    graph.replay()
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = map(torch.cuda.Event.elapsed_time, events, events[1:])
    return statistics.median(milliseconds) * 1e3 / CALLS


if __name__ == "__main__":
    layer = make_layer(*sys.argv[1:3])
    for tokens in map(int, sys.argv[3:]):
        batches = torch.randn(CALLS, tokens, layer.hidden_size, device="cuda").bfloat16()
        print(f"{tokens} tokens: {microseconds(capture(layer, batches)):.1f} us")
