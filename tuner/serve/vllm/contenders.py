"""Each back end's commands, and which servers share the GPUs."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from moe.tables.lookup import FOLDER_VARIABLE
from tuner.config.job import Job
from tuner.config.serve import BACKENDS
from tuner.errors import TunerError
from tuner.serve.vllm.model import DTYPES, Model
from tuner.serve.vllm.server import HOST
from tuner.targets.server.vllm import VllmTarget

_SPECIAL_TOKENS = 16  # room for those that a tokenizer adds
_BLOCK = 128  # tokens in a block of the KV cache: 64 by default, 128 for some attention kernels
_OVERHEAD = 3 * 2**30  # a server's CUDA context, activations and graphs
_RANDOM_WEIGHTS = (
    "--load-format", "moe_random",
    "--worker-extension-cls", "tuner.serve.vllm.random_weights.Extension",
)  # fmt: skip


@dataclass
class Contender:
    backend: str
    job: Job
    model: Model
    folder: Path  # for its log and the benchmark's files
    shares: bool  # its GPUs with other servers
    result: dict[str, Any] = field(default_factory=dict)  # its part of the saved record

    @property
    def log(self) -> Path:
        return self.folder / f"{self.backend}.log"

    def serve_words(self, port: int) -> list[str]:
        job, options = self.job, self.job.serve
        words: list[Any] = ["serve", self.model.source, "--host", HOST, "--port", port]
        words += ["--moe-backend", self.backend] * (self.backend != "default")
        words += ["--dtype", DTYPES[job.format]] if job.format in DTYPES else []
        words += ["--tensor-parallel-size", job.tp * job.ep] * (job.tp * job.ep > 1)
        words += ["--enable-expert-parallel"] * (job.ep > 1)
        words += ["--max-model-len", _request_tokens(job)]
        words += ["--max-num-seqs", max(options.concurrencies), "--no-enable-prefix-caching"]
        words += _RANDOM_WEIGHTS * self.model.random
        if self.shares:
            # Given the cache's size, vLLM only checks that this share is free when it starts.
            words += ["--kv-cache-memory-bytes", _cache_bytes(job, self.model)]
            words += ["--gpu-memory-utilization", 0.01]
        return [*map(str, words), *options.vllm_words]

    def bench_words(self, port: int, concurrency: int, round: int | None) -> list[str]:
        """A round has the same prompts for all contenders. None is a short one, to warm up."""
        options, warming = self.job.serve, round is None
        flags = {
            "model": self.model.source,
            "host": HOST,
            "port": port,
            "dataset-name": "random",
            "random-input-len": options.input_len,
            "random-output-len": min(options.output_len, 16) if warming else options.output_len,
            "max-concurrency": concurrency,
            "num-prompts": concurrency * (1 if warming else options.waves),
            "temperature": 0,
            "seed": self.job.seed + (round or 0),
        }
        words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        trusting = ["--trust-remote-code"] * ("--trust-remote-code" in options.vllm_words)
        return ["bench", "serve", *words, "--ignore-eos", *trusting]

    def variables(self) -> dict[str, str]:
        """Where its tuned tiles are. Files for this layer under `out` come before the user's."""
        if self.backend == "default":
            return {}
        ours, shape = self.backend != "triton", self.job.shape
        name = FOLDER_VARIABLE if ours else VllmTarget.variable
        folder, users = self.job.out / "tuned" / ("moe" if ours else "vllm"), os.environ.get(name)
        size = shape.intermediate_size if users else "*"  # vLLM pads some.
        if any(folder.glob(f"E={shape.num_experts},N={size},*.json")):
            return {name: str(folder.resolve())}
        return {name: users} if users else {}


def backends_of(job: Job) -> list[str]:
    suited = [name for name in BACKENDS if name != "moe_bf12" or job.format in ("bf16", "bf12")]
    asked = job.serve.backend_names or suited
    if unsuited := set(asked) - set(suited):
        raise TunerError(
            f"serve.backends names {unsuited.pop()}, which packs bf16 experts only: drop it for "
            f"dtype={job.format}"
        )
    return [name for name in suited if name in asked]


def servers_at_once(job: Job, model: Model) -> int:
    if job.serve.side_by_side is False:
        return 1
    if model.weight_bytes is None:
        if job.serve.side_by_side:
            raise TunerError(
                f"serve.side_by_side=true: only vLLM can size the cache of {job.model}, and it "
                "takes all free memory; drop the option"
            )
        return 1
    if job.serve.side_by_side or job.device is None:
        return len(BACKENDS)
    # moe_bf12 counts in full, since it loads bf16.
    needed = model.weight_bytes + _cache_bytes(job, model) + _OVERHEAD
    return max(1, torch.cuda.get_device_properties(job.device).total_memory // needed)


def _request_tokens(job: Job) -> int:
    return job.serve.input_len + job.serve.output_len + _SPECIAL_TOKENS


def _cache_bytes(job: Job, model: Model) -> int:
    """Enough that no request ever waits for a block. vLLM sets one aside."""
    assert model.cache_bytes_per_token is not None
    blocks = -(-_request_tokens(job) // _BLOCK) * max(job.serve.concurrencies) + 2
    return blocks * _BLOCK * model.cache_bytes_per_token
