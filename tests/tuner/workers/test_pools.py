"""The pools fill Triton's cache with the very binaries that the real calls ask for."""

import pytest

from tests.support.processes import run_python

pytestmark = pytest.mark.compiles

FORKED = """
from tuner.bench.contenders.base import BenchProblem
from tuner.bench.contenders.ours import MOE, UNTUNED
from tuner.bench.grids import cases
from tuner.workers.forked_pool import compiling

problem = BenchProblem(cases(job)[0], job.workload("meta").batch(1))
dry_runs = {"broken": lambda: 1 / 0, "untuned": lambda: UNTUNED.dry_run(problem)}
with compiling(dry_runs, job.gpu, 2, 600) as wait:
    wait("untuned")
real_call = lambda: MOE.dry_run(problem)
"""
CALIBRATING = """
from tuner.calibrate import sweep
from tuner.calibrate.stages import Stages

tiles = {name: next(sweep.plausible(name, job.shape, 1, job.gpu)) for name in ("up", "down")}
sweep.plausible = lambda name, *_: [tiles[name]]
sweep.precompile([sweep.SweepCase(job.shape, (1,))], job.gpu, job.out / "log")
stages = Stages(job.workload("meta").batch(1), job.gpu)
real_call = lambda: [stages.run(name, tile)(0) for name, tile in tiles.items()]
"""
SCRIPT = """
import triton
from moe.runtime.compile import compile_only
from tuner.config.compose import compose_job

job = compose_job(["mode=bench", "model=qwen3_30b", "hw=a100", "out={out}"])
{precompile}
hits = []
triton.knobs.compilation.listener = lambda **event: hits.append(event["cache_hit"])
with compile_only(job.gpu):
    real_call()
print(len(hits), all(hits))
"""


@pytest.mark.parametrize("precompile", [FORKED, CALIBRATING], ids=["bench", "calibrate"])
def test_later_calls_find_their_kernels_compiled(tmp_path, precompile):
    script = SCRIPT.format(out=tmp_path, precompile=precompile)
    count, all_hit = run_python("-c", script, TRITON_CACHE_DIR=str(tmp_path)).split()[-2:]
    assert (int(count) >= 2, all_hit) == (True, "True")


AUTOTUNED = """
import sys, torch, triton
from moe.runtime.compile import autotuned_kernels, every_configuration, listing
from tests.support.tiles import GPUS

@triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2, 4)], key=[])
@triton.jit
def peer(x):
    pass

assert autotuned_kernels(sys.modules[__name__]) == [peer]
with listing(GPUS["sm_90"]) as kernels, every_configuration():
    peer[(1,)](torch.empty(1, device="meta"))
print([compile().metadata.num_warps for compile in kernels.values()])
"""


def test_a_peers_autotuned_kernel_is_listed_in_every_configuration(tmp_path):
    (script := tmp_path / "peer.py").write_text(AUTOTUNED)
    assert "[1, 2, 4]" in run_python("-c", f"import runpy; runpy.run_path({str(script)!r})")
