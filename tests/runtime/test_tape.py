"""A replayed pass is the pass itself."""

import weakref
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import triton
import triton.language as tl

from moe.kernels import passes
from moe.kernels.overlap import await_inputs
from moe.kernels.sort import sort_by_expert, sort_thresholds
from moe.ops import dispatch, replay
from moe.runtime import tape
from moe.runtime.launch import launch
from moe.runtime.starter import Starter
from tests.support.cases import HERE, ON_GPU, check_training, make_case
from tests.support.fences import fenced
from tests.support.tiles import covering, label, shape_of

SIZES = {"hidden": 256, "inner": 128, "experts": 4, "top_k": 2}
TOKENS = 3


def kind_and_loads(tile):
    return tile.kernel, tile.tma


def wide(tile):
    """The interpreter takes long over many small programs, and the compiler over a wide one."""
    return replace(tile, block_n=64) if tile.kernel == "vector" and not ON_GPU else tile


@pytest.mark.parametrize(
    ("format", "tiles"),
    [
        (format, tiles)
        for format in ("bf16", "fp8", "int4")[: 2 + ON_GPU]
        for tiles in covering(shape_of(**SIZES, format=format), 6, HERE, "forward", kind_and_loads)
    ],
    ids=label,
)
def test_a_tape_replays_on_fewer_tokens_to_the_same_bits(device, monkeypatch, format, tiles):
    tiles = {name: wide(tile) for name, tile in tiles.items()}
    monkeypatch.setattr(dispatch, "tiles_for", lambda *_: tiles)
    replay._tape.cache_clear()
    case = make_case(device, 5, **SIZES, format=format, bias=True, routing="absent")
    with fenced() as fences:  # The copies start inside their storage.
        out = replace(case, x=fences.copy(case.x), ids=fences.copy(case.ids)).run()
    assert out.any() and torch.equal(out, case.run_tiles(tiles))
    assert replay._tape.cache_info().currsize == 1  # the one for 6 tokens


def test_a_new_count_records_nothing_in_training(device, monkeypatch):
    check_training(make_case(device, 6, bias=True).trainable())
    monkeypatch.setattr(replay, "Tape", None)
    check_training(make_case(device, 5, bias=True, routing="ragged").trainable())


def test_the_sort_of_many_pairs_keeps_to_fewer_than_it_recorded(device):
    def positions(ids, gpu):
        plan = sort_by_expert(ids, 3, 16, 64, HERE)
        out = ids.new_empty(ids.shape)
        launch(copy, (1,), HERE, plan.position, out, ids.numel())
        return out

    tokens = sort_thresholds(8)[-1] + 2  # The sort then takes two launches.
    ids = torch.randint(3, (tokens, 8), device=device, dtype=torch.int32)
    with fenced():
        found = dispatch.run_by_token(positions, (ids,), ())
    assert torch.equal(found.flatten().long(), ids.flatten().argsort(stable=True).argsort())


@triton.jit(do_not_specialize=["count"])
def copy(source, out, count, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    lanes = tl.arange(0, 8192)
    tl.store(out + lanes, tl.load(source + lanes, lanes < count), lanes < count)


@triton.jit
def fill(out, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    tl.store(out + tl.program_id(0), tl.num_programs(0))


def test_a_result_that_is_no_multiple_of_the_count_gets_its_own_tape(device):
    def one_more(x, gpu):
        out = x.new_empty(len(x) + 1)
        launch(fill, (len(out),), HERE, out)
        return out

    for tokens in (5, 6):
        out = dispatch.run_by_token(one_more, (torch.ones(tokens, 4, device=device),), ())
        assert out.tolist() == [tokens + 1] * (tokens + 1)


def test_ranges_are_two_an_octave():
    tops = [replay.top_of_range(tokens) for tokens in range(1, 100)]
    assert sorted(set(tops)) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128]
    assert all(tokens <= top < 1.5 * tokens for tokens, top in enumerate(tops, 1))


def test_a_replay_saves_the_same_pre_activation(device, monkeypatch):
    case = make_case(device, TOKENS, **SIZES)
    for tiles in covering(case.shape, TOKENS, HERE, "forward", lambda tile: tile.kernel):
        if tiles["up"].sorts:
            monkeypatch.setattr(dispatch, "tiles_for", lambda *_, tiles=tiles: tiles)
            rows = dispatch.ForwardRows(case.x, *case.routing)
            _, replayed = dispatch.forward_saving(rows, case.experts.flatten())
            direct = passes.empty_saved(case.x, case.routing, case.experts)
            case.run_tiles(tiles, saved=direct)
            assert replayed.any() and torch.equal(replayed, direct)


def test_a_tape_keeps_no_tensor_alive(device):
    replay._tape.cache_clear()
    case = make_case(device)
    references = [weakref.ref(tensor) for tensor in (case.run(), case.x, case.gate_up, case.down)]
    del case
    assert replay._tape.cache_info().currsize == 1
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.parametrize(
    "dropped",
    [
        lambda out: out.mul_(2),
        lambda out: out + 1,
        lambda out: out.T.contiguous(),
        lambda out: out.float(),
        lambda out: torch.zeros_like(out),
    ],
    ids=["in place", "new tensor", "copying view", "cast", "fill"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_recording_refuses_what_it_cannot_replay(device, monkeypatch, dropped, mode):
    forward = passes.forward
    monkeypatch.setattr(passes, "forward", lambda *args: dropped(forward(*args)))
    replay._tape.cache_clear()
    with mode(), pytest.raises(NotImplementedError, match="would drop aten"):
        make_case(device).run()


def test_a_changed_launcher_warns_once_and_launches_directly(device, monkeypatch):
    case = make_case(device)
    expected = case.run()
    monkeypatch.setattr(tape, "starter", lambda _: Starter(lambda: None))  # other arguments
    monkeypatch.setattr(replay, "_replaying", True)
    replay._tape.cache_clear()
    with pytest.warns(UserWarning, match="launching directly") as caught:
        outputs = case.run(), case.run()
    replay._tape.cache_clear()
    assert len(caught) == 1
    assert expected.any() and all(torch.equal(out, expected) for out in outputs)


def test_launches_that_a_profiler_watches_go_through_triton(device, monkeypatch):
    case = make_case(device, TOKENS)
    expected = case.run()
    monkeypatch.setattr(replay, "_tape", None)
    monkeypatch.setattr(replay, "_stop_replaying", None)
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", hook := Mock(spec=[]))
    assert torch.equal(case.run(), expected)
    assert hook.called == ON_GPU  # The interpreter reports nothing.


def test_a_fault_of_the_pass_is_not_blamed_on_the_launcher(device, monkeypatch):
    monkeypatch.setattr(passes, "forward", lambda: None)
    replay._tape.cache_clear()
    with pytest.raises(TypeError, match="positional arguments"):
        make_case(device).run()
    assert replay._replaying
