"""Only what Triton's compiler refuses makes the Hopper kernels give way."""

import pytest

from moe.kernels import hopper
from tests.support.processes import run_python

SCRIPT = """
import dataclasses, triton, triton.language as tl
from moe.kernels import hopper
from moe.kernels.hopper import launchers
from moe.runtime.compile import compile_only
from moe.runtime.launch import launch
from moe.tiles.gpu import INTERPRETER

@triton.jit
def kernel(count, OVERLAP: tl.constexpr):
    tl.static_assert(False, "this cannot be built")

gpu = dataclasses.replace(INTERPRETER, arch="sm_90")
launchers.trial = lambda *args: launch(kernel, (1,), gpu, *args)
for args in ((5,), (5, 6)):
    try:
        with compile_only(gpu):
            hopper.run("trial", *args)
    except Exception as error:
        print(type(error).__name__)
"""


@pytest.mark.compiles
def test_a_compiler_error_falls_back_and_a_wrong_argument_count_does_not(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    printed = run_python("-c", f"import runpy; runpy.run_path({str(script)!r})")
    assert printed.split() == ["HopperUnavailableError", "TypeError"]


def test_a_launcher_called_wrongly_raises_its_own_error():
    with pytest.raises(TypeError, match="project_down"):
        hopper.run("project_down")
