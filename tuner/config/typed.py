"""From overrides as people type them to Hydra's grammar. Nothing here imports torch.

Hydra would read `out=3.10` as a number, and refuse `out=run (2)` or `hw=H100`. What is in its
grammar already stays as it is, so translating twice changes nothing.
"""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from tuner.config.limits import MOST_BRACKETS, MOST_CHARACTERS, MOST_JOBS
from tuner.config.names import GROUPS, canonical
from tuner.config.schema import Config, group_files
from tuner.errors import TunerError

OVERRIDE = re.compile(r"([+~]*)([A-Za-z_][\w./@]*)=(.*)", re.DOTALL)

_QUOTED = r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")"""
_SWEEP = re.compile(r"(choice|range|glob|sort|shuffle|tag)\(.*\)")
_PLAIN_TEXT = re.compile(r"(?!(null|true|false|inf|nan)$)(\.{0,2}/|[a-z])[\w./-]*", re.A | re.I)
_RESOLVERS = ("oc.env:", "now:", "hydra:")


def for_hydra(words: Sequence[str], sweeping: bool = False) -> list[str]:
    """The words, with each override in Hydra's grammar. In a multirun, commas separate jobs."""
    translated = [_translate(word, sweeping) for word in words]
    if sweeping and math.prod(map(_jobs, translated)) > MOST_JOBS:
        raise TunerError(f"this multirun has more than the limit of {MOST_JOBS} jobs: split it")
    return translated


def as_typed(word: str) -> str:
    """An override without the quotes that only Hydra needs."""
    if (override := OVERRIDE.fullmatch(word)) and re.fullmatch(_QUOTED, override[3]):
        bare = f"{override[1]}{override[2]}={unquoted(override[3])}"
        return bare if override[3][1:-1] and _translate(bare, False) == word else word
    return word


def literal(key: str, text: str) -> str:
    """The override that sets `key` to `text`, whatever that holds."""
    reserved = re.fullmatch(_QUOTED, text) or "," in text or text == "null"
    return f"{key}={_quoted(text) if reserved and kinds().get(key) == 'path' else text}"


def unquoted(value: str) -> str:
    return _parse(f"x={value}").value() if re.fullmatch(_QUOTED, value) else value


@cache
def kinds() -> dict[str, str | None]:
    """Every override, with the kind of its field."""
    return {key: field.metadata.get("kind") for key, field in _fields()}


def _fields(config: Any = Config(), prefix: str = "") -> Iterator[tuple[str, Any]]:  # noqa: B008
    for field in fields(config):
        yield prefix + field.name, field
        if is_dataclass(inner := getattr(config, field.name)):
            yield from _fields(inner, f"{prefix}{field.name}.")


def _translate(word: str, sweeping: bool) -> str:
    if len(word) > MOST_CHARACTERS:
        raise TunerError(
            f"{word[:40]}... is longer than the limit of {MOST_CHARACTERS} characters: shorten it"
        )
    if word.lstrip("+~").startswith("="):
        raise TunerError(f"{word} lacks a name: write name=value, with no space")
    if not (override := OVERRIDE.fullmatch(word)):
        return word
    prefix, key, value = override.groups()
    key = key.lower() if key.lower() in kinds() else key
    if key == "model" and _names_a_checkpoint(value, sweeping):
        key = "hf_model"
    if (kind := kinds().get(key)) == "path":
        return f"{prefix}{key}={_path(key, value, sweeping)}"
    if sum(map(value.count, "[({")) > MOST_BRACKETS and not re.fullmatch(_QUOTED, value):
        raise TunerError(f"{key}= has more than the limit of {MOST_BRACKETS} brackets: use fewer")
    if "${" in value or (sweeping and _SWEEP.fullmatch(value)):
        return f"{prefix}{key}={value}"
    if (
        key.startswith("hydra/")
        and not sweeping
        and not isinstance(_parse(word).value(), str | list)
    ):
        raise TunerError(f"{word} names no choice: --hydra-help lists them")
    if key in GROUPS:
        value = ",".join(_preset(key, name) for name in _choices(key, value, sweeping))
    elif kind == "name":
        names = (_name(key, name) for name in _parts(value, sweeping))
        value = ",".join(name if name == "null" else _quoted(name, True) for name in names)
    elif kind == "names":
        value = re.sub(r"[A-Za-z][\w-]*", lambda name: _name(key, name[0]), value)
    if kind in ("names", "counts") and not sweeping and re.fullmatch(r"[\w-]+[, ][\w, -]*", value):
        value = f"[{','.join(value.replace(',', ' ').split())}]"
    return f"{prefix}{key}={value}"


