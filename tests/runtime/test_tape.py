"""A replayed pass is the pass itself."""

import weakref
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from moe.kernels import passes
from moe.ops import dispatch, replay
from moe.runtime import recording
from tests.support.cases import HERE, make_case
from tests.support.tiles import covering, label, shape_of

SIZES = {"hidden": 256, "inner": 128, "experts": 4, "top_k": 2}
TOKENS = 3


def kind_and_loads(tile):
    return tile.kernel, tile.tma


def wide(tile):
    """The interpreter takes long over many small programs."""
    return replace(tile, block_n=64) if tile.kernel == "vector" else tile


@pytest.mark.parametrize(
    ("format", "tiles"),
    [
        (format, tiles)
        for format in ("bf16", "fp8")
        for tiles in covering(
            shape_of(**SIZES, format=format), TOKENS, HERE, "forward", kind_and_loads
        )
    ],
    ids=label,
)
def test_other_tensors_replay_one_tape_to_the_same_bits(device, monkeypatch, format, tiles):
    tiles = {name: wide(tile) for name, tile in tiles.items()}
    monkeypatch.setattr(dispatch, "tiles_for", lambda *_: tiles)
    replay._tape.cache_clear()
    for skipped in (0, 8):  # The second call's tokens start inside their storage.
        case = make_case(device, TOKENS, **SIZES, format=format, bias=True, routing="absent")
        case = replace(case, x=torch.cat([case.x.new_ones(skipped, 256), case.x])[skipped:])
        out = case.run()
        assert out.any() and torch.equal(out, case.run_tiles(tiles))
    assert replay._tape.cache_info()[:2] == (1, 1)


def test_a_replay_saves_the_same_pre_activation(device, monkeypatch):
    case = make_case(device, TOKENS, **SIZES)
    for tiles in covering(case.shape, TOKENS, HERE, "forward", lambda tile: tile.kernel):
        if tiles["up"].sorts:
            monkeypatch.setattr(dispatch, "tiles_for", lambda *_, tiles=tiles: tiles)
            replayed, direct = (
                passes.empty_saved(case.x, case.routing, case.experts) for _ in "ab"
            )
            dispatch.forward(case.x, case.routing, case.experts, replayed.zero_())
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
    def record(launches, kernel, grid, options, *args):
        launches.append(
            recording.Launch(defaultdict(lambda: lambda: None), grid, args)
        )  # It takes other arguments.

    case = make_case(device)
    expected = case.run()
    monkeypatch.setattr(recording, "_record", record)
    monkeypatch.setattr(replay, "_replaying", True)
    replay._tape.cache_clear()
    with pytest.warns(UserWarning, match="launching directly") as caught:
        outputs = case.run(), case.run()
    replay._tape.cache_clear()
    assert len(caught) == 1
    assert expected.any() and all(torch.equal(out, expected) for out in outputs)


def test_a_fault_of_the_pass_is_not_blamed_on_the_launcher(device, monkeypatch):
    monkeypatch.setattr(passes, "forward", lambda: None)
    replay._tape.cache_clear()
    with pytest.raises(TypeError, match="positional arguments"):
        make_case(device).run()
    assert replay._replaying
