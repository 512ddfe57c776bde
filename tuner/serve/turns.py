"""Starts a group of servers together, and times them in turns."""

import asyncio
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import entry_points

from tuner.errors import TunerError
from tuner.serve import client
from tuner.serve.backends import DEFAULT, is_ours
from tuner.serve.deployment import Deployment
from tuner.serve.process import ServerProcess, StartError, free_ports
from tuner.serve.quiet import others_starting
from tuner.serve.report import FIGURES
from tuner.workers.processes import Worker, WorkerError

_ROUND_TIMEOUT_S = 3600


def time_in_turns(
    group: Sequence[Deployment], worker: Worker, save: Callable[[], None]
) -> list[Deployment]:
    """Fill in each `result`. Returns the servers that found too little memory beside the others."""
    with ExitStack() as cleanup:
        servers = _start_all(group, worker, cleanup)
        ready = [it for it in group if "error" not in it.result]
        for deployment in ready:
            others = (it for it in ready if it is not deployment and it.job is deployment.job)
            deployment.result["beside"] = [it.backend for it in others]
        save()
        for deployment, concurrency, round in _schedule(ready):
            if "error" not in deployment.result:
                _run(deployment, servers[deployment], worker, concurrency, round)
                save()
        failed = [it for it in group if "error" in it.result]
        return [it for it in failed if len(group) > 1 and servers[it].ran_out_of_memory()]


def _schedule(ready: Sequence[Deployment]) -> Iterator[tuple[Deployment, int, int | None]]:
    """Time one job after another, since only its own servers are compared. None is a warm-up."""
    for job in {id(it.job): it.job for it in ready}.values():
        own = [it for it in ready if it.job is job]
        for round in (None, *range(job.serve.rounds)):
            for concurrency in job.serve.concurrencies:
                # The order alternates, so that a drift of the GPU's clock favours no server.
                for deployment in own[:: -1 if round and round % 2 else 1]:
                    yield deployment, concurrency, round


def _start_all(
    group: Sequence[Deployment], worker: Worker, cleanup: ExitStack
) -> dict[Deployment, ServerProcess]:
    engine = group[0].engine
    with others_starting(group[0].folder / "starting.lock") as waiting:
        servers = {
            it: _start(it, port, waiting if it.backend == DEFAULT else {}, cleanup)
            for it, port in zip(group, free_ports(len(group)), strict=True)
        }
        for server in servers.values():
            cleanup.callback(server.interrupt)  # All then shut down at the same time.
        try:  # The benchmark makes its imports while the servers start.
            _call(worker, engine.client.module, [*engine.subcommand, "--help"])
        except WorkerError as error:
            raise TunerError(f"`{engine.benchmark}` does not start here: {error}") from None
        for deployment in (it for it in group if it.backend != DEFAULT):
            _await(deployment, servers[deployment])
    for deployment in (it for it in group if it.backend == DEFAULT):
        _await(deployment, servers[deployment])
    return servers


def _start(
    deployment: Deployment, port: int, variables: Mapping[str, str], cleanup: ExitStack
) -> ServerProcess:
    words, module = deployment.serve_words(port), deployment.engine.server.module
    deployment.result = {
        "backend": deployment.backend,
        "variables": deployment.variables(),
        "serve": words,
        "bench": deployment.bench_words(port, max(deployment.job.serve.concurrencies), 0),
        "log": str(deployment.log),
        "runs": [],
    }
    print(f"Starting {deployment.backend}; its log is {deployment.log}", flush=True)
    environment = {**deployment.environment(), **variables}
    server = ServerProcess(module, words, port, environment, deployment.log)
    cleanup.callback(server.stop)
    return server


def _await(deployment: Deployment, server: ServerProcess) -> None:
    try:
        server.wait_until_ready(deployment.job.serve.start_timeout_s)
    except StartError as error:
        return _fail(deployment, server, f"did not start: {error}{_hint(deployment)}")
    deployment.result |= deployment.facts(log := server.log_text())
    if objection := deployment.objection(log):
        _fail(deployment, server, objection)
    return None


def _run(
    deployment: Deployment,
    server: ServerProcess,
    worker: Worker,
    concurrency: int,
    round: int | None,
) -> None:
    name, options = "warm-up" if round is None else f"round{round + 1}", deployment.job.serve
    path = deployment.folder / f"{deployment.backend}-{concurrency}-{name}.json"
    words = deployment.bench_words(server.port, concurrency, round)
    path.unlink(missing_ok=True)  # SGLang's benchmark appends to it.
    try:
        saving = ["--disable-tqdm", *deployment.saving_words(path)]
        _call(worker, deployment.engine.client.module, [*words, *saving])
        found = deployment.figures(json.loads(path.read_bytes()))
    except (WorkerError, OSError) as error:
        return _fail(deployment, server, f"the benchmark failed: {error}{_cause(server)}")
    deployment.result |= deployment.facts(server.log_text())
    sent = int(words[words.index("--num-prompts") + 1])
    if (completed := found["completed"]) != sent:
        return _fail(
            deployment, server, f"completed {completed} of {sent} requests{_cause(server)}"
        )
    if round is None:
        return None
    if (tokens := found["total_output_tokens"]) != sent * options.output_len:
        return _fail(deployment, server, f"gave {tokens} of {sent * options.output_len} tokens")
    figures = {key: found[key] for key in FIGURES}
    deployment.result["runs"].append({"concurrency": concurrency, "round": round, **figures})
    rate = found["output_throughput"]
    print(f"{deployment.backend}, {concurrency} at once, {name}: {rate:.0f} tokens/s", flush=True)
    return None


def _call(worker: Worker, module: str, words: list[str]) -> None:
    asyncio.run(worker.call(client.run_module, module, words, timeout_s=_ROUND_TIMEOUT_S))


def _fail(deployment: Deployment, server: ServerProcess, error: str) -> None:
    deployment.result["error"] = error
    print(f"{deployment.backend} {error}", flush=True)
    server.stop()


def _cause(server: ServerProcess) -> str:
    return f" ({cause})" if (cause := server.cause()) else ""


def _hint(deployment: Deployment) -> str:
    plugins = entry_points(group=deployment.plugin_group)
    if is_ours(deployment.backend) and "moe" not in plugins.names:
        title = deployment.engine.title
        return f". {title} finds our back end only once this package is installed: pip install ."
    return ""
