"""Memory that shows a stray read or write."""

import math
from contextlib import contextmanager
from unittest.mock import patch

import torch

from moe.runtime import tape

_FENCE = 512  # bytes, a multiple of every alignment


class Fences:
    def __init__(self):
        self._buffers = []

    def empty(self, sizes, dtype, device):
        """A tensor of NaN, or of a large negative integer, with more of it before and after."""
        byte = 0xFF if dtype.is_floating_point else 0xFE
        length = math.prod(sizes) * dtype.itemsize
        buffer = torch.full((length + 2 * _FENCE,), byte, dtype=torch.uint8, device=device)
        self._buffers.append((buffer, byte))
        return buffer[_FENCE : _FENCE + length].view(dtype).view(sizes).detach()

    def copy(self, tensor):
        return self.empty(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)

    def check(self):
        for buffer, byte in self._buffers:
            assert (buffer[:_FENCE] == byte).all(), "a kernel wrote before a buffer"
            assert (buffer[-_FENCE:] == byte).all(), "a kernel wrote past a buffer"


@contextmanager
def fenced():
    """Meanwhile every uninitialised tensor is fenced. The fences are checked at the end."""
    fences = Fences()

    def replacing(allocate):
        def replacement(*args, **options):
            plain = allocate(*args, **options)
            if plain.numel() == 0 or plain.is_meta or not plain.is_contiguous():
                return plain
            return fences.empty(plain.shape, plain.dtype, plain.device)

        return replacement

    with (
        patch.object(torch, "empty", replacing(torch.empty)),
        patch.object(torch, "empty_like", replacing(torch.empty_like)),
        patch.object(torch.Tensor, "new_empty", replacing(torch.Tensor.new_empty)),
        patch.object(tape, "empty_on_cpu", replacing(tape.empty_on_cpu)),
        patch.object(tape, "empty_on_gpu", replacing(tape.empty_on_gpu)),
    ):
        yield fences
    fences.check()
