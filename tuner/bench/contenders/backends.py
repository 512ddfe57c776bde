"""vLLM's back ends other than its Triton kernel."""

from types import ModuleType
from typing import Any

from tuner.bench.contenders.base import Contender
from tuner.peers.backends import cutlass, deep_gemm, flashinfer, humming, marlin, triton_kernels


def _contender(backend: ModuleType, **options: Any) -> Contender:
    return Contender(
        lambda problem: backend.entries(problem.job, problem.batch, **options), check=backend.check
    )


BACKENDS = {
    "deep_gemm": _contender(deep_gemm),
    "cutlass": _contender(cutlass),
    "flashinfer": _contender(flashinfer),
    "flashinfer_fused": _contender(flashinfer, fused=True),
    "humming": _contender(humming),
    "marlin": _contender(marlin),
    "triton_kernels": _contender(triton_kernels),
}
