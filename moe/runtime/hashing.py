"""Cache keys that do not depend on the order in which kernels are compiled.

Before 3.8, Triton adds a helper's global constants to its caller's key before it has looked for
them, so they count only if the helper was hashed for an earlier kernel. Another process, with
another order, then misses the disk cache. Later releases are left as they are.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from moe.runtime.versions import KEYS_DEPEND_ON_ORDER
from moe.torch_compat import find

_Finder = find("triton.runtime.jit:DependenciesFinder") if KEYS_DEPEND_ON_ORDER else None
_stock_update = getattr(_Finder, "_update_hash", None)
_LOCK = threading.Lock()
_users = 0


def steady_keys() -> AbstractContextManager[None]:
    """Within this context our helpers are hashed before their callers. Others are unaffected."""
    return nullcontext() if _stock_update is None else _patched()


@contextmanager
def _patched() -> Iterator[None]:
    _count(1)
    try:
        yield
    finally:
        _count(-1)


def _count(change: int) -> None:
    global _users
    with _LOCK:
        _users += change
        _Finder._update_hash = _update if _users else _stock_update  # type: ignore[union-attr]


def _update(finder: Any, helper: Any) -> None:
    if helper.__module__.startswith("moe."):
        _ = helper.cache_key
    _stock_update(finder, helper)  # type: ignore[misc]
