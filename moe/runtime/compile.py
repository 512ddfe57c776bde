"""Lists, compiles and loads kernels without running them, for any GPU."""

import hashlib
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
import triton

from moe.runtime.launch import COMPILING, INTERPRETED, build, diverted, load
from moe.runtime.versions import LAUNCHER_IS_SHARED
from moe.tiles.gpu import Gpu
from moe.torch_compat import find

_MOST_THREADS = 16  # About a sixth of a compilation holds the GIL, so more would only wait.


def warm_up(dry_run: Callable[[], object], device: torch.device) -> int:
    """Compile side by side and load the kernels that `dry_run` launches; return their number.

    It is called twice and must launch on meta tensors, at best the largest kernels first.
    """
    if device.type != "cuda" or INTERPRETED:
        return 0
    with torch.cuda.device(device):
        with compile_in_threads(lambda: torch.cuda.set_device(device)):
            dry_run()
        with compile_only() as launched:  # A kernel that failed to compile raises here.
            dry_run()
        binaries = list({id(binary): binary for binary in launched}.values())
        with _threads() as pool:
            pool.map(build_launcher, binaries)
        for binary in binaries:
            load(binary)
    return len(binaries)


@contextmanager
def compile_in_threads(prepare_thread: Callable[[], object] | None = None) -> Iterator[None]:
    """Make launches start their compilation and return. On leaving, all are in Triton's cache.

    Triton's passes, LLVM and ptxas run without the GIL. Threads also suit a server's worker, which
    may be daemonic and hold a CUDA context, so that it cannot safely have child processes.
    A failure is raised by the next launch of that kernel.
    """

    def start(kernel: Any, grid: tuple[int, ...], options: dict[str, Any], *args: Any) -> None:
        kernel.run(*args, grid=grid, warmup=True, **options)

    with COMPILING, _front_ends_in_turn(), _threads(prepare_thread) as pool, ExitStack() as stack:
        try:
            stack.enter_context(triton.AsyncCompileMode(pool, ignore_errors=True))
        except (AttributeError, TypeError, RuntimeError):  # The mode has changed, or is on.
            stack.enter_context(diverted(lambda *launch: None))
        else:
            stack.enter_context(diverted(start))
        yield


def _front_ends_in_turn() -> AbstractContextManager[Any]:
    """Triton's front end is Python, so threads that share the GIL would all finish it late.

    Taking turns lets the first kernels go on to the stages that run side by side.
    """
    generator, turn = find("triton.compiler.code_generator"), threading.RLock()
    if (stock := getattr(generator, "ast_to_ttir", None)) is None:
        return nullcontext()

    def in_turn(*args: Any, **options: Any) -> Any:
        with turn:
            return stock(*args, **options)

    return patch.object(generator, "ast_to_ttir", in_turn)


def _threads(prepare: Callable[[], object] | None = None) -> ThreadPoolExecutor:
    count = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    return ThreadPoolExecutor(count, "moe-compile", prepare)


@contextmanager
def compile_only(absent: Gpu | None = None) -> Iterator[list[Any]]:
    """Make launches compile and not run, so that they accept meta tensors; yields the binaries.

    They are built for the current device, or for an `absent` GPU. The latter swaps Triton's driver
    for the whole process meanwhile.
    """
    compiled: list[Any] = []
    with ExitStack() as stack:
        if absent is not None:
            driver = triton.runtime.driver
            # Reading the public `active` would start the real driver. None stands for the default.
            stack.callback(driver.set_active, getattr(driver, "_active", None))
            driver.set_active(_AbsentDriver(absent))
        stack.enter_context(diverted(lambda *launch: compiled.append(build(*launch))))
        yield compiled


@contextmanager
def listing(gpu: Gpu) -> Iterator[dict[str, Callable[[], Any]]]:
    """Make every Triton launch in the process, ours or not, neither compile nor run.

    It yields the distinct kernels in the order of their launches: under a key that is the same in
    every process, a function that compiles the kernel into the disk cache and returns its binary.
    Triton's public hook cannot serialise our kernels' constants, so this patches its JIT. If
    that has changed, each kernel is compiled as it is listed.
    """
    kernels: dict[str, Callable[[], Any]] = {}
    jit = triton.JITFunction
    run, do_compile = jit.run, getattr(jit, "_do_compile", None)

    def never_launch(function: Any, *args: Any, **options: Any) -> Any:
        binary = run(function, *args, **options | {"warmup": True})
        if do_compile is None:
            kernels.setdefault(binary.hash, lambda: binary)
        return binary

    def defer(function: Any, key: str, signature: Any, device: Any, *args: Any) -> None:
        def compile() -> Any:
            with compile_only(gpu):
                binary = do_compile(function, key, signature, device, *args)  # type: ignore[misc]
            del function.device_caches[device][0][key]  # A remembered kernel would go unlisted.
            return binary

        name = f"{function.__module__} {function.__name__} {key}"
        kernels.setdefault(hashlib.sha256(name.encode()).hexdigest(), compile)

    deferring: dict[str, Any] = {} if do_compile is None else {"_do_compile": defer}
    with compile_only(gpu), patch.multiple(jit, run=never_launch, **deferring):
        yield kernels


@contextmanager
def every_configuration() -> Iterator[None]:
    """Make autotuned kernels compile all their configurations, and time none."""

    def compile_all(kernel: Any, *args: Any, warmup: bool, **options: Any) -> Any:
        return kernel.warmup(*args, **options)

    with patch.object(triton.runtime.Autotuner, "run", compile_all):
        yield


def autotuned_kernels(module: ModuleType) -> list[Any]:
    """The module's kernels that are under `triton.autotune`."""
    return [it for it in vars(module).values() if isinstance(it, triton.runtime.Autotuner)]


def is_build_failure(error: BaseException) -> bool:
    """Whether Triton's compiler raised it, or the binary does not fit the GPU."""
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, triton.OutOfResources) or any(
        frame.f_code is triton.compile.__code__ for frame, _ in frames
    )


def build_launcher(binary: Any) -> None:
    """Put the binary's launcher in the disk cache, without a GPU: Triton 3.6 compiles one in C."""
    if not LAUNCHER_IS_SHARED and binary.metadata.target.backend == "cuda":
        with suppress(Exception):  # It only saves time; the first launch reports a real failure.
            from triton.backends.nvidia.driver import CudaLauncher

            CudaLauncher(binary.src, binary.metadata)


def hash_compiler() -> None:
    """Triton hashes its own files before its first compilation. Forks inherit the result."""
    from triton.runtime.cache import triton_key

    triton_key()


class _AbsentDriver:
    def __init__(self, gpu: Gpu) -> None:
        from triton.backends.compiler import GPUTarget

        self.target = (
            GPUTarget("hip", gpu.arch, 64) if gpu.is_amd else GPUTarget("cuda", gpu.capability, 32)
        )

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> Any:
        return self.target  # Triton keeps its binaries by device.

    def get_current_stream(self, device: Any) -> int:
        return 0
