"""A tape is a function's launches, recorded once and replayed on other tensors and fewer tokens.

Working out a launch's arguments, and letting Triton find the binary for them, takes Python longer
than a few tokens take the GPU. A tape keeps both, and only allocates and fills in the addresses.

It records at the top of a range of token counts, and at one token fewer. A number that is the same
whole multiple of the count in both, be it an argument, a grid or a size, is set exactly on replay.
Every other number keeps its value at the top. So a kernel must bound its work by such a multiple or
by the plan, and be right under a larger count's grid and hints.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from moe.runtime.launch import INTERPRETED
from moe.runtime.recording import Launch, Recording, record
from moe.runtime.starter import Encoding, current_stream, starter
from moe.torch_compat import empty_on_cpu, empty_on_gpu


class _UnlikeError(Exception):
    """The two recordings differ in more than numbers."""


class Tape:
    """`function` returns whole tensors, new or its inputs: one, or a tuple.

    It is called on the meta tensors `examples(tokens)`. Replays take 16-byte aligned tensors that
    are laid out as those, the first of which is not None. They are on the current device. If
    the tape `stretches`, they may be the examples of any lower count.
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
            script, self.stretches = _Script(top, below, tokens), stretch
        except _UnlikeError:
            script, self.stretches = _Script(top, top, tokens), False
        self.source, self._replay = script.source, script.function()
        # The replay holds their handles, and Triton unloads a binary that nothing refers to.
        self._binaries = [launch.binary for launch in top.launches]

    def __call__(self, inputs: Sequence[Any], tokens: int) -> Any:
        first = inputs[0]
        allocate = empty_on_gpu if first.is_cuda else empty_on_cpu
        return self._replay(current_stream(first), allocate, tokens, *inputs)


_Use = tuple[int, Tensor, Tensor]  # the launch's number, and the view in each recording


