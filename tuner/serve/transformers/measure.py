"""Times `generate` on batches of requests that arrive together."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import CompileConfig, StaticCache
from transformers.cache_utils import StaticLayer
from transformers.generation import GenerateDecoderOnlyOutput

from tuner.serve.transformers.graphs import graphed_decoding

_CACHE_ARGUMENT = (
    "cache" if "cache" in GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
)
_WARM_UP_TOKENS = 4  # Inductor records its graph on the second decoding step.


class Round(NamedTuple):
    """The times and the output of one batch."""

    times: list[float]  # from its arrival to each output token, in seconds
    tokens: Tensor  # [requests, output_len]


@dataclass(frozen=True)
class Latency:
    """The statistics of one latency, in milliseconds."""

    mean: float
    median: float
    p99: float

    @staticmethod
    def of(seconds: Sequence[float], requests: int) -> "Latency":
        """A batch's requests share their times, so each time counts `requests` times."""
        times = 1e3 * torch.tensor(seconds, dtype=torch.float64).repeat(requests)
        return Latency(float(times.mean()), float(times.quantile(0.5)), float(times.quantile(0.99)))


@dataclass(frozen=True)
class Metrics:
    requests: int
    seconds: float
    requests_per_s: float
    output_tokens_per_s: float
    total_tokens_per_s: float
    ttft_ms: Latency  # time to the first token
    tpot_ms: Latency  # a request's mean time for each further token
    itl_ms: Latency  # every gap between two tokens

    @staticmethod
    def of(rounds: Sequence[Round], input_len: int) -> "Metrics":
        batch, output_len = rounds[0].tokens.shape
        requests, seconds = batch * len(rounds), sum(times[-1] for times, _ in rounds)
        rate = requests / seconds
        return Metrics(
            requests,
            seconds,
            rate,
            rate * output_len,
            rate * (input_len + output_len),
            Latency.of([times[0] for times, _ in rounds], batch),
            Latency.of([(times[-1] - times[0]) / (output_len - 1) for times, _ in rounds], batch),
            Latency.of([b - a for times, _ in rounds for a, b in pairwise(times)], batch),
        )


def measure(model: Any, prompts: Tensor, output_len: int, compile: str) -> list[Round]:
    """`prompts` is [1 + rounds, requests, input_len]; the first batch only warms up."""
    cache = _static_cache(model, prompts.shape[2] + max(output_len, _WARM_UP_TOKENS))
    with _decoding(model, compile) as settings:
        # A cache's first use allocates it, and takes another path through attention.
        for length in (1, _WARM_UP_TOKENS):
            _generate(model, prompts[0], length, cache, settings)
        return [_generate(model, batch, output_len, cache, settings) for batch in prompts[1:]]


def _static_cache(model: Any, length: int) -> Any:
    cache = StaticCache(model.config.get_text_config(), max_cache_len=length)
    # A sliding-window cache counts its tokens on the host, and a graph would freeze that count.
    # So it is replaced by a full cache; the attention mask still applies the window.
    cache.layers = [
        StaticLayer(length) if getattr(layer, "is_sliding", False) else layer
        for layer in cache.layers
    ]
    return cache


@contextmanager
def _decoding(model: Any, compile: str) -> Iterator[dict[str, Any]]:
    """Yields `generate`'s settings. A graph fixes its tiles, so each contender captures anew."""
    if compile != "inductor":
        with graphed_decoding(model) if compile == "graphs" else nullcontext():
            yield {"disable_compile": True}
        return
    config = CompileConfig(dynamic=False)
    config._compile_all_devices = True
    try:
        yield {"compile_config": config}
    finally:
        torch.compiler.reset()


class _Stopwatch:
    """A streamer: `generate` hands it the prompts, then each step's tokens, on the host."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter() - self.start)

    def end(self) -> None:
        del self.times[0]


def _generate(
    model: Any, prompts: Tensor, length: int, cache: Any, settings: dict[str, Any]
) -> Round:
    cache.reset()
    mask = torch.ones_like(prompts)
    if prompts.is_cuda:
        torch.cuda.synchronize()
    watch = _Stopwatch()
    output = model.generate(
        prompts,
        attention_mask=mask,
        **{_CACHE_ARGUMENT: cache},
        max_new_tokens=length,
        streamer=watch,
        **settings,
    )
    return Round(watch.times, output[:, prompts.shape[1] :].cpu())
