"""Warp-specialised kernels for sm_90, in Gluon.

Gluon's interface is experimental, so nothing here imports it before a tile asks for it.
"""

import importlib
from typing import Any

import torch
import triton
from torch import Tensor
from triton.errors import TritonError

from moe.tiles.tile import Tile

STORE_ROWS = 64  # One warp group's share of a tile, and the height of a store.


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


def empty_rows(like: Tensor, rows: int, columns: int, dtype: torch.dtype, tile: Tile) -> Tensor:
    """Room for a GEMM's output. Hopper's descriptors start STORE_ROWS before the first row."""
    if tile.kernel != "hopper":
        return like.new_empty(rows, columns, dtype=dtype)
    return like.new_empty(STORE_ROWS + rows, columns, dtype=dtype)[STORE_ROWS:]
