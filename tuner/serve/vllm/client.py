"""`vllm bench serve`, run in a worker that lives on: importing vLLM takes longer than a round."""

import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

CLI = "vllm.entrypoints.cli.main"


def preload() -> None:
    """Import all that the command needs, while the servers start."""
    _run(["bench", "serve", "--help"])


def run_benchmark(words: list[str], path: Path) -> dict[str, Any]:
    saving = ["--save-result", "--result-dir", str(path.parent), "--result-filename", path.name]
    path.unlink(missing_ok=True)
    _run([*words, "--disable-tqdm", *saving])
    return json.loads(path.read_bytes())


def _run(words: list[str]) -> None:
    # Its HTTP session would send loopback requests to the environment's proxy.
    os.environ.update(no_proxy="127.0.0.1", NO_PROXY="127.0.0.1")
    sys.argv = ["vllm", *words]
    try:
        runpy.run_module(CLI, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise RuntimeError(f"`vllm bench serve` exited with code {stop.code}") from None
    finally:
        sys.stdout.flush()
