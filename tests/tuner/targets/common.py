"""Targets and recorded trials for the tests of the servers."""

from tests.support.paths import ROOT
from tuner.config.compose import compose_job
from tuner.targets import get_target

TRIALS = ROOT / "tuner/calibrate/vllm_trials.csv"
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
