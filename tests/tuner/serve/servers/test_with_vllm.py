"""The commands, the model's folder and the random weights, against vLLM's own code."""

import pytest
import torch

from tests.tuner.serve.servers.vllm_model import experts_of, load_on_cpu
from tuner.serve import report

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("vllm")]

SMALL = "model.hidden_size=256", "model.intermediate_size=128", "model.num_experts=8"
ROUTERS = "mlp.gate.weight", "mlp.router.weight"


@pytest.fixture(autouse=True)
def local(monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    # vLLM's command line would leave this for later tests.
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")


def parse(deployment, monkeypatch):
    from vllm import platforms
    from vllm.entrypoints.cli.serve import make_arg_parser, validate_parsed_serve_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from moe.integrations.vllm.plugin import register

    register()
    monkeypatch.setattr(platforms.current_platform, "device_type", "cpu")
    parsed = make_arg_parser(FlexibleArgumentParser()).parse_args(deployment.serve_words(8000)[1:])
    validate_parsed_serve_args(parsed)
    return parsed


def test_vllms_benchmark_runs_the_command_and_gives_every_figure(
    deployments, real_benchmark, monkeypatch
):
    from vllm import platforms

    monkeypatch.setattr(platforms, "current_platform", platforms.current_platform)
    found = real_benchmark(deployments()[0])
    counts = found["completed"], found["total_input_tokens"], found["total_output_tokens"]
    assert counts == (8, 8 * 12, 8 * 4)
    assert all(found[key] >= 0 for key in report.FIGURES)


def test_vllm_parses_the_servers_command(deployments, monkeypatch):
    from vllm.config import CacheConfig
    from vllm.utils.import_utils import resolve_obj_by_qualname

    (ours,) = deployments("ep=2", "serve.backends=moe_bf12", "serve.side_by_side=true")
    parsed = parse(ours, monkeypatch)
    assert (parsed.host, parsed.moe_backend, parsed.max_num_seqs) == ("127.0.0.1", "moe_bf12", 4)
    assert parsed.enable_expert_parallel and not parsed.enable_prefix_caching
    # Keys and values of 2 layers with 2 heads of 128. Each request needs a block, and vLLM one.
    block_bytes = CacheConfig.DEFAULT_BLOCK_SIZE * 2 * 2 * 2 * 128 * 2
    assert parsed.kv_cache_memory_bytes // block_bytes >= 4 + 1
    assert isinstance(resolve_obj_by_qualname(parsed.worker_extension_cls), type)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        *(("qwen3_30b", dtype) for dtype in ("bf16", "fp8", "fp8_channel", "fp8_tensor")),
        *(("qwen3_30b", dtype) for dtype in ("int4", "int8", "mxfp4", "nvfp4", "mxfp8")),
        ("gpt_oss_20b", "mxfp4"),
    ],
)
def test_vllm_builds_the_model_and_our_kernels_run_its_random_experts(
    deployments, plain, model, dtype
):
    from vllm.model_inspection import collect_layer_backends, format_layer_backends

    import tuner.serve.vllm.random_weights  # noqa: F401

    (ours,) = deployments(f"model={model}", f"dtype={dtype}", "serve.backends=moe", *SMALL)
    with load_on_cpu(ours.model.source, "moe", "moe_random") as built:
        table = format_layer_backends(collect_layer_backends(built))
        ids = torch.arange(8, dtype=torch.int32).repeat(3, 1)[:, : ours.job.shape.top_k]
        x = torch.randn(3, 256).bfloat16()
        output = experts_of(built)[-1].forward_modular(x, torch.ones(ids.shape), ids.contiguous())
    assert ours.facts(table)["experts"] == ["MoeExperts"]
    assert 2e-5 < output.float().std() < 0.01  # Each format gives about 1e-3, as bf16 does.
    routers = [it for name, it in built.named_parameters() if name.endswith(ROUTERS)]
    assert [it.dtype for it in routers] == [torch.bfloat16] * 2
