"""In a CUDA graph, the shared experts of a few tokens run beside the router and the routed experts.

Neither side fills the GPU then. An eager call stays on one stream: it waits for the host, and
changing streams would only add to that.

The calls keep their order. The layer marks the point where the tokens are ready, and later starts
the shared experts from that mark on a second stream, which the first one joins at once. So an error
leaves no stream unjoined. No tensor needs `record_stream` either: the tokens outlive the join, and
the second stream reuses its memory only after a later mark.
"""

import ctypes
from functools import cache

import torch
from torch import Tensor, nn

from moe.kernels.logits import FEW_TOKENS
from moe.nn.shared_experts import SharedExperts
from moe.torch_compat import has_forward_hooks

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING


def mark(layer: nn.Module, x: Tensor) -> torch.cuda.Event | None:
    """The point from which the layer's shared experts may run on `x`; None if they must wait."""
    if (
        torch.compiler.is_compiling()
        or not (x.is_cuda and torch.cuda.is_current_stream_capturing())
        or not is_independent(layer, x)
    ):
        return None
    stream = torch.cuda.current_stream()
    if stream.device != x.device or _partner(stream) is None:
        return None
    return stream.record_event()


def is_independent(layer: nn.Module, x: Tensor) -> bool:
    """Whether the tokens are few, and the shared experts surely need nothing else from the call.

    A hook or a wrapper could hand them a tensor that the first stream is still writing. So could
    autocast, which caches its cast of an `x` that requires a gradient.
    """
    return (
        0 < len(x) <= FEW_TOKENS
        and not (torch.is_grad_enabled() or x.requires_grad)
        and type(layer.shared) is SharedExperts
        and not any("forward" in vars(it) or has_forward_hooks(it) for it in layer.children())
    )


def run_from(start: torch.cuda.Event | None, shared: nn.Module, x: Tensor) -> Tensor:
    """`shared(x)`, which waits only for the `start` that `mark` gave, if it gave one."""
    if start is None:
        return shared(x)
    stream = torch.cuda.current_stream()
    side = _partner(stream)
    assert side is not None
    side.wait_event(start)
    try:
        with torch.cuda.stream(side):
            return shared(x)
    finally:
        stream.wait_stream(side)


@cache
def _partner(stream: torch.cuda.Stream) -> torch.cuda.Stream | None:
    """A stream that only captures of `stream` use; None without NVIDIA's driver.

    `torch.cuda.Stream()` draws from a pool of 32, so it may return one that another thread uses,
    whose work would then be captured. cuBLAS has a workspace for each stream, so graphs from
    different streams need different partners to be replayed at the same time.
    """
    if torch.version.hip is not None:
        return None
    handle = ctypes.c_void_p()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING)
    except OSError:
        return None
    return None if failed else torch.cuda.ExternalStream(handle.value, stream.device)
