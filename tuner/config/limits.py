"""The limits of the overrides, which docs/limits.md states."""

from tuner.errors import TunerError

MOST_CHARACTERS = 16384  # of one override
MOST_BRACKETS = 64  # in one override; Hydra's parser recurses on them
MOST_JOBS = 4096  # of a multirun
MOST_BATCH_SIZES = 1024

RANGES: dict[str, tuple[float, float]] = {
    "batch_sizes": (1, 2**20),
    "model.hidden_size": (1, 2**18),
    "model.latent_size": (1, 2**18),
    "model.intermediate_size": (1, 2**18),
    "model.num_experts": (1, 2**16),
    "model.top_k": (1, 1024),
    "tp": (1, 2**16),
    "ep": (1, 2**16),
    "max_trials": (1, 2**16),
    "workers": (1, 1024),
    "dtype.up_block": (0, 2**19),
    "dtype.down_block": (0, 2**19),
    "hw.multiprocessors": (1, 2**16),
    "hw.shared_memory": (2**15, 2**24),
    "hw.cache_bytes": (1, 2**40),
    "hw.tb_per_s": (0.001, 1000),
    "hw.tflops": (0.1, 1_000_000),
}


def check_range(name: str, *values: float) -> None:
    least, most = RANGES[name]
    for value in values:
        if type(value) not in (type(least), int):
            raise TunerError(f"{name}={value}: use a whole number")
        if not value >= least:
            raise TunerError(f"{name}={value}: use {least} or more")
        if value > most:
            raise TunerError(f"{name}={value} is above the limit of {most}: use less")
