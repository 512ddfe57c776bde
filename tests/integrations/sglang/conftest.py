import logging
from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def start(monkeypatch, device):
    """A function that sets up what SGLang's scheduler does before it builds a model."""
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.1")
    from sglang.srt import runtime_context
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.plugins.hook_registry import HookRegistry
    from sglang.srt.server_args import ServerArgs

    from moe.integrations.sglang.plugin import register
    from tests.integrations.sglang.layers import pretend_gpu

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
        pretend_gpu(monkeypatch, (9, 0))
        dispatcher = "sglang.srt.layers.moe.token_dispatcher.standard"
        monkeypatch.setattr(f"{dispatcher}.get_device", lambda: device)
    with torch.device(device):
        yield start
    runtime_context.reset_context()


@pytest.fixture
def lines(caplog):
    """A function that gives our warnings so far. Each is logged once in a process."""
    from moe.integrations.sglang import limits

    limits.say.cache_clear()
    ours = limits.log.name
    return lambda: [
        line for name, level, line in caplog.record_tuples if name == ours and level > logging.INFO
    ]
