"""A real model on the CPU. It downloads 2.7 GB: `pytest tests/hf/test_granite.py --download`."""

import pytest
import torch

import moe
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
