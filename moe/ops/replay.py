"""Runs a function of launches from a tape: a recording of them that `moe.runtime.tape` replays.

All layers of a model share the tapes.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor

from moe.ops.library import dense
from moe.runtime.recording import has_hooks
from moe.runtime.tape import Tape
from moe.tiles.shape import Shape

ByToken = TypeVar("ByToken", bound=tuple[Tensor | None, ...])
Fixed = TypeVar("Fixed", bound=tuple[Any, ...])
Settings = TypeVar("Settings", bound=Hashable)
Result = TypeVar("Result")

_replaying = True  # It turns False if Triton's launcher refuses a tape's arguments.
_new = tuple.__new__  # This builds a plain or a named tuple from its items, with no Python call.


class _Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    misalignment: int  # bytes


class PassFacts(NamedTuple):
    """What all calls of the experts with one signature have in common."""

    shape: Shape
    sort_thresholds: Sequence[int]  # the token counts at which the sort changes its kernel
    recordable: bool


@dataclass(eq=False)
class Signature:
    """A call's arguments, without their addresses and the token count.

    Calls that are alike share one object, so it is hashed by identity, which is quick.
    """

    by_token_type: Any
    fixed_type: Any
    rows: tuple[Any, ...]  # of each matrix: the rows for a token, the width and the dtype
    fixed: tuple[Any, ...]  # the values, and the tensors' layouts
    device: torch.device  # A binary is loaded on one device.
    facts: PassFacts | None = None  # `moe.ops.dispatch` works them out on the first call.

    def __post_init__(self) -> None:
        self.layouts = [it for it in self.fixed if isinstance(it, _Layout)]
        aligned = not any(layout.misalignment for layout in self.layouts)
        self.replayable = aligned and self.device.type != "meta"


_signature = lru_cache(maxsize=2048)(Signature)


class Arguments(Generic[ByToken, Fixed]):
    """The arguments of a `function(by_token, fixed, settings)` that a `Tape` can record.

    Args:
        by_token: A plain or named tuple of matrices or None. The first has a row for each token,
            the others a whole number of rows for each. Those that are not dense are copied.
        fixed: A plain or named tuple of hashable values, and of tensors whose shapes do not depend
            on the token count.
    """

    __slots__ = ("_fixed", "_tensors", "signature", "tokens")

    def __init__(self, by_token: ByToken, fixed: Fixed) -> None:
        tokens = self.tokens = by_token[0].shape[0]  # type: ignore[union-attr]
        tensors: list[Any] = []
        rows: list[Any] = []
        for matrix in by_token:
            if matrix is None:
                tensors.append(None)
                rows.append(None)
            else:
                height, width = matrix.shape
                tensors.append(dense(matrix))
                rows.append((height // tokens, width, matrix.dtype))
        key = []
        for item in fixed:
            if item is not None and isinstance(item, Tensor):
                tensors.append(item)
                item = _new(_Layout, (item.shape, item.stride(), item.dtype, item.data_ptr() % 16))
            key.append(item)
        self._tensors, self._fixed = tensors, fixed
        self.signature = _signature(
            type(by_token), type(fixed), tuple(rows), tuple(key), tensors[0].device
        )

    def run(
        self, function: Callable[[ByToken, Fixed, Settings], Result], settings: Settings
    ) -> Result:
        """Call the function, which launches its kernels through Triton."""
        by_token = _new(self.signature.by_token_type, self._tensors[: len(self.signature.rows)])
        return function(by_token, self._fixed, settings)

    def replay(
        self, function: Callable[[ByToken, Fixed, Settings], Result], settings: Settings, top: int
    ) -> Result:
        """As `run`, but from a tape that is recorded at `top` tokens: this call's count or more.

        The function and the settings are part of the tape's key.
        """
        signature, tokens = self.signature, self.tokens
        if not (signature.replayable and _replaying):
            return self.run(function, settings)
        try:
            if has_hooks():
                return self.run(function, settings)
            tape = _tape(function, signature, settings, top)
            if not tape.stretches and tokens != top:
                tape = _tape(function, signature, settings, tokens)
            return tape(self._tensors, tokens)
        except (TypeError, AttributeError) as error:
            result = self.run(function, settings)  # A fault of the function raises again here.
            _stop_replaying(error)
            return result


def top_of_range(tokens: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... One tape serves the counts up to it."""
    shift = max((tokens - 1).bit_length() - 2, 0)
    return ((tokens - 1 >> shift) + 1) << shift


@lru_cache(maxsize=2048)
def _tape(function: Callable[..., Any], signature: Signature, settings: Hashable, top: int) -> Tape:
    rows = signature.rows

    def examples(tokens: int) -> list[Any]:
        by_token = [
            it and torch.empty(it[0] * tokens, it[1], dtype=it[2], device="meta") for it in rows
        ]
        return by_token + [
            torch.empty_strided(it.shape, it.strides, dtype=it.dtype, device="meta")
            for it in signature.layouts
        ]

    def run(*tensors: Tensor | None) -> Any:
        by_token = _new(signature.by_token_type, tensors[: len(rows)])
        rest = iter(tensors[len(rows) :])
        fixed = [next(rest) if isinstance(it, _Layout) else it for it in signature.fixed]
        return function(by_token, _new(signature.fixed_type, fixed), settings)

    return Tape(run, examples, top, stretch=top > 4)


def _stop_replaying(error: Exception) -> None:
    global _replaying
    _replaying = False
    warnings.warn(
        f"Recorded launches do not work with torch {torch.__version__} and Triton "
        f"{triton.__version__} ({error}); launching directly, which takes the host longer",
        stacklevel=2,
    )
