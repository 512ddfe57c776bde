"""One job of a run or a multirun, in whichever process Hydra's launcher puts it."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from tuner import bench, check, serve, tune
from tuner.cli.sweep import Summary, claim_gpu
from tuner.config.typed import as_typed
from tuner.errors import TunerError, printable
from tuner.workers.processes import start_server

if TYPE_CHECKING:
    from tuner.config.job import Job

_starts = [time.monotonic()]  # The first job's budget also covers the start of the program.


def run_job(config: DictConfig) -> None:
    hydra = HydraConfig.get()
    overrides, folder = list(hydra.overrides.task), Path(hydra.runtime.output_dir)
    sweeping, name = hydra.mode == RunMode.MULTIRUN, printable(" ".join(map(as_typed, overrides)))
    started = _starts.pop() if _starts else time.monotonic()
    try:
        with claim_gpu():
            Summary(name, _run(config, dict(hydra.runtime.choices), overrides, started)).save(
                folder
            )
    except (TunerError, OSError) as error:
        print(f"error: {printable(error)}", file=sys.stderr, flush=True)
        if not sweeping:
            sys.exit(1)
        Summary(name, f"failed: {printable(error)}", failed=True).save(folder)


def _run(config: DictConfig, choices: dict[str, str], overrides: list[str], started: float) -> str:
    if config.mode == "tune" and not config.replay and "triton" not in sys.modules:
        os.environ.pop("TRITON_INTERPRET", None)  # Interpreted kernels cannot be compiled.
        start_server(tune.PRELOAD)  # It imports torch while this process does.
    from tuner.config.compose import make_job

    job = make_job(config, choices, overrides)
    modes: dict[str, Callable[[Job], str]] = {
        "tune": partial(tune.run, started=started),
        "plan": tune.plan,
        "check": partial(check.run, started=started),
        "bench": bench.run,
        "serve": serve.run,
    }
    return modes[job.mode](job) or "done"
