"""The servers that `serve.engine` names, and the programs that start and benchmark them."""

from dataclasses import dataclass

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Program:
    module: str  # It runs as `python -m module`, so that it has the tuner's own environment.
    script: str | None = None  # the shorter command that users know it by

    @property
    def command(self) -> list[str]:
        return [self.script] if self.script else ["python", "-m", self.module]


@dataclass(frozen=True)
class Engine:
    title: str
    server: Program
    client: Program
    subcommand: tuple[str, ...] = ()  # the client's, for its serving benchmark

    @property
    def benchmark(self) -> str:
        return " ".join([*self.client.command, *self.subcommand])


_VLLM = Program("vllm.entrypoints.cli.main", "vllm")
ENGINES = {
    "vllm": Engine("vLLM", _VLLM, _VLLM, ("bench", "serve")),
    "sglang": Engine(
        "SGLang", Program("tuner.serve.sglang.launcher"), Program("sglang.benchmark.server_traffic")
    ),
}
