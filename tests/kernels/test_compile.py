"""The kernels build for GPUs that are not here, and fit their shared memory."""

import json

import pytest

from tests.support.cases import ON_GPU
from tests.support.processes import run_python
from tests.support.tiles import GPUS

pytestmark = [
    pytest.mark.compiles,
    pytest.mark.skipif(ON_GPU, reason="the other tests build the kernels for this GPU"),
]


@pytest.mark.parametrize(
    ("arch", "selections"),
    [
        ("sm_80", ["defaults", "kinds"]),
        ("sm_90", ["defaults", "kinds", "hints"]),
        ("sm_100", ["defaults", "kinds"]),
        ("gfx942", ["defaults", "kinds", "hints"]),
    ],
)
def test_the_kernels_build_and_fit(arch, selections):
    printed = run_python("-m", "tests.kernels.compile_check", arch, *selections, "routing")
    passes = [json.loads(line) for line in printed.splitlines()]
    assert {built["selection"] for built in passes} == {*selections, "routing"}
    launches = [len(built["shared"]) for built in passes if built["selection"] == "routing"]
    assert launches == [1, 2, 2, 2]
    for built in passes:
        assert max(built["shared"]) <= GPUS[arch].shared_memory, built
    if arch == "sm_90":
        hints = [built["hints"] for built in passes if built["selection"] == "hints"]
        assert hints == [[".ca"], [".cg"], ["evict_first"], ["evict_last"]]
