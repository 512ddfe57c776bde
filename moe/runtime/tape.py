"""A function's launches, recorded once and then repeated on other tensors, of fewer tokens too.

Working out a launch's arguments, and letting Triton find the binary for them, takes Python longer
than a few tokens take the GPU. A tape keeps both, and only allocates and fills in the addresses.

It records at the top of a range of token counts, and at one token fewer. A number that is the same
whole multiple of the count in both, be it an argument, a grid or a size, is set exactly on replay.
Every other number keeps its value at the top. So a kernel must bound its work by such a multiple or
by the plan, and be right under a larger count's grid and hints.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe.runtime.launch import INTERPRETED
from moe.runtime.recording import Launch, Recording, current_stream, record

_Buffers = list[Any]  # the inputs, None if absent; the tensors that the function made; the count
_Filler = Callable[[_Buffers], Any]


class _Step(NamedTuple):
    made: list[tuple[int, _Filler, torch.dtype]]  # the buffers that are first used here
    binary: Any
    grid: _Filler
    args: _Filler
    freed: list[int]


class _Within(NamedTuple):
    """As a descriptor's base, it stands in for a view that starts `offset` bytes into a tensor."""

    tensor: Tensor
    offset: int

    def data_ptr(self) -> int:
        return self.tensor.data_ptr() + self.offset


class _UnlikeError(Exception):
    """The two recordings differ in more than numbers."""


