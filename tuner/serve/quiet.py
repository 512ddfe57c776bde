"""Keeps a server from timing its own kernels while others start on the same GPU.

It would otherwise pick slower ones, and the comparison would flatter the others.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_VARIABLE = "MOE_SERVE_START_LOCK"


@contextmanager
def others_starting(path: Path) -> Iterator[dict[str, str]]:
    """Yields environment variables under which `wait_for_quiet` blocks until this context ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield {_VARIABLE: str(path.resolve())}


def wait_for_quiet() -> None:
    if path := os.environ.get(_VARIABLE):
        with Path(path).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
