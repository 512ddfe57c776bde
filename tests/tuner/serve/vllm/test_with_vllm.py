"""The commands, the model's folder and the random weights, against vLLM's own code."""

import os
import sys

import pytest
import torch

from tuner.serve.vllm import client, report
from tuner.serve.vllm.runner import Comparison
from tuner.serve.vllm.server import Server, free_ports

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("vllm")]


@pytest.fixture(autouse=True)
def local(monkeypatch):
    for name in ("VLLM_HOST_IP", "no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    # vLLM's command line would leave this for later tests.
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")


def test_vllms_benchmark_runs_the_command_and_gives_every_figure(
    make_job, stand_in_server, monkeypatch
):
    from vllm import platforms

    monkeypatch.setattr(platforms, "current_platform", platforms.current_platform)
    monkeypatch.setattr(sys, "argv", [])
    contender, (port,) = Comparison(make_job()).contenders[0], free_ports(1)
    server = Server(contender.serve_words(port), port, os.environ, contender.log)
    try:
        client.preload()
        server.wait_until_ready(60)
        found = client.run_benchmark(contender.bench_words(port, 4, 0), contender.folder / "r.json")
    finally:
        server.stop()
    counts = found["completed"], found["total_input_tokens"], found["total_output_tokens"]
    assert counts == (8, 8 * 12, 8 * 4)
    assert all(found[key] >= 0 for key in report.FIGURES)


@pytest.mark.parametrize("dtype", ["bf16", "fp8", "fp8_channel", "fp8_tensor"])
def test_vllm_parses_the_servers_command_and_its_config(make_job, dtype, monkeypatch):
    from vllm import platforms
    from vllm.config import CacheConfig
    from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.transformers_utils.config import get_config
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    monkeypatch.setattr(platforms.current_platform, "device_type", "cpu")
    job = make_job(f"dtype={dtype}", "ep=2", "serve.backends=moe", "serve.side_by_side=true")
    words = Comparison(job).contenders[0].serve_words(8000)
    parsed = make_arg_parser(FlexibleArgumentParser()).parse_args(words[1:])
    validate_parsed_serve_args(parsed)
    assert (parsed.host, parsed.moe_backend, parsed.max_num_seqs) == ("127.0.0.1", "moe", 4)
    assert parsed.enable_expert_parallel and not parsed.enable_prefix_caching
    # Keys and values of 2 layers with 2 heads of 128. Each request needs a block, and vLLM one.
    block_bytes = CacheConfig.DEFAULT_BLOCK_SIZE * 2 * 2 * 2 * 128 * 2
    assert parsed.kv_cache_memory_bytes // block_bytes >= 4 + 1
    config = get_config(parsed.model_tag, trust_remote_code=False)
    assert (config.architectures, config.num_experts) == (["Qwen3MoeForCausalLM"], 128)
    if dtype != "bf16":
        fields = config.quantization_config
        scheme = get_quantization_config(fields["quant_method"]).from_config(fields)
        kept = scheme.ignore if dtype == "fp8_channel" else scheme.ignored_layers
        assert "model.layers.1.mlp.gate" in kept


def test_random_weights_send_different_tokens_to_all_experts():
    from transformers import Qwen3MoeConfig, Qwen3MoeModel
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader

    import tuner.serve.vllm.random_weights  # noqa: F401

    sizes = {"hidden_size": 64, "moe_intermediate_size": 8, "num_attention_heads": 4}
    config = Qwen3MoeConfig(vocab_size=512, num_hidden_layers=4, num_experts=32, **sizes)
    model = Qwen3MoeModel(config)
    get_model_loader(LoadConfig(load_format="moe_random")).load_weights(model, None)
    with torch.no_grad():
        logits = model(torch.arange(256)[None], output_router_logits=True).router_logits[-1]
    loads = logits.topk(8).indices.flatten().bincount(minlength=32)
    assert loads.min() > 64 / 3 and loads.max() < 64 * 2
