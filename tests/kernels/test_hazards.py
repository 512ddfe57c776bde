"""What goes wrong only on a GPU: streams, graphs, threads, early launches and moved memory.

One shape serves nearly all, at three token counts that reach the few-token, the short and the tall
tiles. Each format's tests share a worker, and so their binaries.
"""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import moe
from moe.formats.weight import map_weight
from moe.kernels.overlap import admit_next, await_inputs
from moe.ops import dispatch
from moe.reference import relative_error
from tests.support.cases import HERE, ROUTINGS, Case, check_gradients, make_case
from tests.support.processes import run_python

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
SIZES = {"hidden": 1024, "inner": 512, "experts": 16, "top_k": 4}
COUNTS = FEW, SOME, MANY = 1, 64, 4096
FORMATS = ("bf16", "fp8", "fp7", "bf12", "int8", "int4", "int4_a8", "mxfp4", "nvfp4", "mxfp8")
STALL_CYCLES = 20_000_000


def formats(*names):
    cases = [pytest.param(name, marks=pytest.mark.xdist_group(f"hazards_{name}")) for name in names]
    return pytest.mark.parametrize("format", cases)


every_format = formats(*FORMATS)
with_bf16 = pytest.mark.xdist_group("hazards_bf16")
large = pytest.mark.xdist_group("hazards_large")


@pytest.fixture(autouse=True)
def on_the_fast_kernels():
    yield
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # Other workers share the GPU.
    assert not dispatch._unbuildable


def new_case(format, tokens=MANY, **options):
    if format in ("fp8", "fp7", "int4_a8", "fp8_tensor", "mxfp8") and not HERE.has_fp8:
        pytest.skip("needs fp8")
    return make_case(DEVICE, tokens, **SIZES | options, format=format)


def redrawn(case, tokens):
    """The same weights, with other tokens and picks."""
    (experts, hidden, _), top_k = case.down.shape, case.ids.shape[1]
    return replace(
        case,
        x=torch.randn(tokens, hidden, device=DEVICE, dtype=case.x.dtype),
        ids=ROUTINGS["distinct"](tokens, top_k, experts).to(DEVICE, torch.int32),
        topk_weights=torch.rand(tokens, top_k, device=DEVICE) + 0.1,
    )


def part(case, rows):
    return replace(case, x=case.x[rows], ids=case.ids[rows], topk_weights=case.topk_weights[rows])


def check_ends(case, out):
    for rows in (slice(16), slice(-16, None)):
        assert relative_error(out[rows], part(case, rows).expected()) < 1.4 * case.tolerance


def stall():
    """The launches queued behind this run back to back."""
    torch.cuda._sleep(STALL_CYCLES)


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function()
    return graph.replay, out


def new_layer():
    return moe.MoELayer(*SIZES.values(), device=DEVICE, dtype=torch.bfloat16).eval()


def all_equal(found, expected):
    return all(torch.equal(*pair) for pair in zip(found, expected, strict=True))


def replay_on_new_routings(format):
    for tokens in reversed(COUNTS):
        case = new_case(format, tokens)
        replay, out = captured(case.run)
        # With no work at all, the queue of tiles must still be left ready for the next replay.
        for only_id in (None, -1, 5, None):
            fresh = redrawn(case, tokens)
            case.x.copy_(fresh.x)
            case.ids.copy_(fresh.ids) if only_id is None else case.ids.fill_(only_id)
            replay()
            assert torch.equal(out, case.run())
            check_ends(case, out)


def call_from_four_threads(format):
    def work(cases):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            outs = [case.run() for case in cases * 5]
            torch.cuda.synchronize()
        return outs

    weights, start = new_case(format), threading.Barrier(4)
    shares = [[redrawn(weights, tokens) for tokens in reversed(COUNTS)] for _ in range(4)]
    torch.cuda.synchronize()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, shares))
    for cases, outs in zip(shares, results, strict=True):
        assert all_equal(outs, [case.run() for case in cases] * 5)
    check_ends(shares[0][0], results[0][0])


@pytest.mark.parametrize(
    ("check", "format"),
    [
        ("replay_on_new_routings", "fp8" if HERE.has_fp8 else "bf16"),
        ("replay_on_new_routings", "nvfp4"),
        ("call_from_four_threads", "bf16"),
        ("call_from_four_threads", "bf12"),
    ],
)
def test_a_process_may_start_with_a_capture_or_in_threads(check, format):
    assert run_python("-c", f"from {__name__} import {check}; {check}({format!r}); print('right')")


@every_format
def test_a_graph_follows_its_inputs(format):
    replay_on_new_routings(format)


