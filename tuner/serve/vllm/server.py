"""One `vllm serve` process with all that it starts, and what its log says."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from tuner.errors import printable
from tuner.serve.vllm.client import CLI

HOST = "127.0.0.1"
# A guard in the server's process group kills it when our pipe closes, even if we die by SIGKILL.
_GUARDED = 'exec 3<&0; (trap "" TERM; read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-'
_PATIENCE_S = 15
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_ERROR = re.compile(r"\b\w*(?:Error|Exception): .*|\berror: .*")
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|Free memory on device", re.IGNORECASE)


class StartError(Exception):
    pass


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [it.getsockname()[1] for it in sockets]


class Server:
    def __init__(
        self, words: Sequence[str], port: int, environment: Mapping[str, str], log: Path
    ) -> None:
        self.port, self._log, self._began = port, log, time.monotonic()
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as file:
            self._process = subprocess.Popen(
                ["sh", "-c", _GUARDED, "sh", sys.executable, "-m", CLI, *words],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=subprocess.STDOUT,
                env=environment,
                start_new_session=True,
            )

    def wait_until_ready(self, timeout_s: float) -> None:
        while not self._healthy():
            if (code := self._process.poll()) is not None:
                raise StartError(self.cause() or f"it exited with code {code}")
            if time.monotonic() - self._began > timeout_s:
                raise StartError(f"not ready in {timeout_s:g} s; raise serve.start_timeout_s")
            time.sleep(0.2)

    def interrupt(self) -> None:
        """Ask it to stop, without waiting."""
        if self._process.stdin and not self._process.stdin.closed:  # The guard holds the group.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGTERM)

    def stop(self) -> None:
        try:
            self.interrupt()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_PATIENCE_S)
        finally:
            self._process.communicate()  # It closes the guard's pipe.

    def cause(self) -> str | None:
        """The error that stopped it. The front end's own only points at the engine's."""
        errors = [it for it in _ERROR.findall(self._text()) if "See root cause" not in it]
        return printable(errors[-1].strip()[:400]) if errors else None

    def ran_out_of_memory(self) -> bool:
        return bool(_OUT_OF_MEMORY.search(self._text()))

    def facts(self) -> dict[str, Any]:
        text = self._text()

        def found(pattern: str) -> list[str]:
            return list(dict.fromkeys(re.findall(pattern, text)))

        weights = found(r"Model loading took ([\d.]+) GiB")
        cache = found(r"KV cache size: ([\d,]+) tokens")
        return {
            "experts": found(r" moe +\| +\d+ \| (\w+)"),
            "tiles": found(r"(?:Using configuration|kernels, with tiles) from (.*E=.*\.json)"),
            "weights_gib": float(weights[0]) if weights else None,
            "kv_cache_tokens": int(cache[0].replace(",", "")) if cache else None,
            "declined": found(r"--moe-backend \w+ (?:leaves|runs) experts .*"),
            "late_compiles": found(r"JIT compilation during inference: (\w+)"),
        }

    def _text(self) -> str:
        return _COLOURS.sub("", self._log.read_text(encoding="utf-8", errors="replace"))

    def _healthy(self) -> bool:
        try:
            with closing(HTTPConnection(HOST, self.port, timeout=5)) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
