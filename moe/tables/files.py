"""Reading JSON strictly, and changing files that other processes use at the same time."""

import fcntl
import json
import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

MOST_BYTES = 64 * 2**20
MOST_NESTING = 100
MOST_TOKENS = 2**31 - 1  # This is the largest token count that a file may have as a key.
_POLL_S = 0.02
_QUIET_S = 1.0  # A lock is held for one write, so a longer wait is worth a message.

_log = logging.getLogger("moe")
_deadline = ContextVar("deadline", default=math.inf)


class LockedError(OSError):
    """Another process kept a lock for longer than this one could wait."""


def read_json(
    path: Path,
    remedy: str = "correct it",
    *,
    allow_repeats: bool = False,
    most_bytes: int = MOST_BYTES,
) -> dict[str, Any]:
    """The JSON object in a file. Any failure is a ValueError that names the file.

    Args:
        path: The file, in UTF-8, UTF-16 or UTF-32, with or without a byte order mark.
        remedy: What the error advises if the content is at fault.
        allow_repeats: Take the last value of a key that appears twice, and do not refuse it.
        most_bytes: A larger file is refused unread.
    """
    body = parse_json(read_bytes(path, most_bytes), path, remedy, allow_repeats)
    if not isinstance(body, dict):
        raise ValueError(f"{path} holds a {type(body).__name__}, not a JSON object: {remedy}")
    return body


def read_bytes(path: Path, most_bytes: int = MOST_BYTES) -> bytes:
    """A file's content. One that is too large or cannot be read is a ValueError."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device
            data = b"" if size > most_bytes else file.read((size or most_bytes) + 1)
    except OSError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror}): check the path") from None
    if max(size, len(data)) > most_bytes:
        raise ValueError(
            f"{path} is larger than the limit of {most_bytes >> 20} MiB: check that it is the "
            "right file, or shorten it"
        )
    return data


def parse_json(data: bytes, path: Path, remedy: str, allow_repeats: bool = False) -> Any:
    """The value in `path`'s content."""
    try:
        # Given bytes, json detects the encoding.
        body = json.loads(data, object_pairs_hook=None if allow_repeats else _unique)
        if _nesting(body) <= MOST_NESTING:
            return body
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}): {remedy}") from None
    except RecursionError:
        pass
    raise ValueError(f"{path} is nested deeper than the limit of {MOST_NESTING} levels: {remedy}")


def token_count(key: str, least: int) -> int:
    """A key of a tuned file."""
    digits = key.strip()
    if not digits.isdecimal() or len(digits) > 20 or not least <= int(digits) <= MOST_TOKENS:
        raise ValueError(f'a key must be a token count up to {MOST_TOKENS}, such as "64"')
    return int(digits)


def user_path(text: str | os.PathLike[str]) -> Path:
    """With `~` expanded. `Path.expanduser` raises on a name such as `~old`, which is no user's."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes from changing the files in `path`'s folder, which is made if missing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / ".lock").open("a") as lock:
        take_lock(lock, str(path.parent))
        yield


def take_lock(file: IO[str], what: str) -> None:
    """Lock an open file until it is closed. A wait of more than a second is logged."""
    started, told = time.monotonic(), False
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        late = time.monotonic() > started + _QUIET_S
        if late and time.monotonic() > _deadline.get():
            raise LockedError(
                f"the time ran out while another process held the lock on {what}: end that "
                f"process (`fuser {file.name}` names it), or write to another folder"
            )
        if late and not told:
            _log.warning("Waiting for another process to release %s", what)
            told = True
        time.sleep(_POLL_S)


@contextmanager
def waiting_until(deadline: float) -> Iterator[None]:
    """In this context, waiting for a lock past this `time.monotonic()` raises LockedError."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def write_atomically(path: Path, text: str) -> None:
    """Replace a file so that a reader finds the old text or the new, even after a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}-{os.urandom(4).hex()}.partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _nesting(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, (dict, list))]:
        depth += 1
        level = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
    return depth


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    body: dict[str, Any] = {}
    for key, value in pairs:
        if key in body:
            raise ValueError(f"key {key[:40]!r} appears twice")
        body[key] = value
    return body
