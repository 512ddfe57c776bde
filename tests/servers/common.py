"""Jobs, targets and command lines for the tests of this folder."""

import os
import subprocess
import sys
from pathlib import Path

from tuner.config import compose_job
from tuner.targets import get_target

ROOT = Path(__file__).parents[2]
TRIALS = Path(__file__).with_name("vllm_trials.csv")
RECORDED = ("model=qwen3_235b tp=4", "model=qwen3_235b tp=4 dtype=fp8", "model=hunyuan3 ep=4")
ENTRY = {
    "BLOCK_SIZE_M": 16,
    "BLOCK_SIZE_N": 64,
    "BLOCK_SIZE_K": 256,
    "GROUP_SIZE_M": 1,
    "num_warps": 4,
    "num_stages": 3,
}


def make_target(overrides, *more):
    return get_target(compose_job([*overrides.split(), *map(str, more)]))


def replaying(overrides, *more):
    return make_target(overrides, "hw=h100", "target=vllm", f"replay='{TRIALS}'", *more)


def run_python(*arguments, **variables):
    """The output of a new interpreter, which must succeed. The servers change global state."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | variables
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:]
    return done.stdout
