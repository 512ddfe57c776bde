"""The formats build for GPUs that are not here."""

import json

import pytest

from tests.support.cases import ON_GPU
from tests.support.processes import run_python

ARCHS = ("sm_80", "sm_90", "sm_100", "gfx942")
pytestmark = [
    pytest.mark.compiles,
    pytest.mark.skipif(ON_GPU, reason="the other tests build the kernels for this GPU"),
    pytest.mark.xdist_group("formats_built"),
]


@pytest.fixture(scope="module")
def built():
    printed = run_python("-m", "tests.formats.compile_check", *ARCHS)
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.parametrize("arch", ARCHS)
def test_every_way_of_widening_builds(built, arch):
    schemes = {kernel["scheme"] for kernel in built if kernel["arch"] == arch}
    assert schemes >= {"fp8", "fp8_channel", "int8", "int4", "int4_32_zeros", "mxfp4"}
    assert schemes >= {"nvfp4", "mxfp8", "bf12"}


def test_on_hopper_whole_warp_groups_widen_in_registers(built):
    kernels = [k for k in built if k["arch"] == "sm_90" and k["tile"] in ("warp_group", "swapped")]
    assert len(kernels) == 6
    assert not any(kernel["stored"] for kernel in kernels), kernels


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_packed_weights_are_pipelined_and_widen_in_registers(built, arch):
    kernels = [k for k in built if k["arch"] == arch and k["tile"] in ("few_rows", "many_rows")]
    assert kernels
    for kernel in kernels:
        assert kernel["pipelined"] and not kernel["stored"], kernel
