"""Starting a kernel; or only recording it, or compiling it for any GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields
from functools import cache, partial
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from moe.tiles.gpu import Gpu
from moe.tiles.tile import Tile

INTERPRETED = bool(triton.knobs.runtime.interpret)

# Takes a launch's place: (kernel, grid, options, *args).
_instead: ContextVar[Callable[..., None] | None] = ContextVar("instead", default=None)


class Launch(NamedTuple):
    start: Callable[..., Any]  # It takes arguments that Triton would specialise as it did `args`.
    args: tuple[Any, ...]


def launch(kernel: Any, grid: tuple[int, ...], gpu: Gpu, *args: Any, **options: Any) -> None:
    """Run `kernel`, whose last parameter is `OVERLAP`.

    It must call `await_inputs` in every program, before it writes anything or reads what the
    previous kernel wrote.
    """
    options["enable_fp_fusion"] = True  # Triton 3.10 turns the default off.
    if gpu.has_dependent_launch:
        options["launch_pdl"] = True
    (_instead.get() or _run)(kernel, grid, options, *args, gpu.has_dependent_launch)


def _run(kernel: Any, grid: tuple[int, ...], options: dict[str, Any], *args: Any) -> None:
    if INTERPRETED:
        from moe.kernels.interpreter import exact_arithmetic

        with exact_arithmetic():
            kernel[grid](*args, **options)
    else:
        kernel.run(*args, grid=grid, warmup=False, **options)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait for the previous kernel's results, then let the next kernel start loading.

    In that order, so that a pass's second GEMM may read the ids and the plan before its own wait:
    they were complete when the first GEMM let it start.
    """
    if OVERLAP:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.b32 $0, 0;",
            "=r,~{memory}",
            [],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def admit_next(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start at once. A GEMM must not: see `await_inputs`."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1)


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
    return tile if INTERPRETED else _Constants(tile.compiled)


class _Constants:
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
def recording() -> Iterator[list[Launch]]:
    """Make launches compile and load, but not run, so that they accept meta tensors."""
    launches: list[Launch] = []

    def record(kernel: Any, grid: tuple[int, ...], options: dict[str, Any], *args: Any) -> None:
        if INTERPRETED:
            start = partial(_run, kernel, grid, options)
        else:
            start = kernel.run(*args, grid=grid, warmup=True, **options)[(*grid, 1, 1)]
        launches.append(Launch(start, args))

    token = _instead.set(record)
    try:
        yield launches
    finally:
        _instead.reset(token)


@contextmanager
def compile_only(absent: Gpu | None = None) -> Iterator[list[Any]]:
    """Make launches compile and not run, so that they accept meta tensors; yields the binaries.

    They are built for the current device, or for an `absent` GPU. The latter swaps Triton's driver
    for the whole process meanwhile.
    """
    compiled: list[Any] = []

    def compile(kernel: Any, grid: tuple[int, ...], options: dict[str, Any], *args: Any) -> None:
        compiled.append(kernel.run(*args, grid=grid, warmup=True, **options))

    token = _instead.set(compile)
    driver = triton.runtime.driver
    active = driver._active
    if absent is not None:
        driver.set_active(_AbsentDriver(absent))
    try:
        yield compiled
    finally:
        _instead.reset(token)
        if absent is not None:
            driver.set_active(active)


class _AbsentDriver:
    def __init__(self, gpu: Gpu) -> None:
        self.target = (
            GPUTarget("hip", gpu.arch, 64) if gpu.is_amd else GPUTarget("cuda", gpu.capability, 32)
        )

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> GPUTarget:
        return self.target  # Triton keeps its binaries by device.

    def get_current_stream(self, device: GPUTarget) -> int:
        return 0
