"""A real model on the CPU. It downloads 2.7 GB: `pytest tests/hf/test_granite.py --download`."""

import pytest
import torch

import moe
from moe.integrations.transformers.weights import plain_weight
from moe.reference import relative_error
from tests.hf.tiny import transformers

pytestmark = pytest.mark.download

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYER = 11


@pytest.fixture(scope="module")
def model():
    """In fp32, so that rounding decides no routing and no token."""
    moe.register_transformers()
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


def test_logits_and_greedy_text_equal_the_stock_models(model, tokenizer, monkeypatch):
    # Interpreting the kernels of all 24 layers would take hours; this is the CPU path of users.
    monkeypatch.setattr("moe.ops.library.INTERPRETED", False)
    prompt, results = tokenizer("The capital of France is", return_tensors="pt"), []
    for implementation in ("moe", "grouped_mm"):
        model.set_experts_implementation(implementation)
        with torch.no_grad():
            tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
            results.append((tokenizer.decode(tokens[0]), model(tokens).logits))
    (text, logits), (stock_text, stock_logits) = results
    assert text == stock_text and "Paris" in text
    assert relative_error(logits, stock_logits) < 1e-4


def take_weights(model, packed):
    """Give `model` the packed experts' values. Returns the share of weights that this changes."""
    changed = total = 0
    for layers in zip(model.model.layers, packed.model.layers, strict=True):
        experts, source = (layer.block_sparse_moe.experts for layer in layers)
        for name, weight in experts.named_parameters():
            values = plain_weight(source, name).dequantize()
            changed, total = changed + int((values != weight).sum()), total + weight.numel()
            weight.copy_(values)
    return changed / total


@torch.no_grad()
def test_bf12_changes_few_weights_and_stays_within_the_noise_of_bf16(tokenizer, plain):
    """Run with `-s` to see the figures."""
    wide, narrow = (
        transformers.AutoModelForCausalLM.from_pretrained(
            NAME, dtype=dtype, experts_implementation="grouped_mm"
        )
        for dtype in (torch.float32, torch.bfloat16)
    )
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    tokens = wide.generate(**prompt, max_new_tokens=16, do_sample=False)
    exact, in_bf16 = wide(tokens).logits, narrow(tokens).logits
    in_bf12 = moe.quantize_experts(narrow, "bf12")(tokens).logits
    noise, error = relative_error(in_bf16, exact), relative_error(in_bf12, exact)
    # The format alone, in fp32 arithmetic: in bf16, rounding decides a near-tie between tokens.
    share = take_weights(wide, narrow)
    alone = relative_error(wide(tokens).logits, exact)
    text = wide.generate(**prompt, max_new_tokens=16, do_sample=False)
    # By how much fp32 prefers its own pick to another model's, at worst.
    regrets = [
        float((exact.amax(2) - exact.gather(2, logits.argmax(2, keepdim=True))[..., 0]).max())
        for logits in (in_bf16, in_bf12)
    ]
    print(
        f"\nbf12 changes {share:.4%} of the weights, which alone moves the logits by {alone:.1e}. "
        f"In bf16 arithmetic they move by {noise:.4f} without bf12 and {error:.4f} with it, and "
        f"the picks trail fp32's by at most {regrets[0]:.3f} and {regrets[1]:.3f}. "
        f"Text: {tokenizer.decode(text[0])!r}"
    )
    assert 0 < share < 1e-3 and alone < noise / 100 and error < 1.5 * noise
    assert torch.equal(text, tokens)
    assert regrets[1] <= 2 * (in_bf16 - exact).abs().max()


def test_one_layer_matches_through_the_kernels_on_real_activations(model, tokenizer, device):
    model.set_experts_implementation("grouped_mm")
    block, seen = model.model.layers[LAYER].block_sparse_moe, []
    with torch.no_grad(), block.register_forward_hook(lambda _, x, y: seen.extend((x[0], y))):
        model(**tokenizer("Experts are chosen for each token.", return_tensors="pt"))
    x, expected = (tensor[0].to(device) for tensor in seen)
    layer = moe.MoELayer.from_pretrained(NAME, layer=LAYER, device=device)
    assert layer.experts.down.dtype == torch.bfloat16
    with torch.no_grad():
        ids, weights, _ = layer.float().router(x)
        assert relative_error(layer(x), expected) < 1e-4
        # With the same routing: a near-tie may fall the other way in bf16.
        assert (
            relative_error(layer.bfloat16().experts(x.bfloat16(), ids, weights), expected) < 0.008
        )
