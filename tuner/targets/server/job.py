"""Checks a job, and adapts it to a server's Triton kernel. A fault is a ValueError."""

import os
from dataclasses import replace

from moe.tables import server_files
from moe.tables.files import user_path
from moe.tables.server_files import ServerFile
from moe.tables.server_names import Server
from tuner.config.job import Job
from tuner.peers.common import ACTIVATIONS
from tuner.peers.formats import SERVER_FORMATS


def with_stand_in(job: Job) -> Job:
    """The servers activate in a launch of its own, so any activation leads to the same tiles."""
    if job.activation in ACTIVATIONS and (job.format, job.activation) != ("fp8", "swiglu_clamped"):
        return job
    return replace(job, layer={**job.layer, "activation": "swiglu" if job.shape.gated else "relu2"})


def check(server: Server, job: Job) -> None:
    format = SERVER_FORMATS[job.format]
    if tuple(job.passes) != ("forward",):
        raise ValueError(f"{server.title} has no backward pass: drop passes=")
    if format.fp8 and not job.gpu.has_fp8:
        raise ValueError(
            f"{job.gpu.name} has no fp8 units, so {server.title} does not run "
            f"dtype={job.format} on its Triton kernel and reads no file: use target=moe"
        )
    if format.grouped and job.layer.get("expert_bias") and job.mode == "tune":
        raise ValueError(
            f"{server.title}'s {job.format} kernel takes no bias: use target=moe, or add "
            "model.expert_bias=false"
        )


def start_file(job: Job, variable: str, name: str) -> ServerFile | None:
    """The file whose tiles are tried first: `server.start`, or one in `variable`'s folder."""
    if job.server.start is None:
        folder = os.environ.get(variable)
        # Our own output file is left out: it changes, so a resumed search would try other tiles.
        if not folder or user_path(folder).resolve() == job.folder.resolve():
            return None
        return server_files.find(user_path(folder), job.shape, job.gpu)
    start = user_path(job.server.start)
    if not start.is_dir():
        return server_files.read(start)
    if found := server_files.find(start, job.shape, job.gpu):
        return found
    raise ValueError(f"server.start={start} holds no {name}: name the file itself")
