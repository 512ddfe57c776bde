"""The counting sort against a stable argsort."""

import pytest
import torch

from moe.formats.base import WHOLE_ROW
from moe.kernels import sort
from moe.kernels.quantize import plan_quantizing, quantize_rows
from moe.kernels.sort import most_blocks, sort_by_expert, sort_thresholds
from tests.support.cases import HERE, ON_GPU, ROUTINGS
from tests.support.fences import fenced


@pytest.fixture
def counts(monkeypatch):
    """Both sides of each change of kernel. The interpreter sorts slowly, so it gets small ones."""
    if not ON_GPU:
        for name, value in {"_SCAN_WARPS": {32: 4, 128: 4}, "_CHUNK": 32, "_MAX_SPANS": 3}.items():
            monkeypatch.setattr(sort, name, value)
    return sorted({max(count + step, 1) for count in sort_thresholds(1) for step in (-1, 0)})


def check_sort(ids, experts, block_ms=(16, 64), job=None):
    with fenced():
        plan = sort_by_expert(ids, experts, *block_ms, HERE, job)
    ids = ids.flatten().cpu()
    here = (ids >= 0) & (ids < experts)
    order = torch.where(here, ids, experts).argsort(stable=True)[: here.sum()]
    position = torch.full((len(ids),), -1).index_put((order,), torch.arange(len(order)))
    offsets = [0, *ids[here].bincount(minlength=experts).cumsum(0).tolist()]
    assert plan.order[: len(order)].tolist() == order.tolist()
    assert plan.position[: len(ids)].tolist() == position.tolist()
    assert plan.offsets[: experts + 1].tolist() == offsets
    for block_m in block_ms:
        expected = [
            [expert, first, offsets[expert + 1]]
            for expert in range(experts)
            for first in range(offsets[expert], offsets[expert + 1], block_m)
        ]
        blocks = plan.blocks[block_m].view(-1, 4)
        assert blocks[0, 0] == len(expected) <= most_blocks(len(ids), experts, block_m)
        assert blocks[1 : 1 + len(expected), :3].tolist() == expected


@pytest.mark.parametrize("routing", ["absent", "ragged", "one_expert"])
def test_each_kernel_sorts_stably(device, routing, counts):
    for count in counts:
        check_sort(ROUTINGS[routing](count, 1, 4).to(device, torch.int32), 4)


def test_no_pair_may_be_here(device, counts):
    for count in (1, counts[-1]):
        check_sort(torch.full((count, 1), 4, dtype=torch.int32, device=device), 4, (32, 32))


def test_many_experts_and_int64_ids(device, counts):
    for count in counts[-2:]:
        ids = ROUTINGS["absent"](count, 1, 33)
        ids[1::7] += 2**32
        check_sort(ids.to(device), 33, (128, 16))


@pytest.mark.skipif(ON_GPU and not HERE.has_fp8, reason="needs fp8 units")
@pytest.mark.parametrize(("group", "top_k"), [(128, 2), (128, 10), (WHOLE_ROW, 2)])
def test_the_same_launch_can_quantise_the_tokens(device, group, top_k):
    x = torch.randn(7, 520, device=device).bfloat16()
    with fenced():
        job = plan_quantizing(x, group, HERE.fp8_dtype)
        check_sort(ROUTINGS["absent"](7, top_k, 16).to(device, torch.int32), 16, job=job)
    apart = quantize_rows(plan_quantizing(x, group, HERE.fp8_dtype), HERE)
    assert torch.equal(job.out.data.float(), apart.data.float())
    assert torch.equal(job.out.scales, apart.scales)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "experts"), [(8193, 4), (40000, 4), (8, 513), (500, 513), (40000, 513)]
)
def test_programs_that_take_several_chunks(device, tokens, experts):
    check_sort(ROUTINGS["absent"](tokens, 8, experts).to(device, torch.int32), experts)
