"""Decoding steps replayed from a CUDA graph, inside transformers' own `generate`.

Servers decode in this way too. Like torch.compile's `reduce-overhead`, it takes the host's work out
of the step. It needs one step to set up, where compiling a deep model takes minutes.
"""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from tuner.errors import TunerError, one_line
from tuner.timing import capture_graph

_Step = Callable[[], Any]


@contextmanager
def graphed_decoding(model: Any) -> Iterator[None]:
    """Within this context, every call must have the same batch size and the same static cache."""
    forward = model.forward
    held: dict[str, Any] = {}
    replay: _Step | None = None

    @functools.wraps(forward)  # `generate` reads the signature.
    def dispatch(**inputs: Any) -> Any:
        nonlocal replay
        if inputs["input_ids"].shape[1] > 1:
            return forward(**inputs)
        if replay is not None:
            _refill(held, inputs)
            return replay()
        held.update(tree_map_only(Tensor, Tensor.clone, inputs))
        output, replay = run_and_record(lambda: forward(**held))
        return output

    model.forward = dispatch
    try:
        yield
    finally:
        del model.forward


def run_and_record(step: _Step) -> tuple[Any, _Step]:
    """The step's output, and a function that repeats the step from a graph."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        first = step()
    gc.collect()
    torch.cuda.empty_cache()  # The graph's private pool cannot use the allocator's cached blocks.
    try:
        graph, output = capture_graph(step, stream)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise _not_replayable(one_line(error)) from error

    def replay() -> Any:
        graph.replay()
        return output

    return first, replay


def _refill(held: dict[str, Any], inputs: dict[str, Any]) -> None:
    for name, value in inputs.items():
        for old, new in zip(tree_flatten(held[name])[0], tree_flatten(value)[0], strict=True):
            if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape:
                old.copy_(new)
            elif isinstance(old, Tensor) or isinstance(new, Tensor) or old != new:
                raise _not_replayable(f"its {name} changes from step to step")


def _not_replayable(reason: str) -> TunerError:
    return TunerError(
        f"this model cannot decode from a CUDA graph ({reason}): pass serve.compile=none"
    )
