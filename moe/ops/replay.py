"""Runs a function of launches from a tape. All layers of a model share the tapes."""

import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from moe.runtime.tape import Tape

_replaying = True  # until Triton's launcher refuses a tape's arguments


class _Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


def top_of_range(tokens: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... One tape serves the counts up to it."""
    shift = max((tokens - 1).bit_length() - 2, 0)
    return ((tokens - 1 >> shift) + 1) << shift


def replay(
    function: Callable[..., Any],
    by_token: Sequence[Any],
    fixed: Sequence[Any],
    top: int,
) -> Any:
    """`function(*by_token, *fixed)`, which a `Tape` must be able to record.

    Args:
        function: It is part of the tape's key.
        by_token: Dense matrices or None. The first has a row for each token, the others a whole
            number of rows for each.
        fixed: Tensors whose shapes do not depend on the token count, and hashable values.
        top: The token count to record at: this call's or more.
    """
    first, tensors, key = by_token[0], list(by_token), []
    tokens, unaligned = first.shape[0], 0
    for item in fixed:
        if isinstance(item, Tensor):
            tensors.append(item)
            unaligned |= item.data_ptr() % 16
            item = tuple.__new__(_Layout, (item.shape, item.stride(), item.dtype))
        key.append(item)
    if unaligned or first.is_meta or not _replaying:
        return function(*by_token, *fixed)
    rows = [None if t is None else (t.shape[0] // tokens, t.shape[1], t.dtype) for t in by_token]
    problem = function, tuple(rows), tuple(key), first.device
    try:
        tape = _tape(*problem, top)
        return (tape if tape.stretches or tokens == top else _tape(*problem, tokens))(
            tensors, tokens
        )
    except (TypeError, AttributeError) as error:
        result = function(*by_token, *fixed)  # A fault of the function itself raises again here.
        _stop_replaying(error)
        return result


@lru_cache(maxsize=2048)
def _tape(
    function: Callable[..., Any],
    rows: tuple[Any, ...],
    key: tuple[Any, ...],
    device: torch.device,  # A binary is loaded on one device.
    top: int,
) -> Tape:
    def examples(tokens: int) -> list[Any]:
        by_token = [
            it and torch.empty(it[0] * tokens, it[1], dtype=it[2], device="meta") for it in rows
        ]
        return by_token + [
            torch.empty_strided(it.shape, it.strides, dtype=it.dtype, device="meta")
            for it in key
            if isinstance(it, _Layout)
        ]

    def run(*tensors: Any) -> Any:
        rest = iter(tensors[len(rows) :])
        fixed = [next(rest) if isinstance(it, _Layout) else it for it in key]
        return function(*tensors[: len(rows)], *fixed)

    return Tape(run, examples, top, stretch=top > 4)


def _stop_replaying(error: Exception) -> None:
    global _replaying
    _replaying = False
    warnings.warn(
        f"Triton {triton.__version__}'s launcher does not take recorded launches ({error}); "
        "launching directly, which takes the host longer",
        stacklevel=2,
    )