@every_format
@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
def test_three_streams_share_nothing(format, graphs):
    weights = new_case(format)
    streams = [torch.cuda.Stream(priority=priority) for priority in (0, -1, 0)]
    for tokens in COUNTS:
        cases = [redrawn(weights, tokens) for _ in streams]
        wanted = [case.run() for case in cases]
        replays, differences = [captured(case.run) for case in cases if graphs], []
        torch.cuda.synchronize()
        for turn in range(20):
            for index, stream in enumerate(streams):
                with torch.cuda.stream(stream):
                    if turn == 0:
                        stall()
                    if graphs:
                        replay, out = replays[index]
                        out.zero_()
                        replay()
                    else:
                        out = cases[index].run()
                    differences.append((out != wanted[index]).any())
        torch.cuda.synchronize()
        assert not torch.stack(differences).any(), tokens


@triton.jit(do_not_specialize=["count"])
def _slow_copy(target, source, count):
    admit_next(True)
    await_inputs(True)
    tl.inline_asm_elementwise("nanosleep.u32 200000;", "=r,~{memory}", [], tl.int32, False, 1)
    for start in range(tl.program_id(0) * 4096, count, tl.num_programs(0) * 4096):
        offsets = start + tl.arange(0, 4096)
        tl.store(target + offsets, tl.load(source + offsets, offsets < count), offsets < count)


def copy_after_admitting_the_next_kernel(target, source):
    target, source = (tensor.view(torch.uint8) for tensor in (target, source))
    _slow_copy[(32,)](target, source, target.numel(), launch_pdl=True)


@every_format
@pytest.mark.skipif(HERE.capability < 90, reason="needs dependent launch")
def test_an_input_may_be_written_by_the_kernel_just_before(format):
    def inputs(case):
        found = {"x": case.x, "ids": case.ids, "topk_weights": case.topk_weights}
        for name, weights in zip(("gate_up", "down"), case.experts, strict=False):
            found |= {f"{name}.{field}": getattr(weights, field) for field in ("values", "scales")}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    weights, other_weights = new_case(format), new_case(format)
    for tokens in COUNTS:
        case, others = redrawn(weights, tokens), inputs(redrawn(other_weights, tokens))
        for name, target in inputs(case).items():
            versions, wanted, outs = (others[name], target.clone()), [], []
            for version in versions:
                target.copy_(version)
                wanted.append(case.run())
            stall()
            for version in versions * 4:
                copy_after_admitting_the_next_kernel(target, version)
                outs.append(case.run())
            assert all_equal(outs, wanted * 4), (name, tokens)


@every_format
def test_calls_may_feed_each_other_with_no_gap(format):
    """Buffers are reused at once, and our last kernel hands over to our first."""

    def chain(case, pause):
        x = case.x
        for _ in range(4):
            for _ in range(2):
                x = replace(case, x=x).run()
                pause()
            x = F.rms_norm(x, x.shape[1:])
        return x

    weights = new_case(format)
    for tokens in COUNTS:
        case = redrawn(weights, tokens)
        wanted, unpaused = chain(case, torch.cuda.synchronize), partial(chain, case, lambda: None)
        assert wanted.isfinite().all() and wanted.any()
        replay, out = captured(unpaused)
        for _ in range(5):
            stall()
            replay()
            assert all_equal([out, unpaused()], [wanted] * 2), tokens


@every_format
def test_nan_and_infinity_stay_in_their_token(format):
    weights = new_case(format)
    for tokens in (SOME, MANY):
        case = redrawn(weights, tokens)
        case.x[3] = 0
        wanted = case.run()
        case.x[0], case.x[-1, 5] = torch.nan, torch.inf
        out = case.run()
        assert torch.equal(out[1:-1], wanted[1:-1]) and not out[3].any()
        assert not out[0].isfinite().all() and not out[-1].isfinite().all()


@formats("fp8_tensor")
def test_a_static_fp8_scale_does_not_hide_nan(format):
    case, scale = new_case(format), torch.tensor(0.02, device=DEVICE)
    weights = {n: replace(getattr(case, n), input_scale=scale) for n in ("gate_up", "down")}
    case.x[1] = torch.nan
    assert replace(case, **weights).run()[1].isnan().all()


@formats("bf16", "bf12", "nvfp4")
def test_a_tape_is_not_replayed_on_misaligned_tensors(format):
    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    case = new_case(format, bias=True)
    groups = ("x", "ids", "topk_weights"), ("gate_up_bias", "down_bias"), ("gate_up", "down")
    for names in ((), *groups, ()):
        moved = {name: map_weight(shifted, getattr(case, name)) for name in names}
        check_ends(case, replace(case, **moved).run())


@every_format
def test_tapes_and_descriptors_follow_the_weights(format):
    case = new_case(format)
    wanted, old = case.run(), case
    for move in (torch.clone, lambda tensor: tensor.cpu().to(DEVICE)):
        new = replace(old, gate_up=map_weight(move, old.gate_up), down=map_weight(move, old.down))
        for weight in (old.gate_up, old.down):
            map_weight(
                lambda tensor: tensor.view(torch.uint8).fill_(255).view(tensor.dtype), weight
            )
        assert torch.equal(new.run(), wanted)
        old = new


