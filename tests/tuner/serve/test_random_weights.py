import torch

from tests.hf.tiny import transformers
from tuner.serve.random_weights import randomize


def test_random_weights_send_different_tokens_to_all_experts():
    sizes = {"hidden_size": 64, "moe_intermediate_size": 8, "num_attention_heads": 4}
    config = transformers.Qwen3MoeConfig(
        vocab_size=512, num_hidden_layers=4, num_experts=32, **sizes
    )
    randomize(model := transformers.Qwen3MoeModel(config), config)
    with torch.no_grad():
        logits = model(torch.arange(256)[None], output_router_logits=True).router_logits[-1]
    loads = logits.topk(8).indices.flatten().bincount(minlength=32)
    assert loads.min() > 64 / 3 and loads.max() < 64 * 2
