"""The kinds of override. A field's kind tells the command line how to read what was typed."""

from collections.abc import Collection
from copy import copy
from dataclasses import field
from typing import Any

from tuner.errors import TunerError


def path_field(default: str | None = None) -> Any:
    """A path, or other text, that is kept as typed."""
    return _field("path", default)


def name_field(default: str | None = None) -> Any:
    """A name in lower case, which may be typed in any."""
    return _field("name", default)


def names_field(default: str | list[str] | None = None) -> Any:
    """One such name or a list, whose brackets may be left out."""
    return _field("names", default)


def counts_field(default: list[int] | None = None) -> Any:
    """One whole number or a list, whose brackets may be left out."""
    return _field("counts", default)


def as_list(given: Any) -> list[Any]:
    """An override that is one value or a list of them, as a list without repeats."""
    values = given if isinstance(given, list | tuple) else [given]
    return list({repr(value): value for value in values}.values())  # They may be unhashable.


def chosen(
    option: str, given: Any, choices: Collection[str], default: Collection[str]
) -> list[str]:
    """A `bench.*` override that is one name or several, as a list."""
    if given is None:
        return list(default)
    names = as_list(given)
    for name in names:
        if name not in list(choices):
            raise TunerError(f"bench.{option}={name}: choose from {', '.join(choices)}")
    return names


def _field(kind: str, default: Any) -> Any:
    if isinstance(default, list):
        return field(default_factory=lambda: copy(default), metadata={"kind": kind})
    return field(default=default, metadata={"kind": kind})
