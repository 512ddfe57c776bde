"""Runs every contender at every concurrency on one model, and saves each result as it comes."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any

import torch
import transformers
from torch import Tensor

from moe.integrations.transformers import plugin
from moe.tables.lookup import table_paths, tables_from
from tuner.config.job import Job
from tuner.config.serve import CONTENDERS
from tuner.errors import TunerError
from tuner.output import base_versions
from tuner.serve.model import weights_of
from tuner.serve.results import FORMAT_VERSION, new_path, save
from tuner.serve.transformers import report
from tuner.serve.transformers.build import build_model, find_experts
from tuner.serve.transformers.measure import Metrics, Round, measure


def run_serving(job: Job) -> str:
    options = job.serve
    options.check()
    device, compile = _device_and_compile(job)
    plugin.register_transformers()
    print(f"Building {job.model} on {device}...", flush=True)
    model = build_model(job, device)
    default = model.get_experts_implementation()
    record, path = _describe(job, model, compile), new_path(job)
    print(report.heading(record), flush=True)
    for concurrency in options.concurrencies:
        prompts, baseline = _prompts(job, model, concurrency), None
        for contender in (name for name in CONTENDERS if name in options.contenders):
            result: dict[str, Any] = {"concurrency": concurrency, "contender": contender}
            model.set_experts_implementation(default if contender == "default" else plugin.NAME)
            try:
                with _tables(job, contender):
                    rounds = measure(model, prompts, options.output_len, compile)
            except torch.OutOfMemoryError:
                result["error"] = "out of memory"
            else:
                baseline = rounds if contender == "default" else baseline
                result |= _figures(rounds, baseline, options.input_len)
            record["results"].append(result)
            save(path, record, report.document(record))
        print(f"\n{report.table(record['results'], concurrency)}", flush=True)
    print(f"\nSaved in {path}, and as JSON beside it.")
    return report.summary(record["results"])


def _device_and_compile(job: Job) -> tuple[torch.device, str]:
    if job.tp * job.ep > 1:
        raise TunerError(
            f"mode=serve runs on one GPU, not tp={job.tp} ep={job.ep}: drop them, and make the "
            "model fit with serve.layers="
        )
    name = job.serve.device or job.device
    if name is None:
        raise TunerError(
            f"mode=serve only measures, and this machine has no {job.gpu.name}: run it on one, or "
            "try a small model with serve.device=cpu"
        )
    if name == "cpu" and job.serve.compile == "graphs":
        raise TunerError("serve.compile=graphs needs a GPU: use none or inductor on the CPU")
    return torch.device(name), job.serve.compile or ("none" if name == "cpu" else "graphs")


def _tables(job: Job, contender: str) -> AbstractContextManager[object]:
    if contender == "default":
        return nullcontext()
    if contender == "untuned":
        return tables_from([], shipped=False)
    return tables_from(job.layer_folders)


def _prompts(job: Job, model: Any, concurrency: int) -> Tensor:
    shape = 1 + job.serve.rounds, concurrency, job.serve.input_len
    generator = torch.Generator().manual_seed(job.seed)
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, shape, generator=generator).to(model.device)


def _figures(rounds: list[Round], baseline: list[Round] | None, input_len: int) -> dict[str, Any]:
    metrics = Metrics.of(rounds, input_len)
    figures = asdict(metrics)
    if baseline is not None:
        figures["speed_up"] = Metrics.of(baseline, input_len).seconds / metrics.seconds
        # Only first tokens are compared, since two greedy texts diverge after one near-tie.
        ours, theirs = (torch.cat([r.tokens[:, 0] for r in side]) for side in (rounds, baseline))
        figures["agreement"] = float((ours == theirs).float().mean())
    return figures


def _describe(job: Job, model: Any, compile: str) -> dict[str, Any]:
    options, on_gpu = job.serve, model.device.type == "cuda"
    return {
        "format_version": FORMAT_VERSION,
        "command": job.command,
        "model": job.model,
        "weights": weights_of(job),
        "layers": model.config.get_text_config().num_hidden_layers,
        "dtype": job.format,
        "device": job.gpu.name if on_gpu else "the CPU",
        "versions": base_versions() | {"transformers": transformers.__version__},
        "input_len": options.input_len,
        "output_len": options.output_len,
        "rounds": options.rounds,
        "compile": compile,
        "notes": _notes(job, model, on_gpu),
        "results": [],
    }


def _notes(job: Job, model: Any, on_gpu: bool) -> list[str]:
    default = model.config.get_text_config()._experts_implementation
    swapped = ", with batched_mm for decoding" if on_gpu and default == "grouped_mm" else ""
    notes = [f"transformers runs its default experts: {default}{swapped}"]
    if not on_gpu:
        notes.append("On the CPU no GPU kernel is timed, and tables change nothing")
    elif find_experts(model, job).is_transposed:
        notes.append("This model keeps its experts transposed, which no table covers")
    elif "tuned" in job.serve.contenders:
        with _tables(job, "tuned"):
            names = ", ".join(path.name for path in table_paths(job.shape, job.gpu))
        notes.append(
            f"Tuned tiles: {names}"
            if names
            else "No table was found, so tuned equals untuned: run this with mode=tune first"
        )
    return notes
