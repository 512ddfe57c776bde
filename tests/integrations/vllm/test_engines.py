"""Whole engines on a saved checkpoint: our log-probabilities against vLLM's and float32's.

The engines that the selected tests need start side by side. `-s` shows the distances.
"""

import json
import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from itertools import product

import pytest
import torch

from tests.integrations.vllm.saved import save_checkpoint
from tests.support.paths import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.vllm, pytest.mark.xdist_group("engines")]

MODES = ("eager", "graphs")
OURS = [
    *product(["bf16"], ["moe", "moe_bf12"], MODES),
    *product(["block", "channel"], ["moe"], MODES),
]
THEIRS = [
    *product(["bf16", "block", "channel"], ["triton"], MODES),
    ("channel", "cutlass", "eager"),
    # Marlin leaves the activations in 16 bits, as our tiles for a few tokens do.
    *product(["block", "channel"], ["marlin"], ["eager"]),
    *[("bf16", "auto", "eager")] * (find_spec("flashinfer") is not None),
]
NARROW = {  # Each engine, and the format that it runs.
    ("bf16", "moe_bf12", "captured"): "bf12",
    ("block", "moe_fp7", "captured"): "fp7",
    ("gpt_oss", "moe", "graphs"): "mxfp4",
    ("gpt_oss", "moe_a8", "eager"): "mxfp4_a8",
    ("int4", "moe", "captured"): "int4",
    ("int4", "moe_a8", "eager"): "int4_a8",
    ("awq", "moe", "captured"): "int4",
    ("nvfp4", "moe", "captured"): "nvfp4",
    ("mxfp8", "moe", "eager"): "mxfp8",
    ("int8", "moe", "eager"): "int8",
}
SHARES = {  # These are the bytes of a weight.
    ("bf16", "moe_bf12", "captured"): 1.5,
    ("block", "moe_fp7", "captured"): 0.875,
    ("awq", "moe", "captured"): 0.5,
}
FP8_ERROR = 0.2
PHASES = ("prefill", "decoding")
MEDIANS_VARY = 1.15  # between two engines that err alike, over so few positions


def baselines(ours):
    if ours in NARROW:  # FlashInfer, the default for bf16, tunes itself for minutes.
        return [(ours[0], "triton" if ours[0] == "bf16" else "auto", "eager")]
    return [it for it in THEIRS if it[0] == ours[0]]


class Engines:
    def __init__(self, wanted, folder, cleanup):
        self._folder, self._processes, self._models = folder, {}, {}
        for engine in wanted:
            kind, path = engine[0], folder / "-".join(engine)
            if kind not in self._models:
                self._models[kind] = save_checkpoint(kind, folder / kind)
            words = (
                "-m",
                "tests.integrations.vllm.engine",
                folder / kind,
                *engine[1:],
                f"{path}.json",
            )
            with path.with_suffix(".log").open("wb") as log:
                process = subprocess.Popen(
                    [sys.executable, *words], cwd=ROOT, stdout=log, stderr=log
                )
            self._processes[engine] = cleanup.enter_context(process)
            cleanup.callback(process.kill)
        self._exact = cache(self._run_exactly)

    def result(self, engine, key):
        self._processes[engine].wait(900)
        path = self._folder / ("-".join(engine) + ".json")
        found = json.loads(path.read_text()) if path.exists() else {}
        assert key in found, path.with_suffix(".log").read_text(errors="replace")[-6000:]
        return found[key]

    def table(self, engine, phase, key="requests", exact=False):
        """{(the tokens so far, the next one): its log-probability}"""
        table = {}
        for tokens, prompt, likeliest in self.result(engine, key):
            for position, top in enumerate(likeliest):
                if (position >= prompt) == (phase == "decoding"):
                    before = tuple(tokens[: position + 1])
                    right = self._exact(engine[0], tuple(tokens))[position] if exact else None
                    table |= {(before, t): float(right[t]) if exact else p for t, p in top}
        return table

    def error(self, engine, phase, key="requests"):
        return distance(self.table(engine, phase, key), self.table(engine, phase, key, exact=True))

    def worst_request(self, engine, phase):
        found, right = (self.table(engine, phase, exact=exact) for exact in (False, True))
        errors = defaultdict(list)
        for key, value in found.items():
            errors[key[0][0]].append(abs(value - right[key]))
        return max(map(statistics.median, errors.values()))

    def _run_exactly(self, kind, tokens):
        model = self._models[kind].cuda()
        return model(torch.tensor([tokens]).cuda()).logits[0].log_softmax(1).cpu().numpy()