class Tape:
    """`function` returns whole tensors, new or its inputs: one, or a tuple.

    It is called on the meta tensors `examples(tokens)`. Replays take 16-byte aligned tensors that
    are laid out as those, the first of which is not None. If the tape `stretches`, they may be the
    examples of any lower count.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        examples: Callable[[int], Sequence[Tensor | None]],
        tokens: int,
        stretch: bool,
    ) -> None:
        top = record(function, examples(tokens))
        below = record(function, examples(tokens - 1)) if stretch else top
        try:
            slots, self.stretches = _Slots(top, below, tokens), stretch
        except _UnlikeError:
            slots, self.stretches = _Slots(top, top, tokens), False
        self._steps, self._results = slots.steps, slots.results
        self._single = isinstance(top.result, Tensor)
        self._spare = [None] * (len(slots.numbers) - len(top.inputs))

    def __call__(self, inputs: Sequence[Any], tokens: int) -> Any:
        buffers: _Buffers = [*inputs, *self._spare, tokens]
        allocate, stream = inputs[0].new_empty, current_stream(inputs[0])
        for made, binary, grid, args, freed in self._steps:
            for slot, shape, dtype in made:
                buffers[slot] = allocate(shape(buffers), dtype=dtype)
            binary[grid(buffers)](*args(buffers), stream=stream)
            for slot in freed:
                buffers[slot] = None
        results = [buffers[slot] for slot in self._results]
        return results[0] if self._single else tuple(results)


class _Slots:
    """Walks both recordings side by side, and numbers the storages: first the inputs'."""

    def __init__(self, top: Recording, below: Recording, tokens: int) -> None:
        if [it.binary for it in top.launches] != [it.binary for it in below.launches]:
            raise _UnlikeError
        keys = [object() if t is None else t.untyped_storage() for t in top.inputs]
        self.numbers = {key: slot for slot, key in enumerate(keys)}
        self._tokens, self._inputs = tokens, len(keys)
        self._uses: dict[int, list[tuple[int, Tensor, Tensor]]] = {}  # by slot: step and views
        self.steps: list[_Step] = []
        for launch, other in zip(top.launches, below.launches, strict=True):
            self.steps.append(self._step(launch, other))
        results = {
            self.numbers[tensor.untyped_storage()]: (tensor, other)
            for tensor, other in zip(top.results, below.results, strict=True)
        }
        self.results = list(results)
        for slot, uses in self._uses.items():
            self._plan_buffer(slot, uses, results.get(slot))

    def _step(self, launch: Launch, other: Launch) -> _Step:
        grid, args = self._always(launch.grid, other.grid), self._always(launch.args, other.args)
        return _Step([], launch.binary, grid, args, [])

    def _plan_buffer(
        self, slot: int, uses: list[tuple[int, Tensor, Tensor]], result: tuple[Tensor, ...] | None
    ) -> None:
        (first, tensor, other), last = uses[0], uses[-1][0]
        shifts = any(_offset(view) != _offset(twin) for _, view, twin in uses)
        if shifts and (result or slot < self._inputs):
            raise _UnlikeError
        if slot < self._inputs:
            return
        if result:
            tensor, shapes = result[0], [tuple(t.shape) for t in result]
            if any(a != b and not self._factor(a, b) for a, b in zip(*shapes, strict=True)):
                raise _UnlikeError
        else:  # Its views stay where they are at the top, so if they shift it keeps that size.
            views = tensor, tensor if shifts else other
            shapes = [(t.untyped_storage().nbytes() // t.element_size(),) for t in views]
            self.steps[last].freed.append(slot)
        self.steps[first].made.append((slot, self._always(*shapes), tensor.dtype))

    def _always(self, arg: Any, other: Any) -> _Filler:
        return self._filler(arg, other) or (lambda buffers: arg)

    def _filler(self, arg: Any, other: Any) -> _Filler | None:
        """What stands for `arg` in a replay; None if it stays as it is."""
        if type(arg) is not type(other):
            raise _UnlikeError
        if type(arg) is int:
            factor = self._factor(arg, other)
            return (lambda buffers: factor * buffers[-1]) if factor else None
        if isinstance(arg, Tensor):
            return _pointer(self._slot(arg, other), arg)
        if isinstance(arg, tuple | list):
            fillers = enumerate(map(self._filler, arg, other))
            return _sequence(arg, [(index, filler) for index, filler in fillers if filler])
        if hasattr(arg, "block_shape"):  # a tensor descriptor, of Triton's or of Gluon's
            sizes = self._always([arg.shape, arg.strides], [other.shape, other.strides])
            return _descriptor(self._slot(arg.base, other.base), arg, sizes)
        return None

    def _factor(self, number: int, other: int) -> int:
        """Which multiple of the token count they are; 0 for none."""
        return number - other if number == (number - other) * self._tokens else 0

    def _slot(self, tensor: Tensor, other: Tensor) -> int:
        slot = self.numbers.setdefault(tensor.untyped_storage(), len(self.numbers))
        self._uses.setdefault(slot, []).append((len(self.steps), tensor, other))
        return slot


def _offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _pointer(slot: int, example: Tensor) -> _Filler:
    offset, dtype = _offset(example), example.dtype
    if not INTERPRETED:
        return lambda buffers: buffers[slot].data_ptr() + offset

    def view(buffers: _Buffers) -> Tensor:
        """The interpreter takes a tensor's storage, and where in it the tensor starts."""
        tensor = buffers[slot]
        first = (_offset(tensor) + offset) // dtype.itemsize
        return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), first, (1,))

    return view


def _descriptor(slot: int, example: Any, sizes: _Filler) -> _Filler:
    kind, fields, offset = type(example), vars(example), _offset(example.base)
    view = _pointer(slot, example.base) if INTERPRETED else None

    def fill(buffers: _Buffers) -> Any:
        descriptor = object.__new__(kind)  # Its constructor would check everything again.
        base = view(buffers) if view else _Within(buffers[slot], offset)
        shape, strides = sizes(buffers)
        descriptor.__dict__ = {**fields, "base": base, "shape": shape, "strides": strides}
        return descriptor

    return fill


def _sequence(example: Sequence[Any], fillers: list[tuple[int, _Filler]]) -> _Filler | None:
    kind: Any = type(example)
    plain = not hasattr(kind, "_fields")

    def fill(buffers: _Buffers) -> Sequence[Any]:
        items = list(example)
        for index, filler in fillers:
            items[index] = filler(buffers)
        return kind(items) if plain else tuple.__new__(kind, items)

    return fill if fillers else None
