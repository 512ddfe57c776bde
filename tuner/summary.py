"""One summary of a multirun. Its jobs may run in other processes, so each leaves a file."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

_FILE = "summary.json"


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
