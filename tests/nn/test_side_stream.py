"""The shared experts on a second stream, while a CUDA graph is captured."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from moe.kernels.logits import FEW_TOKENS
from moe.nn import shared_experts
from moe.nn.side_stream import is_independent
from moe.reference import activate
from tests.nn.layers import LATENT
from tests.support.oracle import EVERYTHING, make_layer

ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


def ignore(*arguments):
    return None


@torch.no_grad()
def test_only_inference_on_a_few_tokens_is_independent():
    layer, x = make_layer(**EVERYTHING), torch.randn(FEW_TOKENS + 1, 64)
    assert is_independent(layer, x[:1]) and is_independent(layer, x[1:])
    assert not any(is_independent(layer, it) for it in (x, x[:0], x[:1].clone().requires_grad_()))
    with torch.enable_grad():
        assert not is_independent(layer, x[:1])


@torch.no_grad()
def test_a_hook_or_a_wrapper_on_a_part_ends_the_independence():
    layer, x = make_layer(**EVERYTHING), torch.randn(2, 64)
    for register in (
        layer.shared.register_forward_hook,
        layer.experts.register_forward_pre_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(ignore):
            assert not is_independent(layer, x)
    with layer.register_forward_hook(ignore):  # It runs outside the fork and the join.
        assert is_independent(layer, x)
    layer.router.forward = layer.router.forward  # as accelerate does
    assert not is_independent(layer, x)
    del layer.router.forward
    layer.shared = nn.Sequential(layer.shared)
    assert not is_independent(layer, x)


@pytest.fixture
def streams(monkeypatch):
    """The stream of each call of the shared experts, which are not `batch_invariant`."""

    def note(*arguments):
        seen.append(torch.cuda.current_stream().cuda_stream)
        return activate(*arguments)

    seen = []
    monkeypatch.setattr(shared_experts, "activate", note)
    return seen


def capture(run, stream=None):
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        return graph, run()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("options", [{}, LATENT, {"batch_invariant": True}], ids=str)
@torch.no_grad()
def test_a_graph_of_several_layers_gives_the_eager_bits(options, tokens):
    model = nn.Sequential(*(make_layer(**EVERYTHING | options, **ON_GPU) for _ in range(3)))
    x = torch.randn(tokens, 64, **ON_GPU)

    def run():
        torch.cuda._sleep(100_000)  # A stream that did not wait would read the last tokens.
        return model(x * 2)

    graph, out = capture(run)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(out, run())


@pytest.mark.gpu
@torch.no_grad()
def test_each_capturing_stream_has_a_partner_outside_torchs_pool(streams):
    layer, x = make_layer(**EVERYTHING, **ON_GPU), torch.randn(8, 64, **ON_GPU)
    pool = [torch.cuda.Stream() for _ in range(64)]
    graphs = [capture(lambda: layer(x), pool[index]) for index in (0, 1, 0)]
    assert set(streams[::2]) == {torch.cuda.current_stream().cuda_stream}
    first, second, again = streams[1::2]
    assert first == again != second
    assert not {first, second} & {it.cuda_stream for it in pool}
    torch.cuda.synchronize()
    for (graph, _), stream in zip(graphs, pool[:2], strict=False):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(out, layer(x)) for _, out in graphs[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("hooked", [False, True])
def test_another_thread_captures_it_with_or_without_a_hook(hooked, streams):
    layer, x = make_layer(**EVERYTHING, **ON_GPU), torch.randn(8, 64, **ON_GPU)
    stream, run = torch.cuda.Stream(), torch.no_grad()(lambda: layer(x))
    hook = layer.shared.register_forward_hook(ignore) if hooked else nullcontext()
    with hook, ThreadPoolExecutor(1) as pool:
        graph, out = pool.submit(capture, run, stream).result()
    assert (streams[-1] == stream.cuda_stream) == hooked
    graph.replay()
    assert torch.equal(out, run())


@pytest.mark.gpu
@torch.no_grad()
def test_an_error_in_the_shared_experts_leaves_the_capture_whole(monkeypatch):
    layer, x = make_layer(**EVERYTHING, **ON_GPU), torch.randn(8, 64, **ON_GPU)
    expected = layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(x)
        monkeypatch.setattr(shared_experts, "activate", None)
        with pytest.raises(TypeError):
            layer(x)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_captures_the_compiled_layer():
    layer, x = make_layer(**EVERYTHING, **ON_GPU), torch.randn(8, 64, **ON_GPU)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    graph, out = capture(lambda: compiled(x))
    graph.replay()
    assert torch.equal(out, layer(x))
