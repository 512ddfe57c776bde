"""Tune for vLLM, give it the folder as a server would, and race the file against its default.

python -m tests.servers.served "model=glm45 tp=8" "model=hunyuan3 ep=4"

Each argument holds one job's overrides. It needs vLLM and a GPU. A finished job resumes at once.
"""

import logging
import os
import sys

from tests.servers.common import make_target
from tuner.processes import start_server
from tuner.timing import GraphClock, race
from tuner.tune import tune

NOISE_MULTIPLE = 3


def check(target, clock):
    """Print each size's speed-up in a new race, and the sizes that are slower beyond its noise."""
    os.environ[target.variable] = str(target.job.folder.resolve())
    workload, slower, speed_ups = target.prepared().job.workload(), [], []
    for cell in target.cells():
        batch = workload.batch(cell.tokens)
        # With no tile, vLLM looks one up.
        tiles = {"file": None, "default": target.default(cell)}
        runs = {name: target.bind(batch, cell, tile) for name, tile in tiles.items()}
        assert batch.error(runs["file"]) < batch.tolerance
        file, default = race(runs, len(batch.calls), clock=clock).values()
        speed_ups.append(f"{cell}:{default.us / file.us:.3f}")
        if file.us / default.us > 1 + NOISE_MULTIPLE * (file.noise + default.noise):
            slower.append(cell.tokens)
    print(target.job.title, *speed_ups, f"slower beyond noise: {slower}", flush=True)


def main():
    start_server()
    os.environ["VLLM_LOGGING_LEVEL"] = "INFO"
    logging.basicConfig()
    targets = [make_target(overrides, "target=vllm") for overrides in sys.argv[1:]]
    for target in targets:  # One process, so that the workers import vLLM once.
        tune(target)
    clock = GraphClock()
    for target in targets:
        check(target, clock)


if __name__ == "__main__":
    main()
