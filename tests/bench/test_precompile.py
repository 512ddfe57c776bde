"""The pool fills Triton's cache with the very binaries that the real calls ask for."""

import os
import subprocess
import sys

SCRIPT = """
import triton
from moe.runtime.compile import compile_only
from tuner.bench.contenders import MOE, UNTUNED, Cell
from tuner.bench.grids import cases
from tuner.bench.precompile import compiling
from tuner.config import compose_job

job = compose_job(["mode=bench", "model=qwen3_30b", "hw=a100", "workers=2"])
cell, hits = Cell(cases(job)[0], job.workload("meta").batch(1)), []
rehearsals = {"broken": lambda: 1 / 0, "untuned": lambda: UNTUNED.rehearse(cell)}
with compiling(job, rehearsals) as wait:
    wait("untuned")
triton.knobs.compilation.listener = lambda **event: hits.append(event["cache_hit"])
with compile_only(job.gpu):
    MOE.rehearse(cell)
print(len(hits), all(hits))
"""


def test_later_calls_find_their_kernels_compiled(tmp_path, pytestconfig):
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=pytestconfig.rootpath,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    count, all_hit = result.stdout.split()
    assert (int(count) >= 2, all_hit) == (True, "True")
