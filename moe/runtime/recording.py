"""Lists a function's launches, without running them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from moe.runtime.launch import INTERPRETED, build, diverted, load, run_now
from moe.torch_compat import TorchDispatchMode

_ALLOCATIONS = {
    getattr(torch.ops.aten, name)
    for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
}


class Launch(NamedTuple):
    # `binary[grid](*args)` takes arguments that Triton would specialise as `args`.
    binary: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]


class Recording(NamedTuple):
    inputs: Sequence[Tensor | None]
    launches: list[Launch]
    result: Tensor | tuple[Tensor, ...]

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (self.result,) if isinstance(self.result, Tensor) else self.result


def record(function: Callable[..., Any], examples: Sequence[Tensor | None]) -> Recording:
    """Call `function` on meta tensors. It must do nothing but allocate, take views and launch."""
    if TorchDispatchMode is None:
        raise AttributeError("TorchDispatchMode has moved")
    launches: list[Launch] = []
    with diverted(partial(_record, launches)), _OnlyAllocationsAndViews():
        return Recording(examples, launches, function(*examples))


def has_hooks() -> bool:
    """Whether a profiler has asked Triton to report launches, which a replay would not."""
    runtime = triton.knobs.runtime
    before, after = runtime.launch_enter_hook, runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


def _record(
    launches: list[Launch], kernel: Any, grid: tuple[int, ...], options: dict[str, Any], *args: Any
) -> None:
    """Compile and load, but do not run, so that meta tensors will do."""
    if INTERPRETED:
        binary = _Interpreted(kernel, options)
    else:
        load(binary := build(kernel, grid, options, *args))
    launches.append(Launch(binary, (*grid, 1, 1)[:3], args))


class _Interpreted:
    def __init__(self, kernel: Any, options: dict[str, Any]) -> None:
        self._kernel, self._options = kernel, options

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return partial(run_now, self._kernel, grid, self._options)


class _OnlyAllocationsAndViews(TorchDispatchMode or object):  # type: ignore[misc]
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
