"""Why a server's back end would leave a model's experts to the server, as far as a config shows."""

from typing import Any

from moe.formats.registry import FORMATS
from moe.hf.config.fields import text_fields
from moe.integrations.serving.backends import source_of
from moe.integrations.sglang import limits
from moe.integrations.vllm.families import family_refusal
from moe.tables.server_names import SGLANG, VLLM, Server
from moe.tiles.gpu import INTERPRETER
from tuner.config.job import Job
from tuner.errors import TunerError

_LEAST_CAPABILITY = 80


def model_refusal(server: Server, job: Job, config: dict[str, Any]) -> str | None:
    """`config` is empty for a preset."""
    if (experts := job.quantization.experts) and experts.declined:
        return experts.declined
    gpu = job.gpu
    if gpu.is_amd and server is SGLANG:
        return "it does not run on ROCm"
    if gpu != INTERPRETER and not gpu.is_amd and gpu.capability < _LEAST_CAPABILITY:
        return f"the kernels need sm_{_LEAST_CAPABILITY} or later, and the GPU is {gpu.arch}"
    if server is VLLM:
        return family_refusal(text_fields(config).get("model_type"), gpu.capability // 10 == 10)
    names = config.get("architectures")
    if isinstance(names, list) and names and str(names[0]).startswith(limits.OWN_EXPERTS):
        return "this model has its own code for them"
    return None


def split_refusal(server: Server, job: Job) -> str | None:
    """Why our back end declines the split. Raises TunerError if no back end can load it."""
    stored, size = source_of(job.format)[1], job.shape.intermediate_size
    block = job.quantization.block(job.format) or FORMATS[stored].block or (0, 0)
    gpt_oss = stored == "mxfp4" and job.layer.get("expert_bias")  # It is split by whole groups.
    if job.tp == 1 or gpt_oss or not block[1] or size % block[1] == 0:
        return None
    cut = f"tp={job.tp} leaves each GPU I={size}, which cuts the scale groups of {block[1]}"
    remedy = f"use a smaller tp, or ep={job.tp * job.ep}"
    # Our back end for SGLang repeats the scales of any checkpoint, unless the cut is too fine.
    too_fine = limits.split_refusal(stored, block, size)
    if job.quantization.method == "compressed-tensors" and (server is VLLM or too_fine):
        raise TunerError(f"{cut}. {server.title} cannot load that with any back end: {remedy}")
    padded = server is VLLM and stored == "fp8"
    return f"{cut} ({remedy})" if too_fine and not padded else None
