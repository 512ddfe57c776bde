"""The kernels build for GPUs that are not here, and fit their shared memory."""

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.cases import ON_GPU
from tests.kernels.tiles import GPUS

pytestmark = pytest.mark.skipif(ON_GPU, reason="the other tests build the kernels for this GPU")


@pytest.mark.parametrize(
    ("arch", "selections"),
    [
        ("sm_80", ["defaults", "kinds"]),
        ("sm_90", ["defaults", "kinds", "hints"]),
        ("sm_100", ["defaults", "kinds"]),
        ("gfx942", ["defaults", "kinds", "hints"]),
    ],
)
def test_the_kernels_build_and_fit(pytestconfig, arch, selections):
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_check", arch, *selections],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    passes = [json.loads(line) for line in result.stdout.splitlines()]
    assert {built["selection"] for built in passes} == set(selections)
    for built in passes:
        assert max(built["shared"]) <= GPUS[arch].shared_memory, built
    if arch == "sm_90":
        hints = [built["hints"] for built in passes if built["selection"] == "hints"]
        assert hints == [[".ca"], [".cg"], ["evict_first"], ["evict_last"]]
