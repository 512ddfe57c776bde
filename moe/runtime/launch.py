"""Starting a kernel, and what its arguments must look like."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields
from functools import cache
from typing import Any

import triton
import triton.language as tl

from moe.runtime.hashing import steady_keys
from moe.tiles.gpu import Gpu
from moe.tiles.tile import Tile

INTERPRETED = bool(triton.knobs.runtime.interpret)

# Threads that compile one kernel at once each get a binary, and Triton keeps only the last. From
# 3.8 on it unloads the others, even if a launch is pending or a CUDA graph holds it.
COMPILING = threading.RLock()

_instead: ContextVar[Callable[..., None] | None] = ContextVar("instead", default=None)


def launch(kernel: Any, grid: tuple[int, ...], gpu: Gpu, *args: Any, **options: Any) -> None:
    """Run `kernel`, whose last parameter is `OVERLAP`.

    It must call `await_inputs` in every program, before it writes anything or reads what the
    previous kernel wrote. With `launch_pdl=False` it starts only once that kernel has ended.
    """
    options["enable_fp_fusion"] = True  # Triton 3.10 turns the default off.
    if gpu.has_dependent_launch:
        options.setdefault("launch_pdl", True)
    (_instead.get() or run_now)(kernel, grid, options, *args, gpu.has_dependent_launch)


def run_now(kernel: Any, grid: tuple[int, ...], options: dict[str, Any], *args: Any) -> None:
    if INTERPRETED:
        from moe.runtime.interpreter import exact_arithmetic

        with exact_arithmetic():
            kernel[grid](*args, **options)
    else:
        with COMPILING, steady_keys():
            kernel.run(*args, grid=grid, warmup=False, **options)


def build(kernel: Any, grid: tuple[int, ...], options: dict[str, Any], *args: Any) -> Any:
    """The binary that such a launch would run. Meta tensors will do."""
    with COMPILING:
        binary = kernel.run(*args, grid=grid, warmup=True, **options)
        # What was compiled in the background can stay in Triton's cache as a future.
        return binary.result() if hasattr(type(binary), "result") else binary


def load(binary: Any) -> None:
    """Load a binary and its launcher on the current device."""
    with COMPILING:
        binary[1, 1, 1]  # Giving it a grid loads it, and launches nothing.


def size(value: int) -> Any:
    """A size or stride as a kernel argument.

    Triton learns only whether an integer divides by 16. Those that do share one binary across
    shapes; the others become constants, which keeps their loads as wide as they can be. The
    parameter must not be annotated `int`, which would force 32 bits and undo the constant.
    """
    return value if value % 16 == 0 else tl.constexpr(value)


@cache
def constants(tile: Tile) -> Any:
    """A tile as a kernel's `TILE` argument. Tiles that differ only at launch share one binary."""
    return tile if INTERPRETED else _TileConstants(tile.compiled)


class _TileConstants:
    """Triton 3.6 accepts an attribute in a shape only if it is already a constant."""

    def __init__(self, tile: Tile) -> None:
        self._key = str(tile)
        for field in fields(tile):
            setattr(self, field.name, tl.constexpr(getattr(tile, field.name)))

    def __repr__(self) -> str:
        return self._key


def cdiv(a: int, b: int) -> int:
    """`triton.cdiv` without its microsecond of dispatch."""
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@contextmanager
def diverted(instead: Callable[..., None]) -> Iterator[None]:
    """In this context, this thread's launches call `instead(kernel, grid, options, *args)`."""
    token = _instead.set(instead)
    try:
        with steady_keys():
            yield
    finally:
        _instead.reset(token)
