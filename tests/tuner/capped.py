"""Runs commands of the tuner under a cap on memory and time, and prints how each ended.

python -m tests.tuner.capped FILE, where FILE holds a JSON list of argument lists.
"""

import contextlib
import io
import json
import resource
import sys
from pathlib import Path

import tuner.config.compose  # noqa: F401 (torch's own needs are not the subject)
from tuner.__main__ import main

MEMORY, SECONDS = 2**30, 60


def run(words):
    sys.argv[1:] = words
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            status = main()
        except SystemExit as exit:
            status = exit.code
    return status, errors.getvalue()


if __name__ == "__main__":
    commands = json.loads(Path(sys.argv[1]).read_text())
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS,) * 2)
    print(json.dumps(list(map(run, commands))))
