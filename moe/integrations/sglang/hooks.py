"""SGLang's hook registry, with its failures raised. SGLang itself only logs them."""

import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

TESTED = "1.0.1"


def attach(target: str, hook: Callable[..., Any], when: HookType) -> None:
    """Apply `hook` to the function with the dotted name `target` now."""
    original = pkgutil.resolve_name(target)
    HookRegistry.register(target, hook, when)
    HookRegistry.apply_hooks()
    if pkgutil.resolve_name(target) is original:
        raise RuntimeError(unhooked(target))


def unhooked(target: str) -> str:
    return (
        f"moe could not hook {target}: use SGLang {TESTED}, list no other plugin that hooks it in "
        "SGLANG_PLUGINS, or drop --moe-runner-backend"
    )
