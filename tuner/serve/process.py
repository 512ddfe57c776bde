"""One server's process on loopback, with all the processes that it starts."""

import re
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from tuner.errors import printable
from tuner.serve.engines import HOST

# A guard in the server's process group kills it when our pipe closes, even if we die by SIGKILL.
_GUARDED = 'exec 3<&0; (trap "" TERM; read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-'
_PATIENCE_S = 15
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_ERROR = re.compile(r"\b\w*(?:Error|Exception): .*|\berror: .*")
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|Free memory on device|leave no GPU memory", re.IGNORECASE
)


class StartError(Exception):
    """A server exited, or was not ready in time."""


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [it.getsockname()[1] for it in sockets]


class ServerProcess:
    """It runs `python -m module words`, which must answer /health on `port` once it is ready."""

    def __init__(
        self,
        module: str,
        words: Sequence[str],
        port: int,
        environment: Mapping[str, str],
        log: Path,
    ) -> None:
        self.port, self._log, self._began = port, log, time.monotonic()
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as file:
            self._process = subprocess.Popen(
                ["sh", "-c", _GUARDED, "sh", sys.executable, "-m", module, *words],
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
        """Ask it to stop, without waiting. It then stops its own workers."""
        self._process.terminate()

    def stop(self) -> None:
        try:
            self.interrupt()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_PATIENCE_S)
        finally:
            self._process.communicate()  # It closes the guard's pipe.

    def cause(self) -> str | None:
        """The error that stopped it. vLLM's last one only refers to an earlier one."""
        errors = [it for it in _ERROR.findall(self.log_text()) if "See root cause" not in it]
        return printable(errors[-1].strip()[:400]) if errors else None

    def ran_out_of_memory(self) -> bool:
        return bool(_OUT_OF_MEMORY.search(self.log_text()))

    def log_text(self) -> str:
        return _COLOURS.sub("", self._log.read_text(encoding="utf-8", errors="replace"))

    def _healthy(self) -> bool:
        try:
            with closing(HTTPConnection(HOST, self.port, timeout=5)) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
