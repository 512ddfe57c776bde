"""Against the servers themselves. Each test is skipped where its server is not installed."""

import json

import pytest

from tests.support.processes import run_python
from tests.tuner.targets.test_targets import SGLANG_NAMES, VLLM_NAMES

SHAPE = (
    *("model.hidden_size=512", "model.intermediate_size=256", "model.num_experts=16"),
    *("model.top_k=2", "dtype=fp8"),
)

SERVERS = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("vllm", "sglang")]


@pytest.mark.parametrize("server", SERVERS)
def test_the_servers_loader_reads_our_files_and_its_kernel_takes_our_arguments(tmp_path, server):
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    output = run_python("-m", "tests.tuner.targets.on_cpu", server, tmp_path, **variables)
    assert output.count("read E=") == len(VLLM_NAMES if server == "vllm" else SGLANG_NAMES)
    assert server != "vllm" or f"Using configuration from {tmp_path}" in output


@pytest.mark.compiles
@pytest.mark.parametrize("server", SERVERS)
def test_predicted_tiles_are_compiled_for_the_absent_gpu(tmp_path, server):
    arguments = f"target={server}", "hw=b200", "batch_sizes=64", "workers=1", f"out={tmp_path}"
    run_python("-m", "tuner", *SHAPE, *arguments, TRITON_CACHE_DIR=str(tmp_path / "cache"))
    binaries = [
        json.loads(path.read_text()) for path in tmp_path.glob("cache/*/fused_moe_kernel.json")
    ]
    assert [binary["target"]["arch"] for binary in binaries] == [100, 100]


@pytest.mark.gpu
@pytest.mark.vllm
def test_vllm_given_the_folder_logs_that_it_uses_our_file(tmp_path):
    arguments = *SHAPE, "batch_sizes=[1,64]", "max_trials=3", "workers=2", f"out={tmp_path}"
    output = run_python("-m", "tuner.cli.verify_vllm", " ".join(arguments))
    (path,) = tmp_path.glob("tuned/vllm/E=*.json")
    assert f"Using configuration from {path} for MoE layer" in output
