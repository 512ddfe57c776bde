"""Warp-specialised kernels for sm_90, in Gluon.

Gluon's interface is experimental, so nothing here imports it before a tile asks for it.
"""

import importlib
from typing import Any

import triton

from moe.runtime.compile import is_build_failure


class HopperUnavailableError(RuntimeError):
    def __init__(self, cause: Exception) -> None:
        detail = str(cause).strip().rpartition("\n")[2] or type(cause).__name__
        super().__init__(f"Triton {triton.__version__} cannot build the Hopper kernels ({detail})")


def run(launcher: str, *args: Any) -> None:
    """Call one of `launchers`, turning a failure to build its kernel into one error."""
    try:
        launchers = importlib.import_module("moe.kernels.hopper.launchers")
    except (ImportError, AttributeError) as error:  # Gluon has moved a name.
        raise HopperUnavailableError(error) from error
    try:
        getattr(launchers, launcher)(*args)
    except Exception as error:
        if is_build_failure(error):
            raise HopperUnavailableError(error) from error
        raise
