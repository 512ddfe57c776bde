import logging

import pytest
import torch


def _scaled_fp8_quant(weight, scale):
    """For the CUDA kernel with which vLLM brings gate and up under one scale."""
    return (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


@pytest.fixture
def engine(monkeypatch, device):
    """What vLLM's worker sets up before it builds a model. Yields the config."""
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    from moe.integrations.vllm.plugin import register

    register()
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.v1.worker import workspace

    if device == "cpu":
        monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
        monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", _scaled_fp8_quant)
    config = VllmConfig(device_config=DeviceConfig(device))
    workspace.init_workspace_manager(torch.device(device))
    with set_current_vllm_config(config), torch.device(device):
        yield config
    workspace.reset_workspace_manager()


@pytest.fixture
def warnings_of_vllm(engine):
    """A list that grows. vLLM's loggers do not propagate, and say most things once a process."""
    from vllm import logger

    from moe.integrations.vllm.interface import load_backend

    load_backend()  # Without a GPU, vLLM warns as its modules are first imported.
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    root = logging.getLogger("vllm")
    level = root.level
    root.addHandler(handler)
    root.setLevel(logging.WARNING)
    logger._print_warning_once.cache_clear()
    yield lines
    root.removeHandler(handler)
    root.setLevel(level)
