"""What the servers' launch commands share."""

import shlex
from pathlib import Path

from moe.tables.files import user_path
from moe.tables.lookup import FOLDER_VARIABLE
from moe.tables.server_names import SGLANG, Server
from tuner.config.job import Job
from tuner.peers.formats import SERVER_FORMATS

_WNA16_METHODS = (None, "awq", "gptq")  # With no checkpoint to read, these are the usual ones.


def export(variable: str, folder: Path) -> str:
    return f"export {variable}={shlex.quote(str(folder.resolve()))}"


def model_word(job: Job) -> str:
    """The checkpoint as a server takes it, or a placeholder."""
    if not job.hf_model:
        return "MODEL"
    path = user_path(job.hf_model)
    local = path.parent if path.is_file() else path
    return shlex.quote(str(local.resolve()) if local.is_dir() else job.hf_model)


def serve_command(server: Server, job: Job, backend: str | None = None) -> str:
    """The line that starts the server on the job's GPUs, by default with its own back end."""
    ranks = job.tp * job.ep
    if server is SGLANG:
        command = f"sglang serve --model-path {model_word(job)} --tp-size {ranks}"
        command += f" --ep-size {job.ep}" * (job.ep > 1)
    else:
        command = f"vllm serve {model_word(job)} -tp {ranks}"
        command += " --enable-expert-parallel" * (job.ep > 1)
    return f"{command} {backend_flag(server, backend)}" if backend else command


def backend_flag(server: Server, backend: str) -> str:
    return f"{'--moe-runner-backend' if server is SGLANG else '--moe-backend'} {backend}"


def our_lines(server: Server, job: Job, backend: str) -> list[str]:
    """The lines that serve with one of our back ends, on the job's tables if it has any."""
    tables = [export(FOLDER_VARIABLE, f) for f in job.layer_folders[:1] if f.is_dir()]
    return [*tables, serve_command(server, job, backend)]


def needs_wna16(job: Job) -> bool:
    """AWQ and GPTQ weights reach a server's Triton kernel only by `--quantization moe_wna16`."""
    method = job.quantization.method
    return SERVER_FORMATS[job.format].grouped and (method and str(method).lower()) in _WNA16_METHODS


def wna16_notes(job: Job, otherwise: str) -> list[str]:
    if not needs_wna16(job) or job.quantization.method:
        return []
    return [
        "--quantization moe_wna16 is for AWQ and GPTQ checkpoints. For one in compressed-tensors, "
        f"{otherwise}."
    ]
