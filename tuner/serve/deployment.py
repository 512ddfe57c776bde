"""One server of a comparison: its commands, its environment, and what its log says."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch

from moe.tables.lookup import FOLDER_VARIABLE
from tuner.config.job import Job
from tuner.serve.backends import DEFAULT, is_ours
from tuner.serve.checkpoint import ServedModel
from tuner.serve.client import bypassing_proxy
from tuner.serve.engines import ENGINES, HOST, Engine

_SPECIAL_TOKENS = 16  # room for those that a tokenizer adds
_BLOCK = 128  # tokens in a block of the KV cache, for the attention kernels with the largest
_OVERHEAD = 3 * 2**30  # a server's CUDA context, activations and graphs
_WARM_UP_TOKENS = 16
_WARMED = r"moe compiled \d+ (\w+) kernels"


@dataclass(eq=False)
class Deployment(ABC):
    backend: str
    job: Job
    model: ServedModel
    folder: Path  # for its log and the benchmark's files
    shares: bool = False  # whether its KV cache has a fixed size, to leave room for other servers
    result: dict[str, Any] = field(default_factory=dict)  # its part of the saved record

    tiles_variable: ClassVar[str]  # It names the folder of the server's own tuned files.
    plugin_group: ClassVar[str]  # The server loads the entry points in this group.

    @abstractmethod
    def serve_words(self, port: int) -> list[str]:
        """The server's arguments."""

    @abstractmethod
    def saving_words(self, path: Path) -> list[str]:
        """The benchmark's arguments that make it write its figures to `path` as JSON."""

    @abstractmethod
    def _bench_flags(self) -> Mapping[str, Any]:
        """The benchmark's flags that differ between the servers."""

    @abstractmethod
    def _own_variables(self) -> dict[str, str]:
        """What else the server needs, to stay on loopback and to log what the report reads."""

    @abstractmethod
    def _own_facts(self, log: str) -> dict[str, Any]:
        """`experts`, `weights_gib` and `kv_cache_tokens`, and more if the log has it."""

    @property
    def engine(self) -> Engine:
        return ENGINES[self.job.serve.engine]

    @property
    def log(self) -> Path:
        return self.folder / f"{self.backend}.log"

    @property
    def request_tokens(self) -> int:
        return self.job.serve.input_len + self.job.serve.output_len + _SPECIAL_TOKENS

    @property
    def cache_tokens(self) -> int:
        """A KV cache size at which no request waits. The servers reserve one or two blocks."""
        return (-(-self.request_tokens // _BLOCK) * max(self.job.serve.concurrencies) + 2) * _BLOCK

    @property
    def gpu_bytes(self) -> int | None:
        """The memory that it needs on each GPU when it shares them, with unpacked weights."""
        if self.model.weight_bytes is None or self.model.cache_bytes_per_token is None:
            return None
        cache = self.cache_tokens * self.model.cache_bytes_per_token
        return self.model.weight_bytes + cache + _OVERHEAD

    def bench_words(self, port: int, concurrency: int, round: int | None) -> list[str]:
        """A round has the same prompts for all back ends. None is a short round, to warm up."""
        options, warming = self.job.serve, round is None
        length = min(options.output_len, _WARM_UP_TOKENS) if warming else options.output_len
        flags = {
            "model": self.model.source,
            "host": HOST,
            "port": port,
            "random-input-len": options.input_len,
            "random-output-len": length,
            "max-concurrency": concurrency,
            "num-prompts": concurrency * (1 if warming else options.waves),
            "temperature": 0,
            "seed": self.job.seed + (round or 0),
        }
        return [*self.engine.subcommand, *as_words({**flags, **self._bench_flags()})]

    def figures(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The benchmark's figures, under the names that `vllm bench serve` gives them."""
        return saved

    def variables(self) -> dict[str, str]:
        """The variables that the report shows. Tuned files under `out` outrank the user's."""
        if self.backend == DEFAULT:
            return {}
        ours, shape = is_ours(self.backend), self.job.shape
        name = FOLDER_VARIABLE if ours else self.tiles_variable
        folder = self.job.out / "tuned" / ("moe" if ours else self.job.serve.engine)
        users = os.environ.get(name)
        size = shape.intermediate_size if users else "*"  # The servers pad some sizes.
        if any(folder.rglob(f"E={shape.num_experts},N={size},*.json")):
            return {name: str(folder.resolve())}
        return {name: users} if users else {}

    def environment(self) -> dict[str, str]:
        local = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        environment = local | dict(os.environ) | bypassing_proxy() | {"PYTHONUNBUFFERED": "1"}
        environment |= self._own_variables() | self.variables()
        if self.backend == DEFAULT:
            environment.pop(self.tiles_variable, None)
        if first := torch.device(self.job.device or "cpu").index:  # `hw=` chose a later GPU.
            names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            names = names if names[0] else [str(i) for i in range(torch.cuda.device_count())]
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(names[first:])
        return environment

    def facts(self, log: str) -> dict[str, Any]:
        """What the server's log says about the kernels that run and the memory that they take."""
        sources = "Using configuration|MoE kernel config|kernels, with tiles"
        return {
            "formats": find_all(_WARMED, log),
            "tiles": find_all(rf"(?:{sources}) from (.*E=.*\.json)", log),
            "declined": find_all(r"--moe(?:-runner)?-backend \w+ (?:leaves|runs) experts .*", log),
            "late_compiles": [],
            **self._own_facts(log),
        }

    def objection(self, log: str) -> str | None:
        """Why a server that has started must not be timed."""
        if is_ours(self.backend) and not re.search(_WARMED, log):
            reason = next(iter(self.facts(log)["declined"]), "its log does not say why")
            return f"runs none of our kernels: {reason}"
        return None


def as_words(flags: Mapping[str, Any]) -> list[str]:
    """A flag whose value is True stands alone. One whose value is False or None is left out."""
    words = []
    for name, value in flags.items():
        if value is not None and value is not False:
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


def find_all(pattern: str, log: str) -> list[str]:
    """The distinct matches, since every rank logs the same lines."""
    return list(dict.fromkeys(re.findall(pattern, log)))


def find_number(pattern: str, log: str, kind: type) -> Any:
    return kind(found[1].replace(",", "")) if (found := re.search(pattern, log)) else None
