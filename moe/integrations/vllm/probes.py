"""Tries out what the back end relies on in vLLM's behaviour, which no signature shows.

Each probe yields what it finds changed. They run once, on the CPU, and compile nothing.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import Module, Parameter
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import direct, lifecycle

from moe.integrations.serving import PLAIN
from moe.integrations.vllm.experts import MoeExperts
from moe.integrations.vllm.method import CONVERTED
from moe.integrations.vllm.updates import needs_direct_reload

_CPU = torch.device("cpu")


def changed_behaviour() -> Iterator[str]:
    with _CPU, _quiet():
        yield from _accepted_layers()
        yield from _freed_memory()
        yield from _direct_reload()


def _accepted_layers() -> Iterator[str]:
    """vLLM adds questions to its experts from time to time, and answers them with no."""
    if not MoeExperts._supports_current_device():
        return
    layers: dict[str, dict[str, Any]] = {
        "a plain layer": {},
        "a layer with biases": {"has_bias": True},
        "a layer with a clamp": {"swiglu_limit": 7.0},
        "gpt-oss's activation": {"activation": MoEActivation.SWIGLUOAI},
        "hash routing": {"has_hash_routing": True},
    }
    for name, fields in layers.items():
        config = FusedMoEConfig(
            num_experts=8,
            experts_per_token=2,
            hidden_dim=128,
            intermediate_size=128,
            num_local_experts=8,
            num_logical_experts=8,
            device=_CPU,
            routing_method=RoutingMethodType.Renormalize,
            moe_parallel_config=FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=torch.bfloat16,
            moe_backend=PLAIN,
            **{"activation": MoEActivation.SILU, **fields},
        )
        format = config.activation_format
        if reason := MoeExperts.is_supported_config(MoeExperts, config, None, None, format)[1]:
            yield f"it declines {name} ({reason})"


class _Recorder(QuantizeMethodBase):
    """A method that notes whether vLLM has cleared the flag that guards our conversions."""

    create_weights = apply = None
    cleared = False

    def __init__(self, shrinks: bool) -> None:
        self.reloads_by_layer = shrinks

    def process_weights_after_loading(self, layer: Module) -> None:
        self.cleared = not hasattr(layer, CONVERTED)


def _model(shrinks: bool) -> Any:
    layer: Any = Module()
    layer.weight = Parameter(torch.zeros(2), requires_grad=False)
    layer.quant_method = _Recorder(shrinks)
    direct.record_checkpoint_layout(layer)
    setattr(layer, CONVERTED, True)
    return layer


def _freed_memory() -> Iterator[str]:
    if not needs_direct_reload() and direct.reloads_directly(_model(shrinks=True)):
        yield "it keeps the checkpoint's storage for packed experts"


def _direct_reload() -> Iterator[str]:
    model = _model(shrinks=False)
    if not hasattr(model.weight, "_ckpt"):
        yield "its direct reload no longer marks parameters with _ckpt"
    reload.start_reload(model)
    active = lifecycle.weight_update_active()
    reload.finish_reload(model, SimpleNamespace(word_embeddings_untied_by_checkpoint=False), _CPU)
    if not active or not model.quant_method.cleared:
        yield "its direct reload no longer tells a layer that the weights are new"


@contextmanager
def _quiet() -> Iterator[None]:
    """The reloads' log lines would read as if they were about the user's model."""
    level = direct.logger.level
    direct.logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        direct.logger.setLevel(level)
