"""The arguments of `vllm serve` and `vllm bench serve`, and what the server's log says."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tuner.serve.backends import DEFAULT, VLLM_ROUTER, flag_value
from tuner.serve.checkpoint import DTYPES
from tuner.serve.deployment import Deployment, as_words, find_all, find_number
from tuner.serve.engines import HOST
from tuner.targets.server.vllm import VllmTarget

_ROUTER_VARIABLE = "MOE_FUSED_ROUTER"


class VllmDeployment(Deployment):
    tiles_variable = VllmTarget.variable
    plugin_group = "vllm.general_plugins"

    def serve_words(self, port: int) -> list[str]:
        job, model, ranks = self.job, self.model, self.job.tp * self.job.ep
        flags = {
            "host": HOST,
            "port": port,
            "moe-backend": flag_value(self.backend),
            "dtype": DTYPES.get(model.format),
            "tensor-parallel-size": ranks > 1 and ranks,
            "enable-expert-parallel": job.ep > 1,
            "max-model-len": self.request_tokens,
            "max-num-seqs": max(job.serve.concurrencies),
            "no-enable-prefix-caching": True,
            "load-format": model.random and "moe_random",
            "worker-extension-cls": self._extension(),
        }
        if self.shares:
            assert model.cache_bytes_per_token is not None
            flags["kv-cache-memory-bytes"] = self.cache_tokens * model.cache_bytes_per_token
            # Given the cache's size, vLLM only checks that this share is free when it starts.
            flags["gpu-memory-utilization"] = 0.01
        return ["serve", model.source, *as_words(flags), *job.serve.server_words]

    def saving_words(self, path: Path) -> list[str]:
        return ["--save-result", "--result-dir", str(path.parent), "--result-filename", path.name]

    def variables(self) -> dict[str, str]:
        return super().variables() | (
            {_ROUTER_VARIABLE: "0"} if self.backend == VLLM_ROUTER else {}
        )

    def _extension(self) -> str | None:
        tunes = self.backend == DEFAULT and self.model.format in DTYPES
        if tunes and self.job.gpu.capability == 90 and find_spec("flashinfer"):
            return "tuner.serve.vllm.flashinfer_tuning.Extension"
        return "tuner.serve.vllm.random_weights.Extension" if self.model.random else None

    def _bench_flags(self) -> Mapping[str, Any]:
        trusting = "--trust-remote-code" in self.job.serve.server_words
        return {"dataset-name": "random", "ignore-eos": True, "trust-remote-code": trusting}

    def _own_variables(self) -> dict[str, str]:
        debugging = os.environ.get("VLLM_LOGGING_LEVEL", "").upper() == "DEBUG"
        return {
            "VLLM_HOST_IP": os.environ.get("VLLM_HOST_IP", HOST),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_LOGGING_LEVEL": "DEBUG" if debugging else "INFO",
        }

    def _own_facts(self, log: str) -> dict[str, Any]:
        return {
            "experts": find_all(r" moe +\| +\d+ \| (\w+)", log),
            "weights_gib": find_number(r"Model loading took ([\d.]+) GiB", log, float),
            "kv_cache_tokens": find_number(r"KV cache size: ([\d,]+) tokens", log, int),
            "routing": find_all(r"moe (?:routes up to|leaves routing to vLLM).*", log),
            "late_compiles": find_all(r"JIT compilation during inference: (\w+)", log),
        }
