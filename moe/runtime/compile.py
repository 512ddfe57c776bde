"""Lists, compiles and loads kernels without running them, for any GPU."""

import hashlib
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner
from triton.runtime.jit import JITFunction

from moe.runtime.launch import diverted
from moe.tiles.gpu import Gpu


@contextmanager
def compile_only(absent: Gpu | None = None) -> Iterator[list[Any]]:
    """Make launches compile and not run, so that they accept meta tensors; yields the binaries.

    They are built for the current device, or for an `absent` GPU. The latter swaps Triton's driver
    for the whole process meanwhile.
    """
    compiled: list[Any] = []

    def compile(kernel: Any, grid: tuple[int, ...], options: dict[str, Any], *args: Any) -> None:
        compiled.append(kernel.run(*args, grid=grid, warmup=True, **options))

    driver = triton.runtime.driver
    active = driver._active
    if absent is not None:
        driver.set_active(_AbsentDriver(absent))
    try:
        with diverted(compile):
            yield compiled
    finally:
        if absent is not None:
            driver.set_active(active)


@contextmanager
def listing(gpu: Gpu) -> Iterator[dict[str, Callable[[], Any]]]:
    """Make every Triton launch in the process, ours or not, neither compile nor run.

    It yields the distinct kernels in the order of their launches: under a key that is the same in
    every process, a function that compiles the kernel into the disk cache and returns its binary.
    Triton's public hook cannot serialise our kernels' constants, so this patches its JIT.
    """
    kernels: dict[str, Callable[[], Any]] = {}
    run, do_compile = JITFunction.run, JITFunction._do_compile

    def never_launch(function: Any, *args: Any, **options: Any) -> Any:
        return run(function, *args, **options | {"warmup": True})

    def defer(function: Any, key: str, signature: Any, device: Any, *args: Any) -> None:
        def compile() -> Any:
            with compile_only(gpu):
                binary = do_compile(function, key, signature, device, *args)
            del function.device_caches[device][0][key]  # A remembered kernel would go unlisted.
            return binary

        name = f"{function.__module__} {function.__name__} {key}"
        kernels.setdefault(hashlib.sha256(name.encode()).hexdigest(), compile)

    with compile_only(gpu), patch.multiple(JITFunction, run=never_launch, _do_compile=defer):
        yield kernels


@contextmanager
def every_configuration() -> Iterator[None]:
    """Make autotuned kernels compile all their configurations, and time none."""

    def compile_all(kernel: Any, *args: Any, warmup: bool, **options: Any) -> Any:
        return kernel.warmup(*args, **options)

    with patch.object(Autotuner, "run", compile_all):
        yield


def autotuned_kernels(module: ModuleType) -> list[Any]:
    """The module's kernels that are under `triton.autotune`."""
    return [value for value in vars(module).values() if isinstance(value, Autotuner)]


def is_build_failure(error: BaseException) -> bool:
    """Whether Triton's compiler raised it, or the binary does not fit the GPU."""
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, triton.OutOfResources) or any(
        frame.f_code is triton.compile.__code__ for frame, _ in frames
    )


def build_launcher(binary: Any) -> None:
    """Put the binary's launcher in the disk cache, without a GPU: Triton 3.6 compiles one in C."""
    if binary.metadata.target.backend == "cuda":
        with suppress(Exception):  # It only saves time; the first launch reports a real failure.
            from triton.backends.nvidia.driver import CudaLauncher

            CudaLauncher(binary.src, binary.metadata)


def hash_compiler() -> None:
    """Triton hashes its own files before its first compilation. Forks inherit the result."""
    from triton.runtime.cache import triton_key

    triton_key()


def load(binary: Any) -> None:
    """Load a binary and its launcher on the current device."""
    binary._init_handles()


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
