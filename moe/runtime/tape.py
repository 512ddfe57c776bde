"""A function's launches, recorded once and then repeated on other tensors.

Working out a launch's arguments, and letting Triton find the binary for them, takes Python longer
than a few tokens take the GPU. A tape keeps both, and only allocates and fills in the addresses.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from moe.runtime.launch import INTERPRETED, diverted, run_now

_Buffers = list[Any]  # the inputs, then the tensors that the function made; None if absent
_Filler = Callable[[_Buffers], Any]


_ALLOCATIONS = {
    getattr(torch.ops.aten, name)
    for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
}


class _Launch(NamedTuple):
    start: Callable[..., Any]  # It takes arguments that Triton would specialise as it did `args`.
    args: tuple[Any, ...]


class _Step(NamedTuple):
    made: list[tuple[int, tuple[int, ...], torch.dtype]]  # the buffers that are first used here
    start: Callable[..., Any]
    args: _Filler
    freed: list[int]


class _Within(NamedTuple):
    """As a descriptor's base, it stands in for a view that starts `offset` bytes into a tensor."""

    tensor: Tensor
    offset: int

    def data_ptr(self) -> int:
        return self.tensor.data_ptr() + self.offset


def can_replay_on(tensors: Sequence[Tensor | None]) -> bool:
    """Whether they are laid out as a tape's examples were: contiguous, and 16-byte aligned."""
    return all(t is None or (t.is_contiguous() and t.data_ptr() % 16 == 0) for t in tensors)


class Tape:
    """`function` must do nothing but allocate, take views and launch; it returns a new tensor.

    It is called once, on the meta tensors `examples`. Replays take tensors of the same shapes and
    dtypes, the first of which is not None.
    """

    def __init__(self, function: Callable[..., Tensor], examples: Sequence[Tensor | None]) -> None:
        launches: list[_Launch] = []
        with diverted(partial(_record, launches)), _OnlyAllocationsAndViews():
            result = function(*examples)
        slots = _Slots(examples, result)
        self._steps = [slots.step(index, launch) for index, launch in enumerate(launches)]
        for slot, last in slots.last_steps.items():
            if slot > len(examples):
                self._steps[last].freed.append(slot)
        self._spare = [None] * (len(slots.numbers) - len(examples))

    def __call__(self, inputs: Sequence[Any]) -> Tensor:
        buffers: _Buffers = [*inputs, *self._spare]
        allocate = inputs[0].new_empty
        for made, start, args, freed in self._steps:
            for slot, shape, dtype in made:
                buffers[slot] = allocate(shape, dtype=dtype)
            start(*args(buffers))
            for slot in freed:
                buffers[slot] = None
        return buffers[len(inputs)]


def _record(
    launches: list[_Launch], kernel: Any, grid: tuple[int, ...], options: dict[str, Any], *args: Any
) -> None:
    """Compile and load, but do not run, so that meta tensors will do."""
    if INTERPRETED:
        start = partial(run_now, kernel, grid, options)
    else:
        start = kernel.run(*args, grid=grid, warmup=True, **options)[(*grid, 1, 1)]
    launches.append(_Launch(start, args))


class _OnlyAllocationsAndViews(TorchDispatchMode):
    """Refuses the tensor operations that a replay would drop."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports Dynamo, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        # `contiguous` and `reshape` count as views even when they copy.
        if op.overloadpacket in _ALLOCATIONS or (
            op.is_view
            and all(
                view.untyped_storage() is args[0].untyped_storage()
                for view in ([result] if isinstance(result, Tensor) else result)
            )
        ):
            return result
        raise NotImplementedError(
            f"a tape replays only allocations, views and launches, and would drop {op}: do that "
            "in a kernel, or outside the recorded function"
        )


class _Slots:
    """Numbers the storages: the inputs', the result's, then the others as they turn up."""

    def __init__(self, inputs: Sequence[Tensor | None], result: Tensor) -> None:
        keys = [object() if t is None else t.untyped_storage() for t in (*inputs, result)]
        self.numbers = {key: slot for slot, key in enumerate(keys)}
        self.last_steps: dict[int, int] = {}
        self._inputs, self._result = len(inputs), result
        self._index = 0  # of the step at hand
        self._made: list[tuple[int, tuple[int, ...], torch.dtype]] = []

    def step(self, index: int, launch: _Launch) -> _Step:
        self._index, self._made = index, []
        args = self._filler(launch.args)
        assert args is not None
        return _Step(self._made, launch.start, args, [])

    def _filler(self, arg: Any) -> _Filler | None:
        """What stands for `arg` in a replay; None if it stays as it is."""
        if isinstance(arg, Tensor):
            return _pointer(self._slot(arg), arg)
        if hasattr(arg, "block_shape"):  # a tensor descriptor, of Triton's or of Gluon's
            return _descriptor(self._slot(arg.base), arg)
        if isinstance(arg, tuple):
            fillers = [(index, self._filler(item)) for index, item in enumerate(arg)]
            return _tuple(arg, [(index, filler) for index, filler in fillers if filler])
        return None

    def _slot(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        slot = self.numbers.setdefault(storage, len(self.numbers))
        if slot == self._inputs and slot not in self.last_steps:
            self._made.append((slot, tuple(self._result.shape), self._result.dtype))
        elif slot > self._inputs and slot not in self.last_steps:
            self._made.append((slot, (storage.nbytes() // tensor.element_size(),), tensor.dtype))
        self.last_steps[slot] = self._index
        return slot


def _offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _pointer(slot: int, example: Tensor) -> _Filler:
    offset = _offset(example)
    if not INTERPRETED:
        return lambda buffers: buffers[slot].data_ptr() + offset

    def view(buffers: _Buffers) -> Tensor:
        elements = buffers[slot].detach().view(-1).view(torch.uint8)[offset:].view(example.dtype)
        return elements.as_strided(example.shape, example.stride())

    return view


def _descriptor(slot: int, example: Any) -> _Filler:
    kind, fields, offset = type(example), vars(example), _offset(example.base)
    view = _pointer(slot, example.base) if INTERPRETED else None

    def fill(buffers: _Buffers) -> Any:
        descriptor = object.__new__(kind)  # Its constructor would check everything again.
        base = view(buffers) if view else _Within(buffers[slot], offset)
        descriptor.__dict__ = {**fields, "base": base}
        return descriptor

    return fill


def _tuple(example: tuple[Any, ...], fillers: list[tuple[int, _Filler]]) -> _Filler | None:
    def fill(buffers: _Buffers) -> tuple[Any, ...]:
        items = list(example)
        for index, filler in fillers:
            items[index] = filler(buffers)
        return tuple.__new__(type(example), items)

    return fill if fillers else None