def _parts(value: str, sweeping: bool) -> list[str]:
    """One value for each job, without quotes."""
    if not sweeping or not value.strip(","):
        return [unquoted(value)]
    return list(map(unquoted, re.findall(rf"{_QUOTED}(?=,|$)|(?:\([^()]*\)|[^,])+", value)))


def _path(key: str, value: str, sweeping: bool) -> str:
    if value == "null" and dict(_fields())[key].default is None:
        return value
    if sweeping and _SWEEP.fullmatch(value):
        return value
    exists = os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111 (they never raise)
    paths = _parts(value, sweeping and not exists)
    if key == "out" and not all(paths):
        raise TunerError("out= is empty: name a folder, or . for this one")
    if re.fullmatch(f"{_QUOTED}(,{_QUOTED})*" if sweeping else _QUOTED, value):
        return value
    if key == "routing" and not exists:
        paths = [p.lower() if p.lower() in ("uniform", "skewed") else p for p in paths]
    return ",".join(_quoted(path, True) for path in paths)


def _quoted(text: str, if_needed: bool = False) -> str:
    """Only `${...}` that names an override or one of Hydra's resolvers is interpolated."""

    def escaped(found: re.Match[str]) -> str:
        meant = found[2] and (found[2] in kinds() or found[2].startswith(_RESOLVERS))
        return found[0] if meant else found[1] + "\\" + found[0]

    if if_needed and (_PLAIN_TEXT.fullmatch(text) or text == "null"):
        return text if text != "null" else "'null'"
    text = re.sub(r"(?<!\\)(\\*)\$\{(?:([^${}]*)\})?", escaped, text)
    return QuotedString(text, Quote.single).with_quotes()


def _name(key: str, text: str) -> str:
    return canonical("dtype" if key == "dtype.format" else key, text) or text.lower()


def _choices(group: str, value: str, sweeping: bool) -> list[str]:
    if "," in value and not sweeping and not value.startswith("["):
        raise TunerError(f"{group}={value} names several: add --multirun for one job each")
    return _parts(value, sweeping)


def _preset(group: str, text: str) -> str:
    """A name that is not ours may lie in a folder of the user's, so Hydra judges it."""
    if name := canonical(group, text):
        return name
    if _PLAIN_TEXT.fullmatch(text) and "/" not in text:
        return text
    raise TunerError(f"{group}={text} is unknown: use one of {', '.join(group_files(group))}")


def _names_a_checkpoint(value: str, sweeping: bool) -> bool:
    """Whether `model=` was given what `hf_model=` takes."""

    def is_source(text: str) -> bool:
        local = os.path.isdir(text) and not canonical("model", text)  # noqa: PTH112
        return "/" in text or text.endswith(".json") or local

    return all(map(is_source, _parts(value, sweeping)))


def _jobs(word: str) -> int:
    if not OVERRIDE.fullmatch(word) or not (override := _parse(word)).is_discrete_sweep():
        return 1
    if "glob(" in word:  # Only Hydra's loader knows its choices, which are few.
        return 1
    return sum(1 for _ in islice(override.sweep_iterator(), MOST_JOBS + 1))


def _parse(word: str) -> Any:
    return OverridesParser.create().parse_overrides([word])[0]
