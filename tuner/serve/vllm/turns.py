"""Starts a group of servers together, and times them in turns."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.metadata import entry_points
from typing import Any

import torch

from tuner.errors import TunerError
from tuner.serve.vllm import client
from tuner.serve.vllm.contenders import Contender
from tuner.serve.vllm.report import FIGURES
from tuner.serve.vllm.server import HOST, Server, StartError, free_ports
from tuner.targets.server.vllm import VllmTarget
from tuner.workers.processes import Worker, WorkerError

_ROUND_TIMEOUT_S = 3600


def time_in_turns(
    group: Sequence[Contender], worker: Worker, save: Callable[[], None]
) -> list[Contender]:
    """Fill in each `result`. Returns those that found too little memory beside the others."""
    with ExitStack() as cleanup:
        servers = [
            _start(*pair, cleanup) for pair in zip(group, free_ports(len(group)), strict=True)
        ]
        for server in servers:
            cleanup.callback(server.interrupt)  # All then shut down at the same time.
        try:
            asyncio.run(worker.call(client.preload, timeout_s=_ROUND_TIMEOUT_S))
        except WorkerError as error:
            raise TunerError(f"`vllm bench serve` does not start here: {error}") from None
        pairs = list(zip(group, servers, strict=True))
        for contender, server in pairs:
            try:
                server.wait_until_ready(contender.job.serve.start_timeout_s)
            except StartError as error:
                _fail(contender, server, f"did not start: {error}{_hint(contender)}")
        ready = [pair for pair in pairs if "error" not in pair[0].result]
        for contender, server in ready:
            others = [f"{it.backend} ({it.job.format})" for it, _ in ready if it is not contender]
            contender.result |= server.facts() | {"beside": others}
        save()
        options = group[0].job.serve
        for round in (None, *range(options.rounds)):
            for concurrency in options.concurrencies:
                # The order alternates, so that a drifting clock favours nobody.
                for contender, server in ready[:: -1 if round and round % 2 else 1]:
                    if "error" not in contender.result:
                        _run(contender, server, worker, concurrency, round)
                        save()
        failed = [pair for pair in pairs if "error" in pair[0].result]
        return [it for it, server in failed if len(group) > 1 and server.ran_out_of_memory()]


def _start(contender: Contender, port: int, cleanup: ExitStack) -> Server:
    job, words = contender.job, contender.serve_words(port)
    contender.result.clear()
    contender.result |= {
        "backend": contender.backend,
        "variables": contender.variables(),
        "serve": words,
        "bench": contender.bench_words(port, max(job.serve.concurrencies), 0),
        "log": str(contender.log),
        "runs": [],
    }
    print(f"Starting {contender.backend}; its log is {contender.log}", flush=True)
    server = Server(words, port, _environment(contender), contender.log)
    cleanup.callback(server.stop)
    return server


def _environment(contender: Contender) -> dict[str, str]:
    local = {"VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment = local | dict(os.environ) | contender.variables()
    environment |= {"VLLM_NO_USAGE_STATS": "1", "PYTHONUNBUFFERED": "1"}
    if environment.get("VLLM_LOGGING_LEVEL", "").upper() != "DEBUG":
        environment["VLLM_LOGGING_LEVEL"] = "INFO"  # The report reads the log.
    if contender.backend == "default":
        environment.pop(VllmTarget.variable, None)
    if first := torch.device(contender.job.device or "cpu").index:  # `hw=` chose a later GPU.
        names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        names = names if names[0] else [str(i) for i in range(torch.cuda.device_count())]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(names[first:])
    return environment


def _run(
    contender: Contender, server: Server, worker: Worker, concurrency: int, round: int | None
) -> None:
    name, options = "warm-up" if round is None else f"round{round + 1}", contender.job.serve
    path = contender.folder / f"{contender.backend}-{concurrency}-{name}.json"
    words = contender.bench_words(server.port, concurrency, round)
    try:
        found: dict[str, Any] = asyncio.run(
            worker.call(client.run_benchmark, words, path, timeout_s=_ROUND_TIMEOUT_S)
        )
    except WorkerError as error:
        return _fail(contender, server, f"the benchmark failed: {error}")
    contender.result |= server.facts()
    sent = int(words[words.index("--num-prompts") + 1])
    if found["completed"] != sent:
        cause = f" ({cause})" if (cause := server.cause()) else ""
        return _fail(contender, server, f"completed {found['completed']} of {sent} requests{cause}")
    if round is None:
        return None
    if (tokens := found["total_output_tokens"]) != sent * options.output_len:
        return _fail(contender, server, f"gave {tokens} of {sent * options.output_len} tokens")
    figures = {key: found[key] for key in FIGURES}
    contender.result["runs"].append({"concurrency": concurrency, "round": round, **figures})
    rate = found["output_throughput"]
    print(f"{contender.backend}, {concurrency} at once, {name}: {rate:.0f} tokens/s", flush=True)
    return None


def _fail(contender: Contender, server: Server, error: str) -> None:
    contender.result["error"] = error
    print(f"{contender.backend} {error}", flush=True)
    server.stop()


def _hint(contender: Contender) -> str:
    plugins = entry_points(group="vllm.general_plugins")
    if contender.backend.startswith("moe") and "moe" not in plugins.names:
        return ". vLLM finds our back end only once this package is installed: pip install ."
    return ""
