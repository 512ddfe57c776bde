"""Compiles FlashInfer's CuTe DSL kernels side by side, and keeps them on disk.

By itself it compiles one at a time, for seconds each, and again in every process.
"""

import hashlib
import multiprocessing
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, NamedTuple

from moe.tables.files import take_lock, user_path
from tuner.workers.processes import worker_count

FIRST_GEMM = "sm90_contiguous_gather_grouped_gemm_act_fusion"
SECOND_GEMM = "sm90_contiguous_grouped_gemm_finalize_fusion"
_PACKAGE = "flashinfer.fused_moe.cute_dsl"
_COMPILERS = {
    FIRST_GEMM: "_get_compiled_gather_kernel",
    SECOND_GEMM: "_get_compiled_finalize_kernel",
}
# Arguments that the compiler takes only as examples, as it does the addresses.
_DYNAMIC = ("orig_m", "permuted_m", "n", "k", "num_experts", "num_tokens", "out_rows", "stream")
_WITHOUT_GPU = {
    "CUDA_VISIBLE_DEVICES": "",  # A process that has started CUDA cannot fork.
    "CUTE_DSL_ARCH": "sm_90a",
    "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
}

_loaded: dict[Path, Any] = {}
_listings: list[list["Kernel"]] = []


class Kernel(NamedTuple):
    gemm: str
    arguments: dict[str, Any]

    @property
    def path(self) -> Path:
        static = [
            (name, value)
            for name, value in sorted(self.arguments.items())
            if name not in _DYNAMIC and not name.endswith("_ptr")
        ]
        return _folder() / f"{hashlib.sha256(repr((self.gemm, static)).encode()).hexdigest()}.o"

    def build(self) -> None:
        if not self.path.exists():
            draft = self.path.with_suffix(f".{os.getpid()}")
            compiled = _compilers()[self.gemm](**self.arguments)
            compiled.export_to_c(object_file_path=str(draft), function_name="func")
            draft.replace(self.path)


def module(name: str) -> Any:
    """One of FlashInfer's MoE modules, with its kernels coming from the disk."""
    _compilers()
    return import_module(f"{_PACKAGE}.{name}")


@contextmanager
def compiling_together() -> Iterator[None]:
    """Calls within the block only list their GEMM kernels, which then compile on all cores."""
    kernels: list[Kernel] = []
    _listings.append(kernels)
    try:
        yield
    finally:
        _listings.pop()
    build_all(kernels)


def build_all(kernels: list[Kernel]) -> None:
    """This only saves time: a kernel that fails here fails again, with its reason, when called."""
    if all(kernel.path.exists() for kernel in kernels):
        return
    with (_folder() / "lock").open("w") as lock:
        take_lock(lock, str(_folder()))  # Another process may be compiling the same ones.
        if missing := {kernel.path: kernel for kernel in kernels if not kernel.path.exists()}:
            subprocess.run(
                [sys.executable, "-c", f"from {__name__} import _serve; _serve()"],
                input=pickle.dumps(list(missing.values())),
                env=os.environ | _WITHOUT_GPU | {"PYTHONPATH": os.pathsep.join(sys.path)},
                check=False,
            )


@cache
def _compilers() -> dict[str, Callable[..., Any]]:
    """FlashInfer's compiling functions. It has no hook for a cache, so this replaces them."""
    found = {}
    for gemm, name in _COMPILERS.items():
        source = import_module(f"{_PACKAGE}.{gemm}")
        found[gemm] = getattr(source, name)
        setattr(source, name, partial(_load, gemm))
    return found


def _load(gemm: str, **arguments: Any) -> Callable[..., Any]:
    kernel = Kernel(gemm, arguments)
    if _listings:
        _listings[-1].append(kernel)
        return lambda *_: None
    if (path := kernel.path) not in _loaded:
        kernel.build()
        library = import_module("cutlass.cute").runtime.load_module(str(path), enable_tvm_ffi=True)
        _loaded[path] = library["func"], library  # The function dies with its library.
    return _loaded[path][0]


@cache
def _folder() -> Path:
    releases = map(metadata.version, ("flashinfer-python", "nvidia-cutlass-dsl"))
    home = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = home / "moe" / "-".join(["flashinfer", *releases])
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _serve() -> None:
    _compilers()
    kernels = pickle.load(sys.stdin.buffer)
    with multiprocessing.get_context("fork").Pool(worker_count(len(kernels))) as pool:
        pool.map(Kernel.build, kernels, chunksize=1)  # It finishes the others before it raises.
