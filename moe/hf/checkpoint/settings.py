"""Reading the values of a `quantization_config`, and refusing those that are not supported."""

import re
import reprlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NoReturn

Settings = Mapping[str, Any]


def section(settings: Settings, key: str) -> Settings:
    """A nested object; empty if there is none."""
    value = settings.get(key)
    if value is not None and not isinstance(value, Mapping):
        _mistyped(key, value, "an object")
    return value or {}


def sections(settings: Settings, key: str) -> dict[str, Settings]:
    """A nested object of objects."""
    outer = section(settings, key)
    return {str(name): section(outer, name) for name in outer}


def names(settings: Settings, key: str) -> list[str]:
    value = settings.get(key) or []
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        _mistyped(key, value, "a list of names")
    return list(value)


def expect(scheme: str, settings: Settings, **allowed: tuple[Any, ...]) -> None:
    """Each key is absent, or has one of its allowed values, in any letter case."""
    for key, values in allowed.items():
        value = settings.get(key)
        if value is not None and (value.lower() if isinstance(value, str) else value) not in values:
            refuse(f"{scheme} with {key}={reprlib.repr(value)}")


@lru_cache(maxsize=2**16)  # `re` keeps 512, and a config may list more.
def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(
            f"the quantization_config has {reprlib.repr(text)}, which is no regular expression "
            f"({error}): correct it in the config"
        ) from None


def refuse(scheme: str) -> NoReturn:
    raise ValueError(
        f"the checkpoint's quantisation, {scheme}, is not supported: use a checkpoint of a kind "
        "that docs/models.md lists, or load the unquantised one and call layer.quantize()"
    )


def _mistyped(key: str, value: Any, kind: str) -> NoReturn:
    raise ValueError(f"the config has {key}={reprlib.repr(value)}: make it {kind}")
