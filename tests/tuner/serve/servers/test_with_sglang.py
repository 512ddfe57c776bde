"""The commands, the model's folder and the launcher's hooks, against SGLang's own code."""

import argparse
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace

import pytest
import torch
import triton

from tuner.serve import report

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("sglang")]

SGLANG = "serve.engine=sglang"
NOT_DETERMINISTIC = SimpleNamespace(
    deterministic=SimpleNamespace(enable_deterministic_inference=False)
)


@pytest.fixture(autouse=True)
def local(monkeypatch):
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.1")


def test_sglangs_benchmark_runs_the_command_and_gives_every_figure(
    deployments, real_benchmark, monkeypatch
):
    if find_spec("datasets") is None:  # The benchmark imports it only for a set of images.
        placeholder = module_from_spec(ModuleSpec("datasets", None))
        placeholder.load_dataset = None
        monkeypatch.setitem(sys.modules, "datasets", placeholder)
    found = real_benchmark(deployments(SGLANG)[0])
    counts = found["completed"], found["total_input_tokens"], found["total_output_tokens"]
    assert counts == (8, 8 * 12, 8 * 4)
    assert all(found[key] >= 0 for key in report.FIGURES)


def test_sglang_parses_the_servers_command(deployments):
    from sglang.srt.server_args import ServerArgs

    from moe.integrations.sglang.plugin import register

    register()
    (ours,) = deployments(SGLANG, "tp=2", "ep=2", "serve.backends=moe", "serve.side_by_side=true")
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser(allow_abbrev=False))
    parsed = ServerArgs.from_cli_args(parser.parse_args(ours.serve_words(8000)))
    assert (parsed.host, parsed.moe_runner_backend) == ("127.0.0.1", "moe")
    assert (parsed.tp_size, parsed.ep_size, parsed.max_running_requests) == (4, 2, 4)
    assert parsed.disable_radix_cache and parsed.max_total_tokens >= 4 * parsed.context_length
    assert parsed.sleep_on_idle


@pytest.mark.parametrize(
    ("dtype", "method"),
    [("bf16", None), ("fp8", "fp8"), ("int4", "compressed-tensors"), ("nvfp4", "modelopt_fp4")],
)
def test_sglang_reads_the_models_folder(deployments, dtype, method):
    from sglang.srt.configs.model_config import ModelConfig

    config = ModelConfig(deployments(SGLANG, f"dtype={dtype}")[0].model.source)
    assert (config.quantization, config.num_hidden_layers) == (method, 2)


@pytest.mark.parametrize("version", [triton.__version__, "3.2.0"], ids=["own", "older"])
def test_the_report_names_the_tuned_file_that_sglang_read(
    deployments, version, tmp_path, monkeypatch, caplog
):
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as lookup

    monkeypatch.setenv("SGLANG_MOE_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr(lookup, "get_device_name", lambda: "NVIDIA H200")
    monkeypatch.setattr(lookup, "get_exec", lambda: NOT_DETERMINISTIC)
    folder = tmp_path / "configs" / f"triton_{version.replace('.', '_')}"
    folder.mkdir(parents=True)
    path = folder / lookup.get_config_file_name(4, 64, None)
    path.write_text('{"1": {}}')
    with caplog.at_level("INFO"):
        assert lookup.get_moe_configs.__wrapped__(4, 64, None)
        assert not lookup.get_moe_configs.__wrapped__(8, 64, None)
    assert deployments(SGLANG)[0].facts(caplog.text)["tiles"] == [str(path)]


def test_the_launchers_hooks_reach_sglangs_loader(deployments, monkeypatch, capsys):
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_loader import loader
    from sglang.srt.plugins.hook_registry import HookRegistry

    monkeypatch.setattr(HookRegistry, "_hooks", type(HookRegistry._hooks)(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())
    monkeypatch.setattr(loader, "initialize_dummy_weights", lambda model: None)
    monkeypatch.setattr(ModelRunner, "load_model", lambda runner: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 3 * 2**29)
    import tuner.serve.sglang.launcher  # noqa: F401

    HookRegistry.apply_hooks()
    loader.initialize_dummy_weights(model := torch.nn.Linear(64, 64))
    ModelRunner.load_model(SimpleNamespace(model=model))
    log, default = capsys.readouterr().out, deployments(SGLANG)[0]
    assert float(model.weight.std()) == pytest.approx(0.01, rel=0.1)
    assert default.objection(log) is None and default.facts(log)["weights_gib"] == 1.5
