"""Imports the back end, and checks that vLLM is still what it was written for."""

import functools
import importlib
import inspect
from collections.abc import Iterator
from types import ModuleType

from moe.tables.server_names import VLLM

LAYERS = "vllm.model_executor.layers.fused_moe"
_ONLINE = "vllm.model_executor.layers.quantization.online.moe_base"
_CALLED = {  # We call or read these members without overriding them.
    (f"{LAYERS}.modular_kernel", "FusedMoEExpertsModular"): ("post_gemm2_hook",),
    (LAYERS, "RoutedExperts"): (
        "_get_quant_method",
        "_expert_routing_tables",
        "_map_global_expert_id_to_local_expert_id",
    ),
    (_ONLINE, "OnlineMoEMethodBase"): ("quantize_weights", "release_requantization_source_weights"),
}
_NEWER = ("_supports_expert_bias",)  # vLLM 0.35 does not ask.


@functools.cache
def load_backend() -> ModuleType:
    """The module `selection`, once vLLM's names, signatures and behaviour have passed."""
    try:
        from moe.integrations.vllm import probes, selection, updates

        updates.hook_loaders()
        difference = next(_differences(), None) or next(probes.changed_behaviour(), None)
    except (ImportError, AttributeError, TypeError) as error:
        raise RuntimeError(moved(str(error))) from error
    if difference:
        raise RuntimeError(moved(difference))
    return selection


def moved(difference: str) -> str:
    version = getattr(importlib.import_module("vllm"), "__version__", "of unknown version")
    return (
        f"--moe-backend moe and its variants do not work with vLLM {version}: {difference}. They "
        f"were tested with vLLM {VLLM.tested}: install that release, or drop the flag"
    )


def _differences() -> Iterator[str]:
    from moe.integrations.vllm.experts import MoeExperts
    from moe.integrations.vllm.method import Served, WeightOnly

    for (module, owner), names in _CALLED.items():
        theirs = getattr(importlib.import_module(module), owner)
        yield from (f"{owner} has no {name}" for name in names if not hasattr(theirs, name))
    experts = MoeExperts.__bases__[0]
    for name in sorted(MoeExperts.__abstractmethods__):
        yield f"{experts.__name__} asks for a new method, {name}"
    method = importlib.import_module(LAYERS).FusedMoEMethodBase
    overridden = [it for it in _members(MoeExperts) if it not in MoeExperts.OWN_METHODS]
    yield from _changed_members(MoeExperts, experts, overridden)
    yield from _changed_members(Served, method, ["process_weights_after_loading"])
    yield from _changed_members(WeightOnly, method, _members(WeightOnly))


def _members(owner: type) -> list[str]:
    return [name for name, it in vars(owner).items() if callable(it) or isinstance(it, property)]


def _changed_members(ours: type, theirs: type, names: list[str]) -> Iterator[str]:
    for name in names:
        if hasattr(theirs, name):
            if (now := _parameters(theirs, name)) != _parameters(ours, name):
                yield f"{theirs.__name__}.{name} now takes ({', '.join(now)})"
        elif name not in _NEWER:
            yield f"{theirs.__name__} has no {name}"


def _parameters(owner: type, name: str) -> list[str]:
    member = getattr(owner, name)
    return list(inspect.signature(member).parameters) if callable(member) else []
