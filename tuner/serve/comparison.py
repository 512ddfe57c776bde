"""Sets up each job's servers, and saves its report as the results come in."""

import importlib.metadata
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import torch

import moe
from moe.tables.server_names import SERVERS
from tuner.config.job import Job
from tuner.errors import TunerError
from tuner.output import base_versions, can_plot
from tuner.serve import client, report, results
from tuner.serve.backends import TRITON, backends_of
from tuner.serve.checkpoint import prepare_model
from tuner.serve.deployment import Deployment
from tuner.serve.engines import ENGINES
from tuner.serve.groups import form_groups
from tuner.serve.sglang.deployment import SglangDeployment
from tuner.serve.turns import time_in_turns
from tuner.serve.vllm.deployment import VllmDeployment
from tuner.workers.processes import Worker

_DEPLOYMENTS: dict[str, type[Deployment]] = {"vllm": VllmDeployment, "sglang": SglangDeployment}
# Packages that decide which kernels a server runs, and the modules that they install.
_KERNEL_PACKAGES = {
    "flashinfer-python": "flashinfer",
    "humming-kernels": "humming",
    "sglang-kernel": "sgl_kernel",
}


def run_servers(jobs: Sequence[Job]) -> list[str | TunerError]:
    if len({job.serve.engine for job in jobs}) > 1:
        raise TunerError("these jobs name different engines: run each engine's jobs by themselves")
    comparisons = [BackendComparison(job) for job in jobs]
    groups = form_groups([comparison.deployments for comparison in comparisons])

    def save() -> None:
        for comparison in comparisons:
            comparison.save()

    with ExitStack() as cleanup:
        worker = Worker(comparisons[0].folder / "bench.log", client.__name__)
        cleanup.callback(worker.stop)
        for group in groups:
            for crowded in time_in_turns(group, worker, save):
                time_in_turns([crowded], worker, save)
    return [comparison.finish() for comparison in comparisons]


class BackendComparison:
    def __init__(self, job: Job) -> None:
        _check(job)
        self.path, kind = results.new_path(job), _DEPLOYMENTS[job.serve.engine]
        self.folder = self.path.with_suffix("")
        model = prepare_model(job, self.folder / "model")
        tuned_triton = bool(kind(TRITON, job, model, self.folder).variables())
        self.deployments = [
            kind(name, job, model, self.folder) for name in backends_of(job, tuned_triton)
        ]
        self._description = {
            "format_version": results.FORMAT_VERSION,
            "engine": job.serve.engine,
            "command": job.command,
            "model": job.model,
            "weights": None if model.random else model.source,
            "layers": model.layers,
            "all_layers": model.all_layers,
            "dtype": model.format,
            "cache_bytes_per_token": model.cache_bytes_per_token,
            "device": job.gpu.name if job.device else "the CPU",
            "tp": job.tp,
            "ep": job.ep,
            "versions": _versions(job.serve.engine),
            "concurrencies": job.serve.concurrencies,
            **{name: getattr(job.serve, name) for name in ("input_len", "output_len", "waves")},
        }

    def save(self, plot: str | None = None) -> None:
        record = self._record()
        results.save(self.path, record, report.document(record, plot))

    def finish(self) -> str | TunerError:
        """Print the report, and return its summary."""
        record, plot = self._record(), self.path.with_suffix(".png")
        if not any(map(report.timed, record["results"])):
            return TunerError(
                f"no server was timed; the logs are in {self.folder}. "
                + "; ".join(f"{it['backend']} {it['error']}" for it in record["results"])
            )
        if can_plot():
            report.plot(record, plot)
            self.save(plot.name)
        print(f"\n{report.document(record)}\nSaved in {self.path}, and as JSON beside it.")
        if not can_plot():
            print('For a plot too, install the `plot` extra: pip install ".[plot]"')
        return report.summary(record)

    def _record(self) -> dict[str, Any]:
        return self._description | {"results": [it.result for it in self.deployments if it.result]}


def _check(job: Job) -> None:
    job.serve.check()
    engine, title = job.serve.engine, ENGINES[job.serve.engine].title
    if engine == "vllm" and job.tp > 1 and job.ep > 1:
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
    if find_spec(engine) is None:
        raise TunerError(
            f"serve.engine={engine} needs {title}: pip install {engine}=={SERVERS[engine].tested}"
        )


def _versions(engine: str) -> dict[str, str]:
    versions = {"moe": moe.__version__, **base_versions()}
    for name, module in {engine: engine, **_KERNEL_PACKAGES}.items():
        for found in importlib.metadata.distributions(name=name) if find_spec(module) else ():
            versions.setdefault(name, found.version)
    return versions
