"""A kernel has one cache key, whatever was compiled before it."""

import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

SCRIPT = """
import sys
from triton.runtime.jit import DependenciesFinder
from moe.activations import get_activation
from moe.kernels import grouped, route, vector
from moe.runtime.launch import diverted

functions = [grouped._grouped_kernel, vector._down_kernel, route._route_kernel]
for text in ("swiglu(limit=3)", "swiglu(limit=4)", "swiglu", "silu_ungated"):
    functions.append(get_activation(text).value)
stock = DependenciesFinder._update_hash
with diverted(print):
    print(*[function.cache_key for function in functions[:: int(sys.argv[1])]])
assert DependenciesFinder._update_hash is stock
"""


@pytest.mark.compiles
def test_keys_follow_the_code_and_its_constants_and_not_the_order():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    forward, backward = (
        subprocess.check_output([sys.executable, "-c", SCRIPT, step], env=environment, cwd=ROOT)
        for step in ("1", "-1")
    )
    assert forward.split() == backward.split()[::-1]
    assert len(set(forward.split())) == 7
