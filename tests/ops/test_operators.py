"""The experts as operators: under torch.compile, in CUDA graphs, and when a kernel is missing."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import triton
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import moe
from moe.ops import dispatch
from moe.reference import relative_error
from moe.tiles.shape import PASSES
from moe.tiles.tile import KERNELS
from tests.support.cases import ROUTINGS, Case, check_output, check_training, make_case
from tests.support.tiles import GPUS, covering


class Calls(TorchDispatchMode):
    """Records the calls of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "moe":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def test_every_operator_passes_opcheck(device):
    case = make_case(device)
    with Calls() as recorded:
        case.run()
        case.run(out=torch.empty_like(case.x))
        case.trainable().gradients(Case.run, case.x)
    assert len({operator for operator, _ in recorded.calls}) == len(recorded.calls) == 4
    for operator, args in recorded.calls:
        if operator is torch.ops.moe.experts_backward.default:  # It has no derivative of its own.
            args = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
        assert set(torch.library.opcheck(operator, tuple(args)).values()) == {"SUCCESS"}


def test_the_first_releases_operator_calls_still_work(plain):
    case, absent = make_case("cpu").trainable(["x"]), [None] * 4
    weights = case.gate_up, *absent, case.down, *absent
    args = case.x, *case.routing, *weights, "bf16", "swiglu", 4, False
    out, saved = torch.ops.moe.experts_saving(*args)
    (expected,) = torch.autograd.grad(case.run(), case.x, out)
    assert torch.equal(torch.autograd.grad(out, case.x, out)[0], expected)
    with torch.no_grad():
        assert torch.equal(torch.ops.moe.experts(*args), out)
        (found,) = torch.ops.moe.experts_backward(out, saved, [True] + [False] * 5, *args)
    assert torch.equal(found, expected)


def test_the_profiler_sees_the_operator(device):
    case = make_case(device, 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        case.run()
    assert "moe::experts" in {event.name for event in profile.events()}


def test_threads_get_their_own_results(device):
    cases = [make_case(device, 3) for _ in range(4)]
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(Case.run, cases))
    assert all(torch.equal(out, case.run()) for out, case in zip(outputs, cases, strict=True))


def test_meta_tensors_give_the_shape():
    case = make_case("meta")
    assert (case.run().shape, case.run().device.type) == (case.x.shape, "meta")


@pytest.mark.parametrize(("format", "training"), [("bf16", True), ("fp8", False)])
def test_one_graph_serves_every_token_count(device, format, training):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(moe.fused_experts, backend=counter, fullgraph=True, dynamic=True)
    # Sizes that are equal in the first call are assumed to stay so, hence 7 first.
    for tokens, routing in ((7, "ragged"), (2, "one_expert"), (64, "absent")):
        case = make_case(device, tokens, format=format, routing=routing)
        if training:
            case = case.trainable()
            out = case.run(compiled)
            check_training(case, lambda _, out=out: out)
        else:
            out = case.run(compiled)
        assert relative_error(out, case.expected()) < case.tolerance
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_the_host_never_waits(device):
    case = make_case(device, 40).trainable()
    expected = case.gradients(Case.run, case.x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = case.gradients(Case.run, case.x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(found[name], expected[name]) for name in found)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 15, 97])
def test_a_cuda_graph_follows_new_routing(device, tokens):
    case, graph = make_case(device, tokens), torch.cuda.CUDAGraph()
    case.run()
    with torch.cuda.graph(graph):
        out = case.run()
    for draw in ROUTINGS.values():
        case.ids.copy_(draw(tokens, 2, 4))
        graph.replay()
        assert torch.equal(out, check_output(case))


@pytest.mark.gpu
def test_nothing_compiles_after_the_warm_up(device, monkeypatch):
    case, compiled = make_case(device), []
    assert dispatch.compile_all(case.x, case.routing, case.experts, False, 97) > 0
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k))
    for tokens in (1, 15, 16, 17, 97):
        check_output(make_case(device, tokens))
    assert [call["repr"] for call in compiled] == []


@pytest.mark.skipif("hopper" not in KERNELS, reason="there are no Hopper kernels")
@pytest.mark.parametrize("pass_name", PASSES)
def test_unbuildable_hopper_kernels_warn_once_and_give_way(device, monkeypatch, pass_name):
    look_up = dispatch.tiles_for

    def prefer_hopper(shape, tokens, gpu, name, without):
        if name != pass_name or "hopper" in without:
            return look_up(shape, tokens, gpu, name, without | {"hopper"})
        return covering(shape, tokens, GPUS["sm_90"], name, lambda t: t.kernel == "hopper" or None)[
            0
        ]

    monkeypatch.setattr(dispatch, "tiles_for", prefer_hopper)
    monkeypatch.setattr(dispatch, "_unbuildable", set())
    monkeypatch.setitem(sys.modules, "moe.kernels.hopper.launchers", None)  # Importing it fails.
    case = make_case(device, 40, hidden=256, inner=128).trainable()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_training(case)
        check_training(replace(case, ids=case.ids.flip(0)))
    (message,) = [str(warning.message) for warning in caught if "Hopper" in str(warning.message)]
    assert triton.__version__ in message
    assert "portable kernels" in message
