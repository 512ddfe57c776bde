"""One job of a run or a multirun, in whichever process Hydra's launcher puts it."""

import importlib
import os
import sys
import time
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from tuner.claim import claim_gpu
from tuner.errors import TunerError
from tuner.processes import start_server
from tuner.summary import Summary

_starts = [time.monotonic()]  # The first job's budget also covers the start of the program.


def run_job(config: DictConfig) -> None:
    hydra = HydraConfig.get()
    overrides, folder = list(hydra.overrides.task), Path(hydra.runtime.output_dir)
    sweeping, name = hydra.mode == RunMode.MULTIRUN, " ".join(overrides)
    started = _starts.pop() if _starts else time.monotonic()
    try:
        with claim_gpu():
            Summary(name, _run(config, dict(hydra.runtime.choices), overrides, started)).save(
                folder
            )
    except (TunerError, OSError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        if not sweeping:
            sys.exit(1)
        Summary(name, f"failed: {error}", failed=True).save(folder)


def _run(config: DictConfig, choices: dict[str, str], overrides: list[str], started: float) -> str:
    if config.mode == "tune" and not config.replay and "triton" not in sys.modules:
        os.environ.pop("TRITON_INTERPRET", None)  # Interpreted kernels cannot be compiled.
        start_server()  # It imports torch while this process does.
    import torch

    from tuner.config import make_job
    from tuner.targets import get_target
    from tuner.tune import plan, tune

    job = make_job(config, choices, overrides)
    if job.mode == "plan":
        return plan(job)
    if job.mode != "tune":
        with torch.cuda.device(job.device or -1):
            return importlib.import_module(f"tuner.{job.mode}").run(job) or "done"
    outcome = tune(get_target(job), started)
    if outcome.ended == "interrupted":
        raise KeyboardInterrupt
    if not outcome.ended and all(result.source == "untuned" for result in outcome.results):
        raise TunerError(f"no candidate worked: see {job.out / 'logs' / 'workers.log'}")
    gain = f", {outcome.speed_up:.3f}x the default" if outcome.speed_up else ""
    state = f", {outcome.ended}" if outcome.ended else ""
    return f"{job.source}{gain}, {outcome.seconds:.0f} s{state}: {outcome.target.path()}"
