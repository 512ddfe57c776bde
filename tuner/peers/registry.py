"""Every peer by name, and the back end that each server picks by itself."""

from functools import partial

from moe.tables.server_names import SGLANG, VLLM, Server
from tuner.config.job import Job
from tuner.peers import grouped_mm, liger, sonic
from tuner.peers.backends import cutlass, deep_gemm, flashinfer, humming, marlin, triton_kernels
from tuner.peers.base import NotApplicableError, Peer
from tuner.timing import Run
from tuner.workload.batches import Batch

# The servers' Triton kernels take a tile as well, so `vllm.py` and `sglang.py` wrap those.
PEERS = {
    "deep_gemm": Peer(deep_gemm.check, deep_gemm.entries, "deep_gemm"),
    "cutlass": Peer(cutlass.check, cutlass.entries, "cutlass"),
    "flashinfer": Peer(flashinfer.check, flashinfer.entries, "flashinfer_cutedsl"),
    "flashinfer_fused": Peer(flashinfer.check, partial(flashinfer.entries, fused=True)),
    "humming": Peer(humming.check, humming.entries, "humming"),
    "marlin": Peer(marlin.check, marlin.entries, "marlin"),
    "triton_kernels": Peer(triton_kernels.check, triton_kernels.entries, "triton_kernels"),
    # Its autotuner saves its picks, which must not be made while other processes use the GPU.
    "sonic": Peer(sonic.check, sonic.entries, warms=False),
    "liger": Peer(liger.check, liger.entries, warms=False),
    "grouped_mm_eager": Peer(grouped_mm.check, grouped_mm.entries, warms=False),
    "grouped_mm_compiled": Peer(grouped_mm.check, partial(grouped_mm.entries, compiled=True)),
    "grouped_mm_gather": Peer(
        grouped_mm.check, partial(grouped_mm.entries, compiled=True, gathers=True)
    ),
}
_PLAIN = ("bf16", "fp16")
_WEIGHT_ONLY = ("int8", "int4", "mxfp4", "nvfp4", "mxfp8")


def default_backend(job: Job, server: Server = VLLM) -> str | None:
    """What the server picks by itself for this GPU and format; None where that is not known."""
    generation = job.gpu.capability // 10
    if job.gpu.is_amd or generation not in (8, 9, 10):
        return None
    return _sglang_default(job, generation) if server is SGLANG else _vllm_default(job, generation)


def vllm_backend(name: str) -> Peer:
    """The peer that vLLM calls `name`."""
    for peer in PEERS.values():
        if peer.backend == name:
            return peer
    raise NotApplicableError(f"the tuner cannot call vLLM's {name} back end")


def bind_backend(name: str, job: Job, batch: Batch) -> Run:
    """vLLM's back end, as a function of i that gives the output of `batch.calls[i]`."""
    return next(iter(vllm_backend(name).entries(job, batch).values()))


def _vllm_default(job: Job, generation: int) -> str | None:
    format = job.format
    if format in _PLAIN and job.layer.get("expert_bias"):
        return "triton"
    if generation == 10:
        return "flashinfer_trtllm" if format in ("bf16", "fp8", "mxfp4", "nvfp4") else None
    if generation == 8:
        return "triton" if format in _PLAIN else "marlin" if format in _WEIGHT_ONLY else None
    if format == "mxfp4" and job.activation == "swiglu_clamped":
        return "triton_kernels"
    if format in (*_WEIGHT_ONLY, "mxfp4_a8"):
        return "humming"
    if format in _PLAIN:
        return "flashinfer_cutedsl"
    if format == "fp8":
        return "flashinfer_cutlass" if job.shape.num_experts < job.shape.total_experts else "triton"
    return {"fp8_channel": "cutlass", "int4_a8": "cutlass_w4a8"}.get(format)


def _sglang_default(job: Job, generation: int) -> str | None:
    """On Blackwell, and for mxfp4, its choice depends on the model's family."""
    if generation == 10:
        return None
    if job.format in _PLAIN or (job.format.startswith("fp8") and job.gpu.has_fp8):
        return "triton"
    return "marlin" if job.format in ("int4", "nvfp4") else None