@with_bf16
@torch.no_grad()
def test_a_layer_outlives_copies_and_a_full_memory():
    layer, x = new_layer(), new_case("bf16").x
    wanted, too_many = layer(x), x.repeat(16, 1)
    assert torch.equal(copy.deepcopy(layer.cpu().to(DEVICE))(x), wanted)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(x.device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**27) / total)
    try:  # The cap is on this process's allocator, so the device never fills.
        with pytest.raises(torch.OutOfMemoryError):
            layer(too_many)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(layer(x), wanted)


@formats("bf16", "bf12")
@torch.no_grad()
def test_nothing_compiles_after_a_warm_up(format, monkeypatch):
    layer, case, compiled = new_layer(), new_case(format, 24), []
    layer.experts.set_weights(case.gate_up, case.down)
    layer.warmup(len(case.x))
    monkeypatch.setattr(
        triton.knobs.runtime,
        "jit_post_compile_hook",
        lambda **about: compiled.append(about["repr"]),
    )
    replay, out = captured(lambda: layer(case.x))
    case.x.normal_()
    replay()
    assert torch.equal(out, layer(case.x))
    for tokens in range(1, len(case.x)):
        layer(case.x[:tokens])
    assert not compiled


@with_bf16
def test_an_old_graph_outlives_a_thousand_other_token_counts():
    case = new_case("bf16")
    wanted, (replay, out) = case.run(), captured(case.run)
    for tokens in range(MANY - 1200, MANY):
        last = part(case, slice(tokens)).run()
    check_ends(part(case, slice(len(last))), last)
    replay()
    assert torch.equal(out, wanted)


@formats("bf16", "int4")
def test_gradients_are_the_same_on_two_streams_and_in_poisoned_memory(format):
    def gradients():
        return list(case.trainable().gradients(Case.run, grad_out).values())

    case = new_case(format)
    case.ids[case.ids == 3] = -1
    grad_out, streams = torch.randn_like(case.x), [torch.cuda.Stream() for _ in range(2)]
    wanted = gradients()
    assert not any(weights[3].any() for weights in wanted[2:])  # That expert has no rows.
    for _ in range(4):
        torch.cuda.synchronize()
        found = []
        for stream in streams:
            with torch.cuda.stream(stream):
                stall()
                found += gradients()
        torch.cuda.synchronize()
        assert all_equal(found, wanted * 2)
    torch.use_deterministic_algorithms(True, warn_only=True)  # Then `empty` fills with NaN.
    try:
        assert all_equal(gradients(), wanted)
    finally:
        torch.use_deterministic_algorithms(False)


def need_gib(count):
    if torch.cuda.mem_get_info()[0] < count * 2**30:
        pytest.skip(f"needs {count} GiB of free GPU memory")


@large
def test_the_rows_of_a_training_step_pass_32_bits():
    """Only the last tokens have a gradient, so that they alone give the reference."""
    need_gib(24)
    case, last = new_case("bf16", 2**19 + 64), slice(-16, None)
    grad_out = torch.zeros_like(case.x)
    grad_out[last].normal_()
    check_ends(case, case.run())
    found = case.trainable().gradients(Case.run, grad_out)
    found |= {name: found[name][last] for name in ("x", "topk_weights")}
    check_gradients(part(case, last).trainable(), found, grad_out[last])


@large
@pytest.mark.parametrize("format", ["fp8", "bf12"])
def test_the_tokens_reach_and_pass_32_bits(format):
    """Where the Hopper kernels must give way."""
    need_gib(24)
    case = new_case(format, 2**19 + 64, hidden=4096, inner=128, experts=8, top_k=1)
    for some in (part(case, slice(2**19 - 1)), case):
        check_ends(some, some.run())


@large
@pytest.mark.parametrize("format", ["bf16", "bf12", "nvfp4", "mxfp8"])
def test_the_weights_pass_32_bits(format):
    """The last experts lie over 2**31 stored values in, and the others are zero."""

    def grown(tensor):
        out = tensor.new_zeros(before + len(tensor), *tensor.shape[1:])
        out[before:] = tensor
        return out

    need_gib(16)
    few = new_case(format, hidden=4096, inner=2048, experts=4)
    stored = few.experts.gate_up.values
    before = 2**31 // stored[0].numel() + 1
    weights = {name: map_weight(grown, getattr(few, name)) for name in ("gate_up", "down")}
    for tokens in COUNTS:
        case = redrawn(few, tokens)
        check_ends(case, replace(case, ids=case.ids + before, **weights).run())
