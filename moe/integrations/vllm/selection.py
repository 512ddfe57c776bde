"""Which layers are ours. vLLM picks for the others, as if there were no flag."""

from collections.abc import Callable
from typing import Any

import vllm.envs
from vllm.config import get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import FusedMoEConfig
from vllm.platforms import current_platform

from moe.formats.registry import FORMATS
from moe.integrations.vllm.experts import MoeExperts
from moe.integrations.vllm.families import family_refusal
from moe.integrations.vllm.kinds import kind_of
from moe.integrations.vllm.method import adopt, model_family
from moe.integrations.vllm.oracles import choosing_ours

_log = init_logger("vllm.moe")


def ours_or_vllms(build: Callable[[], Any], config: FusedMoEConfig) -> Any:
    """A layer's quantisation method. `build` makes it for the back end that `config` names."""
    fields = dict(vars(config))
    if (reason := _model_refusal() or _layer_refusal(config)) is None:
        try:
            with choosing_ours():
                method = build()
        except (ValueError, NotImplementedError, AssertionError):
            pass  # If we are not the cause, vLLM's own choice raises it again.
        else:
            kind = kind_of(method)
            refused = kind and kind.is_fp8 and method.experts_cls is not MoeExperts
            if kind and not refused and _method_refusal(method) is None:
                return adopt(method, kind)
    vars(config).update(fields, moe_backend="auto")  # An oracle may have padded the sizes.
    method = build()
    unknown = f"there is no kernel for this scheme of {type(method).__name__}"
    say_declined(fields["moe_backend"], reason or _method_refusal(method) or unknown)
    return method


def say_declined(backend: str, reason: str) -> None:
    _log.warning_once("--moe-backend %s leaves experts to vLLM's own choice: %s.", backend, reason)


def _model_refusal() -> str | None:
    """Some models rely on vLLM's own kernels, and say so only once they have loaded."""
    engine = get_current_vllm_config_or_none()
    if engine is None:
        return None
    if getattr(engine.kernel_config, "monokernel", False):
        return "the specialised decoding kernels read the experts in vLLM's layout"
    return family_refusal(model_family(), current_platform.is_device_capability_family(100))


def _layer_refusal(config: FusedMoEConfig) -> str | None:
    format = config.activation_format
    return MoeExperts.is_supported_config(MoeExperts, config, None, None, format)[1]


def _method_refusal(method: Any) -> str | None:
    if (kind := kind_of(method)) is None:
        return None
    if reason := kind.declined or kind.scheme.refusal(kind.block, "zeros" in kind.names):
        return reason
    format, dtype = FORMATS[kind.scheme.format], method.moe.in_dtype
    if format.scaling is not None and dtype not in format.activations:
        return f"the kernels do not take {dtype} activations with {format.name} weights"
    if kind.activations is not None and vllm.envs.VLLM_STRICT_QUANT_SCHEME:
        return "VLLM_STRICT_QUANT_SCHEME=1, and the kernels may leave activations in 16 bits"
    return None