class _Script:
    """A replay as straight-line Python, which is much faster than walking the arguments.

    It reads both recordings side by side. Storages are called t0, t1, ..., the inputs' first, their
    addresses at_t0, ... and all other objects c0, c1, ...; the text holds nothing else but integers
    and None.

        def replay(stream, allocate, tokens, t0, t1):
            t2 = allocate((tokens * 1, 64), (64, 1), c3)
            at_t0 = t0.data_ptr()
            at_t2 = t2.data_ptr()
            c0(tokens * 2, 1, 1, stream, c1, c2, at_t0, at_t2 + 128)
            return t2
    """

    def __init__(self, top: Recording, below: Recording, tokens: int) -> None:
        if [it.binary for it in top.launches] != [it.binary for it in below.launches]:
            raise _UnlikeError
        keys = [object() if t is None else t.untyped_storage() for t in top.inputs]
        self._names = {key: f"t{number}" for number, key in enumerate(keys)}
        self._inputs, self._tokens = list(self._names.values()), tokens
        self._objects: dict[str, Any] = {}
        self._uses: dict[str, list[_Use]] = {}
        self._steps: list[list[str]] = []  # each launch, between its allocations and releases
        for launch, other in zip(top.launches, below.launches, strict=True):
            self._steps.append([self._launch(launch, other)])
        results = {
            self._names[tensor.untyped_storage()]: (tensor, other)
            for tensor, other in zip(top.results, below.results, strict=True)
        }
        for name, uses in self._uses.items():
            self._plan_buffer(name, uses, results.get(name))
        lines = [
            f"def replay(stream, allocate, tokens, {', '.join(self._inputs)}):",
            *(line for step in self._steps for line in step),
            f"return {', '.join(results)}{'' if isinstance(top.result, Tensor) else ','}",
        ]
        self.source = "\n    ".join(lines)

    def function(self) -> Callable[..., Any]:
        exec(compile(self.source, "<moe tape>", "exec"), self._objects)
        return self._objects["replay"]

    def _launch(self, launch: Launch, other: Launch) -> str:
        start, handles, encodings, takes_tuple = starter(launch.binary)
        upcoming = iter(encodings)
        args = [
            self._descriptor(arg, lower, upcoming)
            if hasattr(arg, "block_shape")  # It is a tensor descriptor, Triton's or Gluon's.
            else self._items([arg], [lower])
            for arg, lower in zip(launch.args, other.args, strict=True)
        ]
        grid, fixed = self._items(launch.grid, other.grid), self._items(handles, handles)
        listed = f"({''.join(args)})" if takes_tuple else "".join(args)
        return f"{self._object(start)}({grid}stream, {fixed}{listed})"

    def _descriptor(self, arg: Any, other: Any, encodings: Iterator[Encoding]) -> str:
        shape, strides = (
            self._items(arg.shape, other.shape),
            self._items(arg.strides, other.strides),
        )
        if (encoding := next(encodings, None)) is None:
            base = self._view(arg.base, other.base, as_address=False)
            whole = f"{self._object(arg)}, {base}, [{shape}], [{strides}]"
            return f"{self._object(_descriptor)}({whole}), "
        address = self._view(arg.base, other.base, as_address=True)
        settings = self._items(encoding.settings, encoding.settings)
        described = f"{address}, {settings}({shape}), ({strides}), {int(arg.padding == 'nan')}"
        return f"{self._object(encoding.fill)}({described}), {shape}{strides}"

    def _plan_buffer(self, name: str, uses: list[_Use], result: tuple[Tensor, ...] | None) -> None:
        (first, tensor, other), last = uses[0], uses[-1][0]
        shifts = any(_offset(view) != _offset(lower) for _, view, lower in uses)
        if shifts and (result or name in self._inputs):
            raise _UnlikeError
        if not INTERPRETED:
            self._steps[first].insert(0, f"at_{name} = {name}.data_ptr()")
        if name in self._inputs:
            return
        if result:
            tensor, shapes = result[0], [tuple(t.shape) for t in result]
            strides = [t.stride() for t in result]
            numbers = *zip(*shapes, strict=True), *zip(*strides, strict=True)
            if any(a != b and not self._factor(a, b) for a, b in numbers):
                raise _UnlikeError
        else:  # Views keep their offsets at the top count, so if those vary, allocate for it.
            views = tensor, tensor if shifts else other
            shapes = [(t.untyped_storage().nbytes() // t.element_size(),) for t in views]
            strides = [(1,), (1,)]
            self._steps[last].append(f"del {name}")
        layout = f"({self._items(*shapes)}), ({self._items(*strides)})"
        self._steps[first].insert(0, f"{name} = allocate({layout}, {self._object(tensor.dtype)})")

    def _items(self, items: Sequence[Any], others: Sequence[Any]) -> str:
        pairs = zip(items, others, strict=True)
        return "".join(f"{self._text(a, b) or self._object(a)}, " for a, b in pairs)

    def _text(self, arg: Any, other: Any) -> str | None:
        """What stands for `arg` in a replay; None if it stays as it is."""
        if type(arg) is not type(other):
            raise _UnlikeError
        if type(arg) is int:
            factor = self._factor(arg, other)
            return f"tokens * {factor}" if factor else None
        if isinstance(arg, Tensor):
            return self._view(arg, other, as_address=True)
        if isinstance(arg, tuple | list):
            texts = list(map(self._text, arg, other))
            if not any(texts):
                return None
            pairs = zip(texts, arg, strict=True)
            items = "".join(f"{text or self._object(item)}, " for text, item in pairs)
            if isinstance(arg, list):
                return f"[{items}]"
            named = INTERPRETED and hasattr(arg, "_fields")  # A binary knows the names already.
            return f"{self._object(type(arg))}({items})" if named else f"({items})"
        return None

    def _view(self, tensor: Tensor, other: Tensor, as_address: bool) -> str:
        name = self._names.setdefault(tensor.untyped_storage(), f"t{len(self._names)}")
        self._uses.setdefault(name, []).append((len(self._steps), tensor, other))
        offset = _offset(tensor)
        if INTERPRETED:
            return f"{self._object(_start_of)}({name}, {offset}, {self._object(tensor.dtype)})"
        if as_address:
            return f"at_{name} + {offset}" if offset else f"at_{name}"
        return f"{self._object(_Within)}({name}, {offset})" if offset else name

    def _factor(self, number: int, other: int) -> int:
        """The multiple of the token count that a number is in both recordings; 0 if none."""
        return number - other if number == (number - other) * self._tokens else 0

    def _object(self, value: Any) -> str:
        if value is None or type(value) is int:
            return repr(value)
        name = f"c{len(self._objects)}"
        self._objects[name] = value
        return name


class _Within(NamedTuple):
    """A descriptor's base that stands in for a view `offset` bytes into a tensor."""

    tensor: Tensor
    offset: int

    def data_ptr(self) -> int:
        return self.tensor.data_ptr() + self.offset


def _offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _start_of(tensor: Tensor, offset: int, dtype: Any) -> Tensor:
    """The interpreter takes a tensor's storage, and where in it the tensor starts."""
    first = (_offset(tensor) + offset) // dtype.itemsize
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), first, (1,), (1,))


def _descriptor(example: Any, base: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    descriptor = object.__new__(type(example))  # Its constructor would check everything again.
    descriptor.__dict__ = {**example.__dict__, "base": base, "shape": shape, "strides": strides}
    return descriptor
