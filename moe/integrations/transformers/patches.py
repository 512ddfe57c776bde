"""Wraps methods of transformers and PEFT, where they offer no hook."""

import functools
import warnings
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any], without: str) -> None:
    """From now on `owner.name(...)` calls `around(method, ...)`. Wrapping twice changes nothing.

    If a release has renamed the method, a warning says so, and what happens `without` it.
    """
    method = getattr(owner, name, None)
    if method is None:
        warn_of_change(f"{owner.__name__}.{name} is gone", without)
    elif around not in (arounds := getattr(method, "moe_wrappers", ())):

        @functools.wraps(method)
        def wrapped(*args: Any, **keywords: Any) -> Any:
            return around(method, *args, **keywords)

        wrapped.moe_wrappers = (*arounds, around)  # type: ignore[attr-defined]
        setattr(owner, name, wrapped)


def warn_of_change(change: str, effect: str) -> None:
    warnings.warn(
        f"{change} in the installed release, so {effect}: upgrade moe-triton", stacklevel=1
    )
