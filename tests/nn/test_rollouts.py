"""What reinforcement learning asks for: replayed picks, masks, and the same bits in any batch."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from moe.reference import relative_error
from tests.nn.layers import LATENT, with_lora
from tests.support.oracle import (
    BIASED,
    EVERYTHING,
    FAMILIES,
    assert_close,
    gradients,
    make_layer,
)


def test_replaying_its_own_picks_changes_nothing(device):
    layer, x = make_layer(**BIASED, device=device), torch.randn(1, 3, 64, device=device)
    ids = layer.router(x[0]).ids[None].to(torch.uint8)
    assert_close(gradients(layer, x, lambda x: layer(x, topk_ids=ids)), gradients(layer, x))


def test_given_picks_are_weighed_by_the_router_and_counted(plain):
    def by_definition(x):
        scores = F.linear(x, layer.router.weight).sigmoid().gather(1, ids.clamp(0, 3))
        return layer.experts(x, ids, 2.5 * F.normalize(scores * (ids >= 0) * (ids < 4), 1))

    layer, x = make_layer(**BIASED, routed_scaling_factor=2.5), torch.randn(5, 64)
    ids = torch.tensor([[3, 0], [3, 3], [-1, 1], [3, 2**32], [-1, -1]])
    actual = gradients(layer, x, lambda x: layer(x, topk_ids=ids))
    assert_close(actual, gradients(layer, x, by_definition))
    assert layer(x, topk_ids=ids, return_stats=True)[1].token_counts.tolist() == [1, 1, 0, 4]
    before = layer.router.selection_bias.clone()
    layer.update_selection_bias(1)
    assert (layer.router.selection_bias - before).round().tolist() == [1, 1, 1, -1]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_masked_rows_count_in_no_loss_and_no_load(scoring, plain):
    def step(layer, x, **keywords):
        _, stats = layer(x, return_stats=True, **keywords)
        (stats.balance_loss + stats.z_loss).backward()
        layer.update_selection_bias()
        router = layer.router
        return stats._asdict() | {"grad": router.weight.grad, "bias": router.selection_bias}

    layer, x = make_layer(scoring=scoring, selection_bias=True), torch.randn(3, 9, 64)
    real = torch.arange(9) < torch.tensor([[2], [0], [5]])
    x[~real] = 5 * x[0, -1]
    assert_close(step(copy.deepcopy(layer), x, mask=real), step(copy.deepcopy(layer), x[real]))
    assert torch.equal(layer(x, mask=real), layer(x))
    _, stats = layer(x * torch.nan, mask=torch.zeros_like(real), return_stats=True)
    assert not any(tensor.any() for tensor in stats)


def test_one_graph_takes_picks_masks_and_adapters_at_every_token_count(plain):
    def step(run):
        def loss(x):
            out, stats = run(x, topk_ids=ids, mask=real, return_stats=True)
            return out + stats.balance_loss + stats.z_loss

        return {name: t for name, t in gradients(layer, x, loss).items() if t is not None}

    layer = with_lora(make_layer(**EVERYTHING | LATENT, batch_invariant=True))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (7, 13):
        x, ids = torch.randn(tokens, 64), torch.randint(4, (tokens, 2))
        real = torch.rand(tokens) < 0.7
        assert_close(step(compiled), step(layer), 1e-4)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"topk_ids": torch.zeros(6, 2, dtype=torch.int64)}, "must be [2, 3, 2]"),
        ({"topk_ids": torch.zeros(2, 3, 2)}, "as integers"),
        ({"topk_ids": [[0, 1]]}, "is a list"),
        ({"mask": torch.ones(3, 2, dtype=torch.bool)}, "must be [2, 3]"),
        ({"mask": torch.ones(2, 3)}, "attention_mask.bool()"),
        ({"mask": torch.ones(2, 3, dtype=torch.bool, device="meta")}, "mask is on meta"),
    ],
)
def test_wrong_picks_and_masks_are_named(keywords, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make_layer()(torch.ones(2, 3, 64), **keywords)


def assert_batch_invariant(layer, x, batches):
    with torch.no_grad():
        out = layer(x)
        for rows in batches:
            assert torch.equal(layer(x[rows]), out[rows])
    assert torch.equal(layer(x[batches[0]].requires_grad_()), out[batches[0]])
    layer.batch_invariant = False
    assert relative_error(out, layer(x)) < 0.06


@pytest.mark.parametrize(
    "options",
    [EVERYTHING | LATENT | {"router_softcap": 9.0}, FAMILIES["qwen3_next"], FAMILIES["llama4"]],
    ids=["everything", "qwen3_next", "llama4"],
)
def test_a_token_has_the_same_bits_in_any_batch(options, plain):
    layer = make_layer(**options, batch_invariant=True)
    batches = [slice(5, 24), *(slice(first, first + 1) for first in range(0, 67, 6))]
    assert_batch_invariant(layer, torch.randn(67, 64), batches)


def test_the_kernels_give_a_token_the_same_bits_in_any_batch(device):
    factory = {"device": device, "dtype": torch.bfloat16}
    layer = make_layer(**FAMILIES["qwen3_next"], **factory, batch_invariant=True)
    assert_batch_invariant(layer, torch.randn(3, 64, **factory), [slice(2, 3)])


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "fp8"])
def test_bits_hold_from_one_token_to_thousands(format):
    factory = {"device": "cuda", "dtype": torch.bfloat16}
    sizes = {"hidden_size": 1024, "intermediate_size": 128, "num_experts": 16, "latent_size": 256}
    options = FAMILIES["qwen3_next"] | BIASED | LATENT | sizes | {"shared_intermediate_size": 128}
    layer = make_layer(**options, **factory, batch_invariant=True)
    if format:
        layer.quantize(format)
    batches = [slice(7, 7 + tokens) for tokens in (300, 1, 15, 4096)]
    assert_batch_invariant(layer, torch.randn(16384, 1024, **factory), batches)
