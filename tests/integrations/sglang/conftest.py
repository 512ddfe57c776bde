import logging
from types import SimpleNamespace

import pytest
import torch


def _stand_in_for_an_h100(monkeypatch):
    """SGLang picks a quantisation method by the GPU, and by what its compiled kernels take."""
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS, mxfp4

    monkeypatch.setitem(QUANTIZATION_METHODS, "mxfp4", mxfp4.Mxfp4Config)
    for name, answer in {
        "awq.awq.verify_marlin_supported": None,
        "moe_wna16.get_device_capability": (9, 0),
        "modelopt_quant.is_cuda": True,
        "modelopt_quant._worker_device_capability": (9, 0),
        "compressed_tensors.compressed_tensors.CompressedTensorsConfig._check_scheme_supported": 0,
    }.items():
        target = f"sglang.srt.layers.quantization.{name}"
        monkeypatch.setattr(target, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr("sglang.srt.layers.moe.token_dispatcher.standard.get_device", lambda: "cpu")


@pytest.fixture
def start(monkeypatch, device):
    """A function that sets up what SGLang's scheduler does before it builds a model."""
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.1")
    from sglang.srt import runtime_context
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.plugins.hook_registry import HookRegistry
    from sglang.srt.server_args import ServerArgs

    from moe.integrations.sglang.plugin import register

    register()
    HookRegistry.apply_hooks()

    def start(backend="moe", rank=0, **options):
        runtime_context.reset_context()
        options = {"model_path": "dummy", "moe_runner_backend": backend} | options
        arguments, ranks = ServerArgs(**options), runtime_context.SpawnRanks(rank)
        runtime_context.publish(arguments, role="scheduler", ranks=ranks)
        initialize_moe_config()
        # Nothing is reduced, so one process can play each rank in turn.
        group = SimpleNamespace(
            world_size=arguments.tp_size, device=device, rank_in_group=rank, cpu_group=None
        )
        stage = SimpleNamespace(world_size=1, rank_in_group=0, is_first_rank=1, is_last_rank=1)
        parallel = runtime_context.get_parallel()
        groups = {"tp_group": group, "attn_tp_group": group, "pp_group": stage}
        for name in ("moe_tp", "moe_ep"):
            size, place = (getattr(parallel, f"{name}_{it}") for it in ("size", "rank"))
            groups[f"{name}_group"] = SimpleNamespace(world_size=size, rank_in_group=place)
        parallel.override_permanently(**groups)
        return arguments

    if device == "cpu":
        _stand_in_for_an_h100(monkeypatch)
    with torch.device(device):
        yield start
    runtime_context.reset_context()


@pytest.fixture
def lines(caplog):
    """A function that gives our warnings so far. Each is logged once in a process."""
    from moe.integrations.sglang import limits

    limits._say.cache_clear()
    ours = limits.log.name
    return lambda: [
        line for name, level, line in caplog.record_tuples if name == ours and level > logging.INFO
    ]
