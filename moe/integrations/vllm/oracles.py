"""Stand-ins for vLLM's oracles, the functions that pick a method's kernels as it is built.

Only the fp8 oracle takes a plugin's class. The others raise on a name that is not theirs.
"""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend

from moe.integrations.vllm.experts import MoeExperts

_COMPRESSED = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_CALLERS = {  # Each oracle, and the modules that call it for a method in `kinds`.
    "unquantized": ("fused_moe.unquantized_fused_moe_method",),
    "mxfp4": ("quantization.mxfp4", "quantization.online.mxfp4"),
    "deepseek_v4_mxfp4": ("quantization.mxfp4",),
    "mxfp8": ("quantization.modelopt", f"{_COMPRESSED}_w8a8_mxfp8", "quantization.online.mxfp8"),
    "nvfp4": ("quantization.modelopt", f"{_COMPRESSED}_w4a4_nvfp4", "quantization.online.nvfp4"),
    "w4a8": (f"{_COMPRESSED}_w4a8_fp8",),
    "int8": ("quantization.online.int8",),
    "wna16": (
        f"{_COMPRESSED}_wna16",
        "quantization.auto_awq",
        "quantization.auto_gptq",
        "quantization.modelopt",
        "quantization.moe_wna16",
        "quantization.online.int4",
    ),
}


def _unquantized(*arguments: Any, **keywords: Any) -> tuple[Any, type]:
    return UnquantizedMoeBackend.OOT, MoeExperts


def _quantized(*arguments: Any, **keywords: Any) -> tuple[Any, type]:
    """compressed-tensors' constructor allows one scale a row only if it hears of Marlin."""
    by_row = getattr(keywords.get("quant_config"), "strategy", None) == "channel"
    return WNA16MoEBackend.MARLIN if by_row else None, MoeExperts


def _find() -> Iterator[tuple[Any, str]]:
    for oracle, callers in _CALLERS.items():
        name = f"select_{oracle}_moe_backend"
        for caller in callers:
            module = importlib.import_module(f"vllm.model_executor.layers.{caller}")
            getattr(module, name)  # A name that has moved fails the import, as `interface` reports.
            yield module, name


_ORACLES = list(_find())


@contextmanager
def choosing_ours() -> Iterator[None]:
    with ExitStack() as restore:
        for module, name in _ORACLES:
            restore.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, _unquantized if "unquantized" in name else _quantized)
        yield
