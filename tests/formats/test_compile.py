"""The formats build for GPUs that are not here."""

import json
import os
import subprocess
import sys

import pytest

from tests.kernels.cases import ON_GPU

ARCHS = ("sm_80", "sm_90", "sm_100", "gfx942")
pytestmark = pytest.mark.skipif(ON_GPU, reason="the other tests build the kernels for this GPU")


@pytest.fixture(scope="module")
def built(pytestconfig):
    result = subprocess.run(
        [sys.executable, "-m", "tests.formats.compile_check", *ARCHS],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("arch", ARCHS)
def test_every_way_of_widening_builds(built, arch):
    schemes = {kernel["scheme"] for kernel in built if kernel["arch"] == arch}
    assert schemes >= {"fp8", "fp8_channel", "int8", "int4", "int4_32_zeros", "mxfp4"}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_packed_weights_are_pipelined_and_widen_in_registers(built, arch):
    kernels = [k for k in built if k["arch"] == arch and k["tile"] in ("few_rows", "many_rows")]
    assert kernels
    for kernel in kernels:
        assert kernel["pipelined"] and not kernel["stored"], kernel