def distance(first, second):
    """The median difference where two texts have not parted. A mean would count routers' ties."""
    shared = first.keys() & second.keys()
    assert len(shared) > 200
    return statistics.median(abs(first[key] - second[key]) for key in shared)


def assert_our_router_decoded(engines, ours):
    """It routed a single token and a batch, which take different kernels."""
    counts = engines.result(ours, "routed")
    assert 1 in counts and max(counts) > 1


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    ours = {it.callspec.params["ours"] for it in request.session.items if it.path == request.path}
    wanted = sorted(ours.union(*map(baselines, ours)))
    with ExitStack() as cleanup:
        yield Engines(wanted, tmp_path_factory.mktemp("engines"), cleanup)


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("ours", OURS, ids="-".join)
def test_log_probabilities_agree_within_vllms_own_noise(engines, ours, phase):
    assert engines.result(ours, "experts") == "MoeExperts"
    assert_our_router_decoded(engines, ours)
    triton = ours[0], "triton", ours[2]
    others = [it for it in baselines(ours) if it != triton]
    baseline = engines.table(triton, phase)
    noise = {"-".join(it[1:]): distance(baseline, engines.table(it, phase)) for it in others}
    apart = distance(baseline, engines.table(ours, phase))
    error, their_error = (engines.error(engine, phase) for engine in (ours, triton))
    shown = ", ".join(f"{name} {value:.4f}" for name, value in noise.items())
    print(f"\n{ours} {phase}: from Triton {apart:.4f} ({shown})")
    print(f"from float32 {error:.4f} (Triton {their_error:.4f})")
    assert apart < MEDIANS_VARY * max(noise.values())
    assert error < MEDIANS_VARY * their_error and their_error < FP8_ERROR
    assert engines.worst_request(ours, phase) < 0.5  # Each batch size has its own kernels.


@pytest.mark.parametrize("ours", NARROW, ids="-".join)
def test_narrow_weights_err_no_more_than_under_vllms_default(engines, ours):
    (default,) = baselines(ours)
    assert engines.result(ours, "format") == NARROW[ours]
    if ours[0] != "gpt_oss":  # That model computes the router's logits itself.
        assert_our_router_decoded(engines, ours)
    for phase in PHASES:
        error, their_error = (engines.error(engine, phase) for engine in (ours, default))
        apart = distance(engines.table(default, phase), engines.table(ours, phase))
        print(f"\n{ours} {phase}: from {engines.result(default, 'experts')} {apart:.4f}")
        print(f"from float32 {error:.4f} (vLLM {their_error:.4f})")
        # vLLM's default leaves the activations in 16 bits, so fp8 has a bound of its own.
        bound = FP8_ERROR if ours[1] == "moe_a8" else MEDIANS_VARY * their_error
        assert error < bound and their_error < FP8_ERROR
        assert engines.worst_request(ours, phase) < 0.5


@pytest.mark.parametrize("ours", [*OURS, *NARROW], ids="-".join)
def test_none_of_our_kernels_compiles_while_serving(engines, ours):
    assert not [name for name in engines.result(ours, "compiled") if name.startswith("moe.")]


@pytest.mark.parametrize("ours", [it for it in (*OURS, *NARROW) if it[2] != "eager"], ids="-".join)
def test_cuda_graphs_read_reloaded_weights(engines, ours):
    assert engines.error(ours, "decoding", "reloaded") < 1.5 * engines.error(ours, "decoding")


@pytest.mark.parametrize("ours", SHARES, ids="-".join)
def test_the_experts_take_their_share_of_the_checkpoints_bytes(engines, ours):
    stored = sum(engines.result(ours, "bytes"))
    print(f"\n{ours}: {stored} bytes of experts, {engines.result(ours, 'allocated')} in all")
    assert stored == SHARES[ours] * 2 * 16 * 3 * 512 * 256
