"""The arguments of SGLang's server and of its benchmark, and what the server's log says."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tuner.serve.backends import flag_value, is_ours
from tuner.serve.checkpoint import DTYPES
from tuner.serve.deployment import Deployment, as_words, find_all, find_number
from tuner.serve.engines import HOST
from tuner.targets.server.sglang import SglangTarget


class SglangDeployment(Deployment):
    tiles_variable = SglangTarget.variable
    plugin_group = "sglang.srt.plugins"

    def serve_words(self, port: int) -> list[str]:
        job, model, ranks = self.job, self.model, self.job.tp * self.job.ep
        flags = {
            "model-path": model.source,
            "host": HOST,
            "port": port,
            "moe-runner-backend": flag_value(self.backend),
            "dtype": DTYPES.get(model.format),
            "tp-size": ranks > 1 and ranks,
            "ep-size": job.ep > 1 and job.ep,
            "context-length": self.request_tokens,
            "max-running-requests": max(job.serve.concurrencies),
            "disable-radix-cache": True,
            "load-format": model.random and "dummy",
        }
        if self.shares:
            flags["max-total-tokens"] = self.cache_tokens
            # SGLang counts the other servers' memory against this share, which only caps the cache.
            flags["mem-fraction-static"] = 0.97
            flags["sleep-on-idle"] = True  # An idle scheduler would otherwise spin on a core.
        return [*as_words(flags), *job.serve.server_words]

    def saving_words(self, path: Path) -> list[str]:
        return ["--output-file", str(path)]

    def figures(self, saved: dict[str, Any]) -> dict[str, Any]:
        return saved | {"total_token_throughput": saved["total_throughput"]}

    def objection(self, log: str) -> str | None:
        if self.model.random and "mode=serve drew random weights" not in log:
            return "kept SGLang's dummy weights, which route all tokens alike: use real weights"
        return super().objection(log)

    def _bench_flags(self) -> Mapping[str, Any]:
        return {
            "backend": "sglang",
            "dataset-name": "random-ids",  # `random` would download a data set.
            "random-range-ratio": 1,  # Every request has the full lengths.
            "tokenize-prompt": True,
            "warmup-requests": 0,
        }

    def _own_variables(self) -> dict[str, str]:
        # Without it, SGLang finds its own address by opening a socket to a public one.
        return {"SGLANG_HOST_IP": os.environ.get("SGLANG_HOST_IP", HOST)}

    def _own_facts(self, log: str) -> dict[str, Any]:
        theirs = find_all(r"mode=serve found experts on (\w+)", log)
        return {
            "experts": ["moe"] if is_ours(self.backend) else theirs,
            "weights_gib": find_number(r"mode=serve loaded ([\d.]+) GiB", log, float),
            "kv_cache_tokens": find_number(r"max_total_num_tokens=(\d+)", log, int),
        }
