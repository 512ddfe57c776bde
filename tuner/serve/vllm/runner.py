"""One job: its contenders in groups that fit the GPUs, and a report that is saved as it grows."""

import importlib.metadata
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import moe
from moe.tables.server_names import VLLM
from tuner.config.job import Job
from tuner.errors import TunerError
from tuner.output import base_versions, can_plot
from tuner.serve import results
from tuner.serve.vllm import client, report
from tuner.serve.vllm.contenders import Contender, backends_of, servers_at_once
from tuner.serve.vllm.model import prepare_model
from tuner.serve.vllm.turns import time_in_turns
from tuner.workers.processes import Worker


def run_servers(job: Job) -> str:
    comparison = Comparison(job)
    with benchmark_worker(comparison.folder) as worker:
        for group in comparison.groups():
            for crowded in time_in_turns(group, worker, comparison.save):
                time_in_turns([crowded], worker, comparison.save)
    return comparison.finish()


@contextmanager
def benchmark_worker(folder: Path) -> Iterator[Worker]:
    worker = Worker(folder / "bench.log", client.__name__)
    try:
        yield worker
    finally:
        worker.stop()


class Comparison:
    def __init__(self, job: Job) -> None:
        _check(job)
        backends, self.path = backends_of(job), results.new_path(job)
        self.folder = self.path.with_suffix("")
        model = prepare_model(job, self.folder / "model")
        self._at_once = min(servers_at_once(job, model), len(backends))
        shares = self._at_once > 1 or bool(job.serve.side_by_side)
        self.contenders = [Contender(name, job, model, self.folder, shares) for name in backends]
        self._description = {
            "format_version": 1,
            "engine": "vllm",
            "command": job.command,
            "model": job.model,
            "weights": None if model.random else model.source,
            "layers": model.layers,
            "all_layers": model.all_layers,
            "dtype": job.format,
            "device": job.gpu.name if job.device else "the CPU",
            "tp": job.tp,
            "ep": job.ep,
            "versions": _versions(),
            "concurrencies": job.serve.concurrencies,
            **{name: getattr(job.serve, name) for name in ("input_len", "output_len", "waves")},
        }

    def groups(self) -> list[list[Contender]]:
        """The default comes last, since Triton and ours differ least and most need turns."""
        order = sorted(self.contenders, key=lambda contender: contender.backend == "default")
        return [order[i : i + self._at_once] for i in range(0, len(order), self._at_once)]

    def save(self, plot: str | None = None) -> None:
        record = self._record()
        results.save(self.path, record, report.document(record, plot))

    def finish(self) -> str:
        """Print the report, and return its summary."""
        record, plot = self._record(), self.path.with_suffix(".png")
        if not any(map(report.timed, record["results"])):
            raise TunerError(
                f"no server was timed; the logs are in {self.folder}. "
                + "; ".join(f"{it['backend']} {it['error']}" for it in record["results"])
            )
        if can_plot():
            report.plot(record, plot)
            self.save(plot.name)
        print(f"\n{report.document(record, None)}\nSaved in {self.path}, and as JSON beside it.")
        if not can_plot():
            print('For a plot too, install the `plot` extra: pip install ".[plot]"')
        return report.summary(record)

    def _record(self) -> dict[str, Any]:
        return self._description | {"results": [it.result for it in self.contenders if it.result]}


def _check(job: Job) -> None:
    job.serve.check()
    if job.tp > 1 and job.ep > 1:
        raise TunerError(
            f"tp={job.tp} ep={job.ep}: vLLM never splits experts both ways; use "
            f"tp={job.tp * job.ep} or ep={job.tp * job.ep}"
        )
    if job.device is None and job.serve.device is None:
        raise TunerError(
            f"mode=serve only measures, and this machine has no {job.gpu.name}: run it on one"
        )
    if job.device and job.tp * job.ep > (count := torch.cuda.device_count()):
        raise TunerError(f"tp={job.tp} ep={job.ep}: this machine shows {count} GPUs; lower them")
    if find_spec("vllm") is None:
        raise TunerError(f"serve.engine=vllm needs vLLM: pip install vllm=={VLLM.tested}")


def _versions() -> dict[str, str]:
    versions = {"moe": moe.__version__, **base_versions()}
    for name in ("vllm", "flashinfer-python"):
        for found in importlib.metadata.distributions(name=name):
            versions.setdefault(name, found.version)
    return versions
