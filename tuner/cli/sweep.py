"""A multirun: one summary of its jobs, and one job to a GPU at a time.

The jobs may run in other processes, so each leaves a file for the summary.
"""

import fcntl
import json
import multiprocessing
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

_FILE = "summary.json"
_GPU_NAME = re.compile(r"[0-9]+|(GPU|MIG)-\S+")


class Summary(NamedTuple):
    job: str  # its overrides
    result: str
    failed: bool = False

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(self._asdict()))


class SweepSummary(Callback):
    """Hydra calls it in the process that started the sweep."""

    failures = 0  # of the last sweep, for the exit status

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        paths = Path(config.hydra.sweep.dir).glob(f"*/{_FILE}")
        ordered = sorted(paths, key=lambda path: (len(path.parent.name), path.parent.name))
        jobs = [Summary(**json.loads(path.read_text())) for path in ordered]
        SweepSummary.failures = sum(job.failed for job in jobs)
        print(f"\nSummary of {len(jobs)} jobs, of which {SweepSummary.failures} failed:")
        for job in jobs:
            print(f"  {job.job}\n    {job.result}", flush=True)


def visible_gpus() -> tuple[str, list[str]]:
    """The variable that selects GPUs, and those that it may name. CUDA is not started."""
    variable = (
        "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    )
    if variable in os.environ:
        names = [name.strip() for name in os.environ[variable].split(",")]
        # As for CUDA, the list ends at the first entry that names no GPU.
        return variable, list(dict.fromkeys(takewhile(_GPU_NAME.fullmatch, names)))
    import torch

    return variable, [str(index) for index in range(torch.cuda.device_count())]


@contextmanager
def claim_gpu() -> Iterator[None]:
    """In a joblib worker, show the job one GPU, and wait until no other job is on it.

    It must be entered before CUDA starts. Anywhere else it does nothing.
    """
    in_worker = multiprocessing.current_process().name.startswith("LokyProcess")
    if not in_worker or (own := _own_gpu()) is None:
        yield
        return
    with _lock_file(f"job-{own[0]}") as lock:
        from moe.tables.files import take_lock  # It imports torch.

        take_lock(lock, f"GPU {own[0]}")
        yield


@cache
def _own_gpu() -> tuple[str, IO[str] | None] | None:
    """This worker's GPU, and the lock that keeps it. It cannot change once CUDA has started."""
    variable, names = visible_gpus()
    if not names:
        return None
    index, lock = _free_place(names)
    os.environ[variable] = names[index]
    # Each job starts a compiling process for every core that it may use.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[index :: len(names)] or cores)
    return names[index], lock


def _free_place(names: list[str]) -> tuple[int, IO[str] | None]:
    """The first GPU without a worker. Workers beyond the GPUs take turns with another."""
    for index, name in enumerate(names):
        lock = _lock_file(f"worker-{name}")
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return index, lock
        lock.close()
    return int(multiprocessing.current_process().name.rpartition("-")[2]) % len(names), None


def _lock_file(name: str) -> IO[str]:
    folder = Path(tempfile.gettempdir(), f"moe-tuner-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return (folder / name.replace("/", "_")).open("a")


OmegaConf.register_new_resolver("gpu_count", lambda: len(visible_gpus()[1]) or 1, replace=True)
