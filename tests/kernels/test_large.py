"""Sizes that only a GPU can run. No test holds more than 14 GiB."""

from dataclasses import replace

import pytest
import torch

from moe.reference import relative_error
from tests.support.cases import Case, check_gradients, make_case

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def memory():
    if torch.cuda.mem_get_info()[0] < 15 * 2**30:
        pytest.skip("needs 15 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()  # Other workers share the GPU.


def test_row_offsets_pass_32_bits(device):
    case = make_case(device, 37450, hidden=7168, inner=16, experts=8, top_k=8)
    # The last token's slot for the last expert is the last sorted row.
    last = replace(case, x=case.x[-64:], ids=case.ids[-64:], topk_weights=case.topk_weights[-64:])
    out, expected = case.run(), last.expected()
    assert relative_error(out[-64:], expected) < case.tolerance
    assert relative_error(out[-1], expected[-1]) < case.tolerance


def test_weight_offsets_pass_32_bits(device):
    case = make_case(device, 1, hidden=4096, inner=1024, experts=257, top_k=1)
    case = replace(case, ids=torch.full_like(case.ids, 256))
    alone = replace(case, ids=case.ids - 256, gate_up=case.gate_up[256:], down=case.down[256:])
    assert relative_error(case.run(), alone.expected()) < case.tolerance
    grad_out = torch.randn_like(case.x)
    found = case.trainable().gradients(Case.run, grad_out)
    for name in ("gate_up", "down"):
        assert not found[name][:256].any()
        found[name] = found[name][256:]
    check_gradients(alone.trainable(), found, grad_out)


@pytest.mark.parametrize(
    ("tokens", "inner", "hidden", "experts", "top_k", "ep"),
    [
        (1, 128, 128, 8, 2, 1),
        (1, 2048, 128, 192, 6, 4),
        (33, 2048, 128, 64, 6, 1),
        (32768, 2048, 511, 8, 2, 4),
        (40000, 1024, 1024, 192, 6, 1),
    ],
)
def test_the_sizes_of_vllms_own_tests(device, tokens, inner, hidden, experts, top_k, ep):
    case = make_case(device, tokens, hidden, inner, experts // ep, top_k)
    ids = torch.rand(tokens, experts, device=device).topk(top_k).indices.int()
    ids[0, 0] = 0  # With no pair here, zeros would be right.
    case = replace(case, ids=ids, total_experts=experts)
    assert relative_error(case.run(), case.expected()) < case.tolerance
