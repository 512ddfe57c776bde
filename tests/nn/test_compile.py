import copy
from contextlib import contextmanager

import pytest
import torch
import triton
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from moe.nn.warmup import compile_kernels
from moe.reference import relative_error
from tests.nn.layers import LATENT, with_lora
from tests.support.oracle import BIASED, EVERYTHING, FAMILIES, assert_close, gradients, make_layer

ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.mark.parametrize(
    "options",
    [EVERYTHING | {"keep_stats": True}, FAMILIES["llama4"] | {"routed_scaling_factor": 2.5}],
    ids=["everything", "llama4"],
)
def test_one_graph_trains_at_every_token_count(options, plain):
    layer, counter = make_layer(**options, num_experts=16), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (2, 7, 64):
        x = torch.randn(tokens, 64)
        assert_close(gradients(layer, x, compiled), gradients(layer, x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_one_graph_serves_every_token_count(format, plain):
    layer = make_layer(**EVERYTHING, dtype=torch.bfloat16).quantize(format)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    with torch.inference_mode():
        for batch, tokens in ((2, 3), (7, 7), (64, 2)):
            x = torch.randn(batch, tokens, 64).bfloat16()
            assert torch.equal(compiled(x), layer(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("options", [{}, BIASED], ids=["plain", "wide"])
def test_inference_is_two_operators(options, plain):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view:
                names.append(op.name())
            return op(*args, **kwargs or {})

    layer, names = make_layer(**options, dtype=torch.bfloat16), []
    x = torch.randn(1, 1, 64).bfloat16()
    with torch.no_grad(), Recorder():
        layer(x)
    assert names == ["moe::route_tokens", "moe::experts"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("format", [None, "int8"])
def test_warming_up_leaves_no_gradient_and_no_load(format, mode, plain):
    """What `warmup` does on a GPU."""
    layer = with_lora(make_layer(**EVERYTHING | LATENT, batch_invariant=True))
    before = copy.deepcopy((layer.quantize(format) if format else layer).state_dict())
    with mode():
        compile_kernels(layer, max_tokens=3, training=True)
    layer.update_selection_bias()
    assert_close(layer.state_dict(), before, 0)
    assert all(parameter.grad is None for parameter in layer.parameters())


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "fp8"])
def test_nothing_compiles_after_warmup(format, monkeypatch):
    layer = make_layer(**BIASED, hidden_size=256, intermediate_size=128, **ON_GPU)
    if format:
        layer.quantize(format)
    layer.warmup(128, training=not format)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **kw: compiled.append(kw["repr"])
    )
    for tokens in (1, 15, 16, 17, 97, 100, 101, 102):
        x = torch.randn(tokens, 256, **ON_GPU)
        with torch.no_grad(), no_host_sync():
            layer(x)
        if not format:
            with no_host_sync():
                out, stats = layer(x.requires_grad_(), return_stats=True)
                (out.square().sum() + stats.balance_loss + stats.z_loss).backward()
                ids, real = torch.zeros_like(x[:, :2], dtype=torch.int64), x[:, 0] > 0
                layer(x, topk_ids=ids, mask=real, return_stats=True)[0].square().sum().backward()
                layer.update_selection_bias()
    assert compiled == []


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 97])
@torch.no_grad()
def test_a_cuda_graph_replays_with_new_routing(tokens):
    layer, x = make_layer(**EVERYTHING, **ON_GPU), torch.randn(tokens, 64, **ON_GPU)
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(out, layer(x))


@pytest.mark.gpu
def test_reduce_overhead_serves_and_trains():
    layer = make_layer(**EVERYTHING, **ON_GPU)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    (counts := torch._dynamo.utils.counters["inductor"]).clear()
    for _ in range(4):
        x = torch.randn(97, 64, **ON_GPU)
        with torch.no_grad():
            assert relative_error(compiled(x), layer(x)) < 0.008
    for _ in range(4):
        x = torch.randn(97, 64, **ON_GPU)
        expected = gradients(layer, x)
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(gradients(layer, x, compiled), expected, 0.03)
    assert counts["cudagraph_skips"] == 0
