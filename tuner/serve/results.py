"""The files in which every engine saves its results."""

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe.tables.files import write_atomically
from tuner.config.job import Job
from tuner.output import plain_text, safe_name

FORMAT_VERSION = 1


def new_path(job: Job) -> Path:
    """A report's path. It ends at random, since a sweep's jobs may start in the same second."""
    model = safe_name(Path(job.model).name)
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    return job.out / "serve" / f"{model}-{job.format}-{stamp}.md"


def save(path: Path, record: Mapping[str, Any], document: str) -> None:
    write_atomically(path.with_suffix(".json"), json.dumps(record, indent=2) + "\n")
    write_atomically(path, document)


def describe_weights(record: Mapping[str, Any]) -> str:
    source = record["weights"]
    return f"the weights of {plain_text(source)}" if source else "random weights"
