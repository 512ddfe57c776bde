"""The kernels build for GPUs that are not here, and fit their shared memory."""

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.cases import ON_GPU
from tests.kernels.tiles import GPUS

pytestmark = pytest.mark.skipif(ON_GPU, reason="the other tests build the kernels for this GPU")


@pytest.fixture
def build(pytestconfig):
    def run(arch, selection):
        result = subprocess.run(
            [sys.executable, "-m", "tests.kernels.compile_check", arch, selection],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"TRITON_INTERPRET": "0"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run


@pytest.mark.parametrize("selection", ["defaults", "kinds"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_the_kernels_build_and_fit(build, arch, selection):
    passes = build(arch, selection)
    assert len(passes) >= 3
    for built in passes:
        assert max(built["shared"]) <= GPUS[arch].shared_memory, built


def test_each_hint_reaches_the_loads(build):
    found = [built["hints"] for built in build("sm_90", "hints")]
    assert found == [[".ca"], [".cg"], ["evict_first"], ["evict_last"]]


def test_the_hints_build_for_amd(build):
    assert len(build("gfx942", "hints")) == 4
