"""Reading JSON strictly, and changing files that other processes use at the same time."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def read_json(
    path: Path, remedy: str = "correct it", *, allow_repeats: bool = False
) -> dict[str, Any]:
    """The JSON object in a file. Any failure is a ValueError that names the file.

    Args:
        path: The file, in UTF-8, UTF-16 or UTF-32, with or without a byte order mark.
        remedy: What the error advises if the content is at fault.
        allow_repeats: Take the last value of a key that appears twice, and do not refuse it.
    """
    try:
        # Given bytes, json detects the encoding.
        body = json.loads(path.read_bytes(), object_pairs_hook=None if allow_repeats else _unique)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}): {remedy}") from None
    if not isinstance(body, dict):
        raise ValueError(f"{path} holds a {type(body).__name__}, not a JSON object: {remedy}")
    return body


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes from changing the files in `path`'s folder, which is made if missing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def write_atomically(path: Path, text: str) -> None:
    """A reader finds the old text or the new, whenever this process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}-{os.urandom(4).hex()}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    body: dict[str, Any] = {}
    for key, value in pairs:
        if key in body:
            raise ValueError(f"key {key!r} appears twice")
        body[key] = value
    return body
