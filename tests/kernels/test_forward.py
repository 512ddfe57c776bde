"""`fused_experts` against the reference, on the tiles that it picks."""

import math
from dataclasses import replace

import pytest
import torch

from moe.reference import relative_error
from tests.support.cases import HERE, ROUTINGS, TOLERANCES, check_output, make_case
from tests.support.fences import fenced
from tests.support.schemes import FP8_SCHEMES, scheme_case
from tests.support.tiles import sorting


@pytest.mark.parametrize("format", TOLERANCES)
def test_each_format_matches(device, format):
    check_output(make_case(device, format=format))


@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_each_routing_matches(device, routing, tokens):
    check_output(make_case(device, tokens, routing=routing))


def test_absent_slots_add_nothing_whatever_their_gates(device):
    ids = torch.tensor([[0, -1], [-1, -1], [3, 4]], dtype=torch.int32, device=device)
    case = make_case(device, 3)
    topk_weights = case.topk_weights.masked_fill((ids < 0) | (ids > 3), math.nan)
    out = check_output(replace(case, ids=ids, topk_weights=topk_weights))
    assert not out[1].any()


@pytest.mark.parametrize("tokens", [2, 150])
def test_int64_ids_are_not_cut_to_32_bits(device, tokens):
    case = make_case(device, tokens)
    ids = case.ids.long()
    ids[0] = torch.tensor([2**32 + 1, -(2**32)])
    ids[1, 0] = 2**63 - 1
    out = check_output(replace(case, ids=ids, topk_weights=case.topk_weights.bfloat16()))
    assert not out[0].any()


@pytest.mark.parametrize("tokens", [1, 150])
def test_a_rank_that_no_token_chose_returns_zeros(device, tokens):
    case = make_case(device, tokens)
    assert not check_output(replace(case, ids=case.ids + 4, total_experts=8)).any()


def test_a_rank_may_get_far_more_than_its_share(device):
    case = make_case(device, 150)
    tiles = sorting(case.shape, 150, HERE)
    check_output(replace(case, total_experts=256), lambda case: case.run_tiles(tiles))


@pytest.mark.parametrize("scheme", FP8_SCHEMES)
def test_quantising_keeps_a_nan(device, scheme):
    case = scheme_case(device, scheme, 3, 128, 128)
    case.x[1, 3], case.x[2, 3] = math.nan, math.inf
    assert case.run(batch_invariant=True).isnan().all(1).tolist() == [False, True, True]


def test_a_nan_token_spoils_only_its_own_row(device):
    case = make_case(device, 150)
    case.x[7, 3] = math.nan
    out, others = case.run(), torch.arange(150, device=device) != 7
    assert out[7].isnan().all()
    assert relative_error(out[others], case.expected()[others]) < case.tolerance


def test_ragged_sizes_stay_inside_every_buffer(device):
    case = make_case(device, hidden=511, inner=33)
    with fenced() as fences:
        inputs = case.floats | {"ids": case.ids}
        check_output(replace(case, **{name: fences.copy(t) for name, t in inputs.items()}))


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def transposed(tensor):
    return tensor.mT.contiguous().mT


def spaced(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def broadcast(tensor):
    return tensor[:1].expand_as(tensor)


@pytest.mark.parametrize("layout", [shifted, transposed, spaced, broadcast])
def test_any_stride_and_alignment_works(device, layout):
    case = make_case(device, bias=True)
    inputs = case.floats | {"ids": case.ids}
    check_output(replace(case, **{name: layout(tensor) for name, tensor in inputs.items()}))


def test_interleaved_rows_equal_the_same_rows_stacked(device):
    case = make_case(device, bias=True, activation="swiglu_clamped")
    rows = torch.arange(64, device=device).view(2, 32).T.flatten()
    mixed = replace(case, gate_up=case.gate_up[:, rows], gate_up_bias=case.gate_up_bias[:, rows])
    assert relative_error(mixed.run(interleaved=True), case.expected()) < case.tolerance


def test_block_fp8_shards_sum_to_the_whole(device):
    case = make_case(device, 16, hidden=256, inner=384, format="fp8")
    total = 0
    for rank in range(2):
        gate_up, down = case.gate_up.shard(1, rank, 2, 2), case.down.shard(2, rank, 2)
        assert torch.equal(down.dequantize(), case.down.dequantize().chunk(2, 2)[rank])
        total += check_output(replace(case, gate_up=gate_up, down=down)).float()
    assert relative_error(total, case.expected()) < case.tolerance


@pytest.mark.parametrize("tokens", [1, 150])
def test_the_same_input_gives_the_same_bits(device, tokens):
    case = make_case(device, tokens, routing="ragged")
    assert torch.equal(check_output(case), case.run())


def test_the_inputs_are_left_as_they_were(device):
    case = make_case(device)
    inputs = [case.ids, *case.floats.values()]
    before = [tensor.clone() for tensor in inputs]
    case.run()
    assert all(map(torch.equal, inputs, before))


def test_cpu_tensors_run_plain_pytorch_without_the_interpreter(monkeypatch):
    monkeypatch.setattr("moe.ops.library.INTERPRETED", False)
    monkeypatch.setattr("moe.ops.experts.dispatch", None)
    case = make_case("cpu", bias=True, routing="absent")
    assert torch.equal(case.run(), case.expected().bfloat16())
