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


def test_bf12_changes_few_weights_and_stays_within_the_noise_of_bf16(model, tokenizer, plain):
    """Run with `-s` to see the figures."""
    model.set_experts_implementation("grouped_mm")
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    narrow = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, dtype=torch.bfloat16, experts_implementation="grouped_mm"
    )
    with torch.no_grad():
        tokens = narrow.generate(**prompt, max_new_tokens=16, do_sample=False)
        exact, stock = model(tokens).logits, narrow(tokens).logits
        logits = moe.quantize_experts(narrow, "bf12")(tokens).logits
    changed = total = 0
    for packed, whole in zip(narrow.model.layers, model.model.layers, strict=True):
        for name in ("gate_up_proj", "down_proj"):
            weight = getattr(whole.block_sparse_moe.experts, name)
            changed += int(
                (plain_weight(packed.block_sparse_moe.experts, name).dequantize() != weight).sum()
            )
            total += weight.numel()
    noise, error = relative_error(stock, exact), relative_error(logits, exact)
    print(
        f"\nbf12 changes {changed} of {total} weights ({changed / total:.4%}). Against fp32, the "
        f"logits are off by {noise:.4f} in bf16 and {error:.4f} in bf12; between the two, by "
        f"{relative_error(logits, stock):.4f}. Text: {tokenizer.decode(tokens[0])!r}"
    )
    assert 0 < changed / total < 1e-3
    assert error < 1.5 * noise
    # If it picks each next token after the stock model's earlier ones, its greedy text is the same.
    first = prompt.input_ids.shape[1]
    assert torch.equal(logits[0, first - 1 : -1].argmax(1), tokens[0, first:])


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
