"""Cache keys that do not depend on the order in which kernels are compiled.

Triton 3.6 adds a helper's global constants to its caller's key before it has looked for them, so
they count only if the helper was hashed for an earlier kernel. Another process, with another order,
then misses the disk cache. 3.9 does what this module does.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from triton.runtime.jit import DependenciesFinder

_stock_update = getattr(DependenciesFinder, "_update_hash", None)
_LOCK = threading.Lock()
_users = 0


@contextmanager
def steady_keys() -> Iterator[None]:
    """Meanwhile our helpers are hashed before their callers. Other people's keys stay the same."""
    _count(1)
    try:
        yield
    finally:
        _count(-1)


def _count(change: int) -> None:
    global _users
    with _LOCK:
        _users += change
        if _stock_update is not None:
            DependenciesFinder._update_hash = _update if _users else _stock_update


def _update(finder: Any, helper: Any) -> None:
    if helper.__module__.startswith("moe."):
        _ = helper.cache_key
    _stock_update(finder, helper)  # type: ignore[misc]
