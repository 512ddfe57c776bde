"""Warp-specialised kernels for sm_90, in Gluon.

Gluon's interface is experimental, so nothing here imports it before a tile asks for it.
"""

import importlib
from typing import Any

import triton
from triton.errors import TritonError


class HopperUnavailableError(RuntimeError):
    def __init__(self, cause: Exception) -> None:
        detail = str(cause).strip().rpartition("\n")[2] or type(cause).__name__
        super().__init__(f"Triton {triton.__version__} cannot build the Hopper kernels ({detail})")


def run(launcher: str, *args: Any) -> None:
    """Call one of `launchers`, turning any failure to build its kernel into one error."""
    try:
        getattr(importlib.import_module("moe.kernels.hopper.launchers"), launcher)(*args)
    except (ImportError, AttributeError, TypeError, RuntimeError, TritonError) as error:
        if "CUDA" in str(error):  # The kernel was built, and the device failed.
            raise
        raise HopperUnavailableError(error) from error
