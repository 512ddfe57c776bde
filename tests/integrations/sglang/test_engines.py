"""Whole engines on saved checkpoints: our log-probabilities against those of SGLang's kernels.

The engines start side by side, and find the back end by its entry point, so the package must be
installed. `-s` shows the distances.
"""

import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.integrations.sglang.checkpoints import save
from tests.support.paths import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.sglang, pytest.mark.xdist_group("sglang_engines")]

# An engine is (family, format, back end). SGLang's Triton kernels take mxfp4 only as bf16.
THEIRS = {
    ("qwen", "bf16", "moe"): ("qwen", "bf16", "triton"),
    ("qwen", "bf16", "moe_bf12"): ("qwen", "bf16", "triton"),
    ("glm", "fp8", "moe_fp7"): ("glm", "fp8", "triton"),
    ("gpt_oss", "mxfp4", "moe"): ("gpt_oss", "bf16", "triton"),
}
STAGES = ("loaded", "updated_from_disk", "updated_from_tensors")
# These are shares of the distance between two unrelated models. Rounding to fp8 costs the most.
BOUNDS = {"bf16": 0.02, "mxfp4": 0.02, "fp8": 0.15}
MORE_OPTIONS = json.loads(os.environ.get("SGLANG_TEST_OPTIONS", "{}"))


class Engines:
    def __init__(self, folder, wanted, cleanup):
        self._folder, self._processes = folder, {}
        for port, engine in enumerate(dict.fromkeys([*wanted, *map(THEIRS.get, wanted)]), 29700):
            family, format, backend = engine
            checkpoints = [folder / f"{family}-{format}-{seed}" for seed in (0, 1)]
            for seed, checkpoint in enumerate(checkpoints):
                if not checkpoint.exists():
                    save(checkpoint, family, format, seed)
            options = {"moe_runner_backend": backend, "nccl_port": port} | MORE_OPTIONS
            words = *checkpoints, json.dumps(options), self._path(engine, "json")
            variables = {"TRITON_CACHE_DIR": str(self._path(engine, "cache"))}
            variables |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
            with self._path(engine, "log").open("wb") as log:
                process = subprocess.Popen(
                    [sys.executable, "-m", "tests.integrations.sglang.engine", *words],
                    cwd=ROOT,
                    env=os.environ | variables,
                    stdout=log,
                    stderr=log,
                )
            self._processes[engine] = cleanup.enter_context(process)
            cleanup.callback(process.terminate)

    def _path(self, engine, suffix):
        return self._folder / f"{'-'.join(engine)}.{suffix}"

    def log(self, engine):
        self._processes[engine].wait()
        return self._path(engine, "log").read_text()

    def result(self, engine, key):
        log, path = self.log(engine), self._path(engine, "json")
        found = json.loads(path.read_text()) if path.exists() else {}
        assert key in found, log[-4000:]
        return found[key]


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    selected = [item for item in request.session.items if item.module is request.module]
    wanted = [item.callspec.params["engine"] for item in selected]
    with ExitStack() as cleanup:
        yield Engines(tmp_path_factory.mktemp("engines"), wanted, cleanup)


def distances(ours, theirs):
    """The medians in prefill and in decoding, up to the first step whose tokens differ.

    Rounding flips a few routing choices, each of which moves one token far.
    """
    found = [[], []]
    for request in zip(ours, theirs, strict=True):
        for step, ((token, values), (their_token, expected)) in enumerate(
            zip(*request, strict=True)
        ):
            gaps = (abs(a - b) for a, b in zip(values, expected, strict=True))
            found[step > 0].append(statistics.mean(gaps))
            if token != their_token:
                break
    return [statistics.median(phase) if phase else float("inf") for phase in found]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("engine", THEIRS, ids="-".join)
def test_log_probabilities_agree_with_sglangs(engines, engine, stage):
    theirs = THEIRS[engine]
    found = distances(engines.result(engine, stage), engines.result(theirs, stage))
    unrelated, _ = distances(*(engines.result(theirs, it) for it in STAGES[:2]))
    print(f"{engine} {stage}: {found[0]:.4f} and {found[1]:.4f}, of {unrelated:.2f}")
    assert max(found) < BOUNDS[engine[1]] * unrelated


@pytest.mark.parametrize("engine", THEIRS, ids="-".join)
def test_our_kernels_run_and_none_compiles_while_serving(engines, engine):
    format = engine[2].partition("_")[2] or engine[1]
    assert f" {format} kernels, with tiles from" in engines.log(engine)
    assert "--moe-runner-backend moe" not in engines.log(engine)
    assert engines.result(engine, "kernels_after") == engines.result(engine, "kernels_before") != []
