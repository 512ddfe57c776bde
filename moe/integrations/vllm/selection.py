"""Which layers are ours. vLLM picks for the others, as if there were no flag."""

from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, UnquantizedFusedMoEMethod

from moe.integrations.vllm.experts import BLOCK_SIDES, MoeExperts
from moe.integrations.vllm.packing import say_unpacked
from moe.integrations.vllm.plugin import NAMES, PACKED
from moe.integrations.vllm.unquantized import UnquantizedMethod

_log = init_logger("vllm.moe")


def ours_or_vllms(build: Callable[[], Any], config: FusedMoEConfig) -> Any:
    """A layer's quantisation method. `build` makes it for the back end that `config` names."""
    fields = dict(vars(config))
    try:
        method = build()
    except (ValueError, NotImplementedError) as error:  # If we are not the cause, it comes again.
        reason: str | None = str(error).partition(". Expected one of")[0].rstrip(".")
    else:
        if config.moe_backend not in NAMES:  # `unquantized_class` has declined it.
            return method
        if (reason := _refusal(method)) is None:
            if config.moe_backend == PACKED and not isinstance(method, UnquantizedMethod):
                say_unpacked("they are fp8")
            return method
    vars(config).update(fields)  # An oracle may have padded the sizes.
    _decline(config, reason)
    return build()


def unquantized_class(config: FusedMoEConfig) -> type:
    supported, reason = MoeExperts.is_supported_config(
        MoeExperts, config, None, None, config.activation_format
    )
    if supported:
        return UnquantizedMethod
    _decline(config, reason)
    return UnquantizedFusedMoEMethod


def _refusal(method: Any) -> str | None:
    if getattr(method, "experts_cls", None) is not MoeExperts:
        return f"{type(method).__name__} takes no plugin's kernels"
    # compressed-tensors tells the oracle 128 x 128, whatever the checkpoint has.
    block = getattr(method, "weight_block_size", None)
    if block and not set(block) <= BLOCK_SIDES:
        return f"kernel does not support fp8 blocks of {list(block)}"
    return None


def _decline(config: FusedMoEConfig, reason: str | None) -> None:
    _log.warning_once(
        "--moe-backend %s leaves experts to vLLM's own choice: %s.", config.moe_backend, reason
    )
    config.moe_backend = "auto"
