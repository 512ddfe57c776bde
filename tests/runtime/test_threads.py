"""Compiling from several threads: the warm-up's own, and callers that start at the same time."""

import json

import pytest

from tests.support.processes import run_python

pytestmark = [pytest.mark.compiles, pytest.mark.xdist_group("threads")]

SCRIPT = """
import dataclasses, json, threading, triton, triton.language as tl
from concurrent.futures import ThreadPoolExecutor
from moe.runtime import compile as compiling
from moe.runtime.launch import build, launch
from moe.tiles.gpu import INTERPRETER

@triton.jit
def kernel(N: tl.constexpr, OVERLAP: tl.constexpr):
    tl.static_assert(N > 0)

def run(*numbers):
    with compiling.compile_only() as binaries:
        for number in numbers:
            launch(kernel, (1,), gpu, number)
    return binaries

def start(*numbers):
    with compiling.compile_in_threads():
        for number in numbers:
            launch(kernel, (1,), gpu, number)

def compiled_by():
    names = [name.startswith("moe-compile") for name in threads]
    threads.clear()
    return ["pool" if in_pool else "caller" for in_pool in names]

gpu, found, threads = dataclasses.replace(INTERPRETER, arch="sm_90"), {}, []
triton.knobs.compilation.listener = lambda **_: threads.append(threading.current_thread().name)
with compiling.compile_only(gpu):
    start(1, 0, 2, 1)
    found["warm-up"] = [type(binary).__name__ for binary in run(1, 2)], compiled_by()
    try:
        run(0)
    except Exception as error:
        found["failure"] = compiling.is_build_failure(error)
    with ThreadPoolExecutor(4) as pool:
        binaries = list(pool.map(lambda _: build(kernel, (1,), {}, 3, False), range(4)))
    found["callers"] = len(set(map(id, binaries))), compiled_by()
    del triton.AsyncCompileMode
    start(4)
    found["renamed"] = len(run(4)), compiled_by()
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    (script := tmp_path_factory.mktemp("threads") / "script.py").write_text(SCRIPT)
    return json.loads(run_python("-c", f"import runpy; runpy.run_path({str(script)!r})"))


def test_the_warm_up_compiles_each_kernel_once_in_its_pool(found):
    assert found["warm-up"] == [["CompiledKernel"] * 2, ["pool"] * 2]


def test_a_failure_in_the_pool_is_raised_by_the_next_launch(found):
    assert found["failure"] is True


def test_callers_that_start_together_share_one_binary(found):
    assert found["callers"] == [1, ["caller"]]


def test_without_tritons_background_mode_the_caller_compiles(found):
    assert found["renamed"] == [1, ["caller"]]
