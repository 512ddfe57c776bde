"""Imports the back end, and checks that vLLM's interface is the one that it was written for."""

import functools
import importlib
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from moe.tables.server_names import VLLM

LAYERS = "vllm.model_executor.layers.fused_moe"


@functools.cache
def load_backend() -> ModuleType:
    try:
        backend = importlib.import_module("moe.integrations.vllm.selection")
        difference = next(_differences(backend), None)
    except (ImportError, AttributeError, TypeError) as error:
        raise RuntimeError(moved(str(error))) from error
    if difference:
        raise RuntimeError(moved(difference))
    return backend


def moved(difference: str) -> str:
    version = getattr(importlib.import_module("vllm"), "__version__", "of unknown version")
    return (
        f"--moe-backend moe and moe_bf12 do not work with vLLM {version}: {difference}. They were "
        f"tested with vLLM {VLLM.tested}: install that release, or drop the flag"
    )


def _differences(backend: Any) -> Iterator[str]:
    layers = importlib.import_module(LAYERS)
    for ours, called in (
        (backend.MoeExperts, ("post_gemm2_hook", "a1_scale", "w1_scale", "w1_bias", "block_shape")),
        (backend.UnquantizedMethod, ("_init_moe_kernel",)),
    ):
        theirs = ours.__base__
        for name in sorted(ours.__abstractmethods__):
            yield f"{theirs.__name__} asks for a new method, {name}"
        overridden = [
            name for name, it in vars(ours).items() if callable(it) or isinstance(it, property)
        ]
        for name in (*called, *(name for name in overridden if name not in ours.OWN_METHODS)):
            if not hasattr(theirs, name):
                yield f"{theirs.__name__} has no {name}"
            elif (now := _parameters(theirs, name)) != _parameters(ours, name):
                yield f"{theirs.__name__}.{name} now takes ({', '.join(now)})"
    if not hasattr(layers.RoutedExperts, "_get_quant_method"):
        yield "RoutedExperts has no _get_quant_method"


def _parameters(owner: type, name: str) -> list[str]:
    member = getattr(owner, name)
    return list(inspect.signature(member).parameters) if callable(member) else []
