"""The shipped and default tiles compile to main loops without what is known to be slow."""

import json

import pytest

from moe.tiles.kinds import KINDS
from tests.support.cases import ON_GPU
from tests.support.processes import run_python

# As shares of a main loop's instructions. One-byte scales are loaded singly, at up to 4%.
MOST_SPILLS, MOST_BYTE_LOADS = 0.02, 0.06


@pytest.mark.compiles
def test_no_main_loop_spills_or_loads_its_weights_byte_by_byte():
    """A machine with a GPU has the cores for every tile. Others take one of each code path."""
    printed = run_python("-m", "tests.kernels.machine_code", *["every"] * ON_GPU)
    kernels = [json.loads(line) for line in printed.splitlines()]
    compiled = {kernel["kernel"].split()[2] for kernel in kernels}
    assert compiled >= KINDS.keys() - {"direct", "blackwell"}
    assert not [kernel for kernel in kernels if kernel["spills"] > MOST_SPILLS]
    assert not [kernel for kernel in kernels if kernel["byte_loads"] > MOST_BYTE_LOADS]
