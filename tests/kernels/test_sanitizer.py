"""Ragged shapes through each kind of kernel, in buffers of their exact size, for

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
    python -m pytest tests/kernels/test_sanitizer.py

Inputs and references are made on the CPU, since the sanitizer slows every kernel that it loads.
Triton 3.8 tries a shared-memory mode that the driver may refuse, and then falls back. The sanitizer
counts each such `cuFuncSetAttribute` in `loadBinary` as an error. Any other report is a fault.
"""

from dataclasses import fields, replace

import pytest
import torch

from moe.kernels.sort import sort_thresholds
from moe.reference import relative_error
from tests.support.cases import HERE, check_gradients, make_case
from tests.support.tiles import covering, kind

pytestmark = pytest.mark.gpu


def on_gpu(case):
    values = {field.name: getattr(case, field.name) for field in fields(case)}
    return replace(case, **{name: v.to("cuda") for name, v in values.items() if hasattr(v, "to")})


@pytest.mark.parametrize(
    ("format", "hidden", "inner"),
    [
        ("bf16", 192, 80),
        ("fp8", 384, 128),
        ("bf16", 511, 33),
        ("bf12", 192, 96),
        ("bf12", 35, 33),
        ("int4", 320, 160),
        ("nvfp4", 192, 96),
        ("fp7", 384, 128),
        ("int4_a8", 384, 128),
        ("mxfp4_a8", 320, 160),
    ],
)
def test_forward(format, hidden, inner):
    case = make_case("cpu", 67, hidden, inner, format=format, routing="absent")
    moved, expected = on_gpu(case), case.expected()
    for tiles in covering(moved.shape, 67, HERE, "forward", kind):
        assert relative_error(moved.run_tiles(tiles).cpu(), expected) < case.tolerance, tiles


@pytest.mark.parametrize(("hidden", "inner"), [(192, 80), (511, 33)])
def test_training(hidden, inner):
    tokens = sort_thresholds(2)[-1]
    case = make_case("cpu", tokens, hidden, inner, routing="ragged")
    moved, grad_out = on_gpu(case), torch.randn_like(case.x)
    forward = covering(moved.shape, tokens, HERE, "forward", kind)
    forward = [tiles for tiles in forward if tiles["up"].sorts]
    for index, backward in enumerate(covering(moved.shape, tokens, HERE, "backward", kind)):
        _, found = moved.train_tiles(forward[index % len(forward)], backward, grad_out.cuda())
        check_gradients(case.trainable(), {n: t.cpu() for n, t in found.items()}, grad_out)
