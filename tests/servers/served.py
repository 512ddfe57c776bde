"""Give vLLM a tuned folder, as a server would be given it, and race its choice against its default.

python -m tests.servers.served "model=glm45 tp=8" "model=hunyuan3 ep=4"

Each argument holds the overrides of a finished `target=vllm` job. It needs the GPU.
"""

import os
import sys

from tests.servers.common import make_target
from tuner.timing import GraphClock, race

NOISE_MULTIPLE = 3
LEAST_MARGIN = 0.02


def check(target, clock):
    """Print each size's speed-up; return the sizes that are slower beyond noise."""
    os.environ[target.variable] = str(target.job.folder.resolve())
    workload, slower, speed_ups = target.prepared().job.workload(), [], []
    for cell in target.cells():
        batch = workload.batch(cell.tokens)
        # With no tile, vLLM looks one up.
        runs = {"file": None, "default": target.default(cell)}
        runs = {name: target.bind(batch, cell, tile) for name, tile in runs.items()}
        assert batch.error(runs["file"]) < batch.tolerance
        file, default = race(runs, len(batch.calls), clock=clock).values()
        speed_ups.append(f"{cell}:{default.us / file.us:.3f}")
        if file.us / default.us > 1 + max(
            LEAST_MARGIN, NOISE_MULTIPLE * (file.noise + default.noise)
        ):
            slower.append(cell.tokens)
    print(target.job.title, *speed_ups, f"slower: {slower}", flush=True)
    return slower


if __name__ == "__main__":
    os.environ["VLLM_LOGGING_LEVEL"] = "INFO"
    clock = GraphClock()
    slower = [check(make_target(overrides, "target=vllm"), clock) for overrides in sys.argv[1:]]
    sys.exit(any(slower))
