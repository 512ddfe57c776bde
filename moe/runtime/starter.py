"""The shortest way to launch a loaded binary."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import triton
from torch import Tensor

from moe.runtime.launch import INTERPRETED
from moe.runtime.versions import LAUNCHER_IS_KNOWN, LAUNCHER_IS_SHARED

_NO_HOOKS = None, None, None  # their data, the one before the launch and the one after
_NO_SCRATCH = None, None  # the kernel's and the profiler's


class Encoding(NamedTuple):
    """How `start` takes a descriptor: as `fill(address, *settings, shape, strides, padding)`.

    The numbers of the shape and of the strides follow.
    """

    fill: Callable[..., Any]
    settings: tuple[Any, ...]


class Starter(NamedTuple):
    """`start` takes the grid's three sizes, the stream, `handles` and the kernel's arguments.

    The handles are valid only while the binary lives.
    """

    start: Callable[..., None]
    handles: tuple[Any, ...] = ()
    encodings: Sequence[Encoding] = ()  # one for each descriptor; none if it takes them whole
    takes_tuple: bool = False  # The kernel's arguments come as one tuple.


def starter(binary: Any) -> Starter:
    if INTERPRETED:
        return Starter(lambda x, y, z, stream, *args: binary[x, y, z](*args))
    if LAUNCHER_IS_KNOWN:
        with suppress(ImportError, AttributeError, KeyError):  # This build has renamed something.
            if direct := _past_wrappers(binary):
                return direct
    return Starter(binary.run, (binary.function, binary.packed_metadata, *_NO_HOOKS))


def current_stream(tensor: Tensor) -> int | None:
    if INTERPRETED:
        return None
    return triton.runtime.driver.active.get_current_stream(tensor.get_device())


def _past_wrappers(binary: Any) -> Starter | None:
    """Triton's launcher in C. The Python around it takes longer than the launch."""
    metadata, run = binary.metadata, binary.run
    if metadata.target.backend != "cuda" or getattr(metadata, "instrumentation_mode", ""):
        return None
    blocks = getattr(metadata, "tensordesc_meta", None) or ()
    if run.global_scratch_size or run.profile_scratch_size:
        return None
    if any(block["fp4_padded"] or block.get("is_im2col") for block in blocks):
        return None
    start = run.launch
    if inspect.isfunction(start):  # It is the wrapper that encodes descriptors.
        if not blocks:  # The GPU has no TMA.
            return None
        start = inspect.getclosurevars(start).nonlocals["launcher"]
    head = binary.function, run.launch_cooperative_grid, run.launch_pdl
    handles: tuple[Any, ...]
    if LAUNCHER_IS_SHARED:
        types = run.arg_annotations, run.kernel_signature
        handles = *head, binary.packed_metadata, *_NO_HOOKS, *_NO_SCRATCH, *types
    else:
        handles = *head, *_NO_SCRATCH, binary.packed_metadata, *_NO_HOOKS
    return Starter(start, handles, list(map(_encoding, blocks)), LAUNCHER_IS_SHARED)


def _encoding(block: dict[str, Any]) -> Encoding:
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    utils = triton.runtime.driver.active.utils
    fill = utils.fill_tma_descriptor_tiled if LAUNCHER_IS_SHARED else utils.fill_tma_descriptor
    element = block["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[block["elem_type"]]
    return Encoding(fill, (block["swizzle"], *element, block["block_size"]))
