"""Whole engines on saved checkpoints: our log-probabilities against those of SGLang's kernels.

SGLang's noise is its own distance from the same model in float32. The engines start side by side,
and find the back end by its entry point, so the package must be installed. `-s` shows the figures.
"""

import json
import math
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from itertools import chain

import pytest
import torch

from tests.integrations.sglang.checkpoints import load_in_float32, save
from tests.integrations.sglang.engine import WATCHED, batches
from tests.support.paths import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.sglang, pytest.mark.xdist_group("sglang_engines")]

# An engine is (family, format, back end). SGLang's Triton kernels take mxfp4 only as bf16.
THEIRS = {
    ("qwen", "bf16", "moe"): ("qwen", "bf16", "triton"),
    ("qwen", "bf16", "moe_bf12"): ("qwen", "bf16", "triton"),
    ("glm", "fp8", "moe_fp7"): ("glm", "fp8", "triton"),
    ("gpt_oss", "mxfp4", "moe"): ("gpt_oss", "bf16", "triton"),
}
STAGES = {"loaded": 0, "updated_from_disk": 1, "updated_from_tensors": 0}  # the weights' seeds
PHASES = ("prefill", "decoding")
MEDIANS_VARY = 1.15  # between two engines that err alike, over so few positions
# A larger noise, as a share of the distance between unrelated models, means a wrong reference.
MOST_NOISE = {"bf16": 0.05, "fp8": 0.15}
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

    def error(self, engine, stage):
        """Its `distances` from the float32 model, on the tokens that it chose."""
        family, format, _ = THEIRS.get(engine, engine)
        model = load_in_float32(self._folder / f"{family}-{format}-{STAGES[stage]}")
        requests, exact = self.result(engine, stage), []
        for prompt, steps in zip(chain(*batches()), requests, strict=True):
            chosen = [token for token, _ in steps]
            logits = model(torch.tensor([prompt + chosen])).logits[0, len(prompt) - 1 : -1]
            exact.append(zip(chosen, logits.log_softmax(1)[:, WATCHED].tolist(), strict=True))
        return distances(requests, exact)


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
def test_log_probabilities_agree_within_sglangs_own_noise(engines, engine, stage):
    theirs = THEIRS[engine]
    apart = distances(engines.result(engine, stage), engines.result(theirs, stage))
    error, noise = engines.error(engine, stage), engines.error(theirs, stage)
    unrelated, _ = distances(*(engines.result(theirs, it) for it in list(STAGES)[:2]))
    for phase, figures in zip(PHASES, zip(apart, error, noise, strict=True), strict=True):
        shown = "from SGLang {:.4f}, from float32 {:.4f} (SGLang {:.4f})".format(*figures)
        print(f"\n{engine} {stage}, {phase}: {shown}", end="")
    assert max(noise) < MOST_NOISE[theirs[1]] * unrelated
    # Two independent errors of one size lie the root of two times that size apart.
    assert all(a < MEDIANS_VARY * math.sqrt(2) * b for a, b in zip(apart, noise, strict=True))
    assert error[1] < MEDIANS_VARY * noise[1]  # Prefill has only one position for each request.


@pytest.mark.parametrize("engine", THEIRS, ids="-".join)
def test_our_kernels_run_and_none_compiles_while_serving(engines, engine):
    format = engine[2].partition("_")[2] or engine[1]
    assert f" {format} kernels, with tiles from" in engines.log(engine)
    assert "--moe-runner-backend moe" not in engines.log(engine)
    assert engines.result(engine, "kernels_after") == engines.result(engine, "kernels_before") != []
