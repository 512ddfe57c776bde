"""A whole model built and loaded by vLLM on the CPU, without the parts that need its kernels."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch

_GROUP = SimpleNamespace(
    world_size=1,
    rank=0,
    rank_in_group=0,
    is_first_rank=True,
    is_last_rank=True,
    device_group=SimpleNamespace(size=lambda: 1, rank=lambda: 0),
)


@contextmanager
def load_on_cpu(folder, backend, load_format):
    from moe.integrations.vllm.plugin import register

    register()
    from vllm import config
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.worker import workspace

    replaced = {
        "torch.accelerator.empty_cache": lambda: None,
        "vllm._custom_ops.scaled_fp8_quant": lambda weight, scale: (
            (weight.float() / scale).to(torch.float8_e4m3fn),
            scale,
        ),
        "vllm.platforms.current_platform.device_type": "cpu",
        "vllm.model_executor.models.registry._run_in_subprocess": lambda function: function(),
        **{f"vllm.distributed.parallel_state._{it}": _GROUP for it in ("TP", "PP", "DP", "EP")},
        **{f"vllm.distributed.parallel_state._{it}": _GROUP for it in ("PCP", "DCP")},
        **{
            f"vllm.model_executor.layers.quantization.{module}.init_fp8_linear_kernel": Mock()
            for module in ("fp8", "compressed_tensors.schemes.compressed_tensors_w8a8_fp8")
        },
        **{
            f"vllm.model_executor.models.{family}.Attention": torch.nn.Identity
            for family in ("qwen3_moe", "gpt_oss", "granitemoe")
        },
    }
    with ExitStack() as stack:
        for name, value in replaced.items():
            stack.enter_context(patch(name, value))
        engine = config.VllmConfig(
            model_config=config.ModelConfig(str(folder), max_model_len=64, enforce_eager=True),
            device_config=config.DeviceConfig("cpu"),
            load_config=config.LoadConfig(load_format=load_format),
            kernel_config=config.KernelConfig(moe_backend=backend),
        )
        workspace.init_workspace_manager(torch.device("cpu"))
        stack.callback(workspace.reset_workspace_manager)
        with config.set_current_vllm_config(engine), torch.no_grad():
            yield get_model(vllm_config=engine)


def experts_of(model):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    return [module for module in model.modules() if isinstance(module, RoutedExperts)]
