"""vLLM's expert back ends other than its Triton kernel, called as it calls them but with no engine.

Each module has `check(job)`, which loads nothing, and `entries(job, batch)`. Both raise
`NotApplicableError` if the back end is not installed or has no path for the work.
"""

from tuner.config.job import Job
from tuner.peers.backends import cutlass, deep_gemm, flashinfer, humming, marlin, triton_kernels
from tuner.peers.backends.common import NotApplicableError
from tuner.timing import Run
from tuner.workload.batches import Batch

# By their names in `--moe-backend`. That calls triton_kernels "triton" too.
_BACKENDS = {
    "cutlass": cutlass,
    "deep_gemm": deep_gemm,
    "flashinfer_cutedsl": flashinfer,
    "humming": humming,
    "marlin": marlin,
    "triton_kernels": triton_kernels,
}
_WEIGHT_ONLY = ("int8", "int4", "mxfp4", "nvfp4", "mxfp8")


def default_backend(job: Job) -> str | None:
    """What vLLM picks by itself for this GPU and format; None where that is not known."""
    shape, generation = job.shape, job.gpu.capability // 10
    if job.gpu.is_amd or generation not in (8, 9, 10):
        return None
    if generation == 10:
        return "flashinfer_trtllm" if shape.format in ("bf16", "fp8", "mxfp4", "nvfp4") else None
    if generation == 8:
        plain = shape.format in ("bf16", "fp16")
        return "triton" if plain else "marlin" if shape.format in _WEIGHT_ONLY else None
    if shape.format == "mxfp4" and job.activation == "swiglu_clamped":
        return "triton_kernels"
    if shape.format in _WEIGHT_ONLY:
        return "humming"
    if shape.format in ("bf16", "fp16"):
        return "triton" if job.layer.get("expert_bias") else "flashinfer_cutedsl"
    if shape.format == "fp8":
        return "flashinfer_cutlass" if shape.num_experts < shape.total_experts else "triton"
    return "cutlass" if shape.format == "fp8_channel" else None


def bind(name: str, job: Job, batch: Batch) -> Run:
    """A function of i that gives the output of `batch.calls[i]`; capturable after one call."""
    if name not in _BACKENDS:
        raise NotApplicableError(f"the tuner cannot call vLLM's {name} back end")
    return next(iter(_BACKENDS[name].entries(job, batch).values()))
