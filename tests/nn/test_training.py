import copy
import runpy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moe.reference import relative_error
from tests.support.oracle import (
    BIASED,
    EVERYTHING,
    EXAMPLE,
    assert_close,
    gradients,
    make_layer,
    plain_path,
)

COMPILE = partial(torch.compile, fullgraph=True, backend="aot_eager")


def checkpointed(function, reentrant=False):
    return partial(checkpoint, function, use_reentrant=reentrant)


def total_loss(out, balance_loss, z_loss):
    return out.square().mean() + 0.3 * balance_loss + 0.1 * z_loss


def accumulate(layer, batches, loss_of):
    """The gradients of one step over several batches, and the selection bias after it."""
    for x in batches:
        (loss_of(x.detach().requires_grad_()) / len(batches)).backward()
    layer.update_selection_bias(0.5)
    return {name: p.grad for name, p in layer.named_parameters()} | dict(layer.named_buffers())


def expected_step(layer, batches):
    layer = copy.deepcopy(layer)

    def loss_of(x):
        out, stats = layer(x, return_stats=True)
        return total_loss(out, *stats[:2])

    return accumulate(layer, batches, loss_of)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_the_stats_follow_their_definitions(scoring, device, plain):
    layer, x = make_layer(scoring=scoring, device=device), torch.randn(21, 64, device=device)
    _, stats = layer(x.view(3, 7, 64), return_stats=True)
    logits = x @ layer.router.weight.T
    counts = logits.topk(2).indices.flatten().bincount(minlength=4)
    scores = logits.softmax(1) if scoring == "softmax" else F.normalize(logits.sigmoid(), 1)
    expected = 4 * (counts / 42 * scores.mean(0)).sum(), logits.logsumexp(1).square().mean()
    assert torch.equal(stats.token_counts, counts)
    for losses in zip(stats, expected, strict=False):
        grads = (
            torch.autograd.grad(loss, layer.router.weight, retain_graph=True) for loss in losses
        )
        assert relative_error(*losses) < 1e-5
        assert relative_error(*(grad for (grad,) in grads)) < 1e-4


@pytest.mark.parametrize(
    "wrap",
    [checkpointed, COMPILE, lambda f: checkpointed(COMPILE(f)), lambda f: COMPILE(checkpointed(f))],
    ids=["checkpoint", "compile", "compile inside", "compile outside"],
)
def test_kept_stats_train_the_router(wrap, plain):
    layer, batches = make_layer(**BIASED, keep_stats=True), torch.randn(2, 9, 64)
    expected, run = expected_step(layer, batches), wrap(lambda x: layer(x))
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        actual = accumulate(layer, batches, lambda x: total_loss(run(x), *layer.stats[:2]))
    assert_close(actual, expected)
    assert copy.deepcopy(layer).stats is None


@pytest.mark.parametrize(
    "wrap",
    [partial(checkpointed, reentrant=True), lambda f: COMPILE(checkpointed(f))],
    ids=["reentrant", "compile outside"],
)
def test_returned_stats_train_the_router(wrap, plain):
    def block(x):
        out, stats = layer(x, return_stats=True)
        return out, stats.balance_loss, stats.z_loss

    layer, batches, run = make_layer(**BIASED), torch.randn(2, 9, 64), wrap(block)
    expected = expected_step(layer, batches)
    assert_close(accumulate(layer, batches, lambda x: total_loss(*run(x))), expected)


def selectively_checkpointed(function):
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return partial(checkpoint, function, use_reentrant=False, context_fn=keep)


@pytest.mark.parametrize(
    "wrap",
    [
        checkpointed,
        partial(checkpointed, reentrant=True),
        selectively_checkpointed,
        lambda f: checkpointed(checkpointed(f)),
        lambda f: checkpointed(checkpointed(f), reentrant=True),
        lambda f: checkpointed(COMPILE(f)),
        lambda f: COMPILE(checkpointed(f)),
    ],
    ids=["plain", "reentrant", "selective", "nested", "mixed", "compile inside", "compile outside"],
)
def test_a_checkpointed_batch_counts_once(wrap, plain):
    """Expert 0 is at the mean only if its batch counts exactly once."""
    layer = make_layer(**BIASED, top_k=1)
    layer.router.selection_bias.zero_()
    layer.router.weight.data = torch.eye(4, 64)
    for run, experts in ((wrap(lambda x: layer(x)), [0, 0]), (layer, [1, 2, 2, 3, 3, 3])):
        run(torch.eye(64)[experts].requires_grad_()).square().sum().backward()
    layer.update_selection_bias(0.25)
    assert layer.router.selection_bias.tolist() == [0, 0.25, 0, -0.25]


@pytest.mark.parametrize("wrap", [lambda f: f, COMPILE], ids=["eager", "compiled"])
def test_kept_stats_refuse_reentrant_checkpointing(wrap, plain):
    layer = make_layer(keep_stats=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        gradients(layer, torch.randn(5, 64), checkpointed(wrap(layer), reentrant=True))


def test_the_selection_bias_follows_the_load_since_the_last_update(plain):
    layer = make_layer(**BIASED, top_k=1)
    layer.router.selection_bias.zero_()
    layer.router.weight.data = torch.eye(4, 64)
    for experts in ([0, 0, 0, 1], [0, 1, 2, 2]):
        layer(torch.eye(64)[experts])
    with torch.no_grad():  # Evaluation is not counted.
        layer(torch.eye(64)[[3] * 9])
    for _ in range(2):
        layer.update_selection_bias(0.25)
        assert layer.router.selection_bias.tolist() == [-0.25, 0, 0, 0.25]
    with pytest.raises(ValueError, match="selection_bias=True"):
        make_layer().update_selection_bias()


@pytest.mark.parametrize("router_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_trains_fp32_parameters(router_dtype, dtype, device, plain):
    layer = make_layer(**EVERYTHING | {"router_dtype": router_dtype}, device=device)
    layer.router.selection_bias[:2] += 1  # Rounding must not change the picks.
    x = torch.randn(9, 64, device=device).to(dtype)
    expected = gradients(layer, x.float())
    actual = gradients(layer, x, torch.autocast(device, torch.bfloat16)(layer.forward))
    assert (actual["out"].dtype, actual["experts.down"].dtype) == (torch.bfloat16, torch.float32)
    assert_close(actual, expected, 0.06)


def test_the_kernels_gradients_match_and_repeat(device):
    layer = make_layer(**EVERYTHING, dtype=torch.bfloat16)
    x = torch.randn(5, 64).bfloat16()
    with plain_path():
        expected = gradients(copy.deepcopy(layer).float(), x.float())
    first, second = (gradients(layer.to(device), x.to(device)) for _ in range(2))
    assert_close(first, second, 0)
    assert_close({name: tensor.cpu() for name, tensor in first.items()}, expected, 0.03)


def test_the_router_trains_over_quantised_experts(plain):
    layer, x = make_layer(dtype=torch.bfloat16), torch.randn(9, 64).bfloat16()
    expected = gradients(layer, x)
    actual = gradients(layer.quantize("int8"), x)
    assert_close(actual, {name: expected[name] for name in ("out", "x", "router.weight")}, 0.03)


def test_the_example_learns_as_plain_pytorch_does(plain):
    ours, theirs = zip(*runpy.run_path(str(EXAMPLE))["train"](steps=20), strict=True)
    assert ours[-1] < 0.7 * ours[0]
    assert ours == pytest.approx(theirs, rel=0.05)
