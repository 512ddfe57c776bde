"""Tune for vLLM, give it the folder as a server would, and time the file against its default.

python -m tuner.cli.verify_vllm "model=glm45 tp=8" "model=hunyuan3 ep=4"

Each argument holds one job's overrides. It needs vLLM and a GPU. A finished job resumes at once.
"""

import logging
import os
import sys
from typing import Any

from tuner.cli.jobs import overrides_of, parser_for
from tuner.config.compose import compose_job
from tuner.errors import TunerError
from tuner.targets.server.vllm import VllmTarget
from tuner.timing import Clock, GraphClock, time_runs
from tuner.tune import PRELOAD
from tuner.tune.runner import tune
from tuner.workers.processes import start_server

_NOISE_MULTIPLE = 3


def check(target: VllmTarget, clock: Clock) -> None:
    """Print each size's speed-up in a new timing, and those that are slower beyond the noise."""
    os.environ[target.variable] = str(target.job.folder.resolve())
    workload, slower, speed_ups = target.prepared().job.workload(), [], []
    for cell in target.cells():
        batch = workload.batch(cell.tokens)
        # With no tile, vLLM looks one up.
        tiles: dict[str, Any] = {"file": None, "default": target.default(cell)}
        runs = {name: target.bind(batch, cell, tile) for name, tile in tiles.items()}
        if not (error := batch.error(runs["file"])) < batch.tolerance:
            raise TunerError(f"{target.path()} gives a relative error of {error:.3g} at T={cell}")
        file, default = time_runs(runs, len(batch.calls), clock=clock).values()
        speed_ups.append(f"{cell}:{default.us / file.us:.3f}")
        if file.us / default.us > 1 + _NOISE_MULTIPLE * (file.noise + default.noise):
            slower.append(cell.tokens)
    print(target.job.title, *speed_ups, f"slower beyond noise: {slower}", flush=True)


def show_vllms_log() -> None:
    """Its log says which file it reads. From 0.36 on, vLLM adds no handler when it is imported."""
    os.environ["VLLM_LOGGING_LEVEL"] = "INFO"
    logging.basicConfig(stream=sys.stdout)


def main() -> None:
    parser = parser_for("tuner.cli.verify_vllm", __doc__)
    jobs = parser.parse_args().jobs
    start_server(PRELOAD)
    show_vllms_log()
    try:
        targets = [
            VllmTarget(compose_job(overrides_of(job, "target=vllm server.compare=false")))
            for job in jobs
        ]
        for target in targets:  # One process, so that the workers import vLLM once.
            tune(target)
        clock = GraphClock()
        for target in targets:
            check(target, clock)
    except TunerError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
