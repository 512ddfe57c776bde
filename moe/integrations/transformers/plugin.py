"""Registers the experts with transformers, which is imported only then."""

import pkgutil
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from moe.hf.source import require
from moe.integrations.transformers import NAME, lora, packed
from moe.integrations.transformers.patches import warn_of_change, wrap
from moe.integrations.transformers.weights import (
    fp8_weight,
    is_fp8,
    is_hooked,
    runs_on_moe,
    weight_names,
)

_UNWARNED = f'a model that ignores experts_implementation="{NAME}" may not warn of it'
_UNCHECKED = "quantised checkpoints are not checked as they load"


def register_transformers() -> None:
    """Make `experts_implementation="moe"` available in transformers, fp8 checkpoints included."""
    transformers = require("transformers", "register_transformers()")
    try:
        from transformers.integrations.moe import ExpertsInterface

        from moe.integrations.transformers.experts import fp8_forward, plain_forward
    except ImportError as error:
        raise ImportError(
            f"transformers {transformers.__version__} lacks the experts interface that this "
            f"package was tested with ({error}): install transformers 5.17"
        ) from error
    ExpertsInterface.register(NAME, plain_forward)
    if fp8 := _find("integrations.finegrained_fp8:FP8ExpertsInterface", "fp8 checkpoints raise"):
        fp8.register(NAME, fp8_forward)
    # transformers accepts the name for any model, and never calls us where there is no hook.
    model = transformers.PreTrainedModel
    wrap(model, "post_init", _post_init, _UNWARNED)
    wrap(model, "set_experts_implementation", _set_implementation, _UNWARNED)
    if quantizer := _find("quantizers:HfQuantizer", _UNCHECKED):
        wrap(quantizer, "postprocess_model", _postprocess, _UNCHECKED)
    packed.guard_models(model)
    lora.install()


def _find(path: str, without: str) -> Any:
    try:
        return pkgutil.resolve_name(f"transformers.{path}")
    except (ImportError, AttributeError):
        warn_of_change(f"transformers' {path.partition(':')[2]} is gone", without)
        return None


def _post_init(method: Callable[..., Any], model: Any, *args: Any, **keywords: Any) -> Any:
    result = method(model, *args, **keywords)
    _check_model(model)
    return result


def _postprocess(method: Callable[..., Any], quantizer: Any, model: Any, **keywords: Any) -> Any:
    result = method(quantizer, model, **keywords)
    _check_model(model)
    for path, module in model.named_modules():
        is_ours = is_hooked(module) and runs_on_moe(module.config) and is_fp8(module)
        if is_ours and not hasattr(module.down_proj, "to_local"):
            for name in weight_names(module):
                fp8_weight(module, name).check_scales(f"{path}.{name}")
    return result


def _set_implementation(
    method: Callable[..., Any], model: Any, experts_implementation: Any, *args: Any, **keywords: Any
) -> Any:
    result = method(model, experts_implementation, *args, **keywords)
    _check_request(model, experts_implementation)
    return result


def _check_model(model: Any) -> None:
    if hasattr(model.config, "_experts_implementation"):
        _check_request(model, model.config._experts_implementation)
    else:
        warn_of_change("The config's _experts_implementation is gone", _UNWARNED)


def _check_request(model: nn.Module, requested: Any) -> None:
    if NAME not in (requested.values() if isinstance(requested, dict) else [requested]):
        return
    modules = dict(model.named_modules())
    if any(map(is_hooked, modules.values())):
        return
    for name, module in modules.items():
        if name.rpartition(".")[2] == "experts" or "num_experts" in vars(module):
            warnings.warn(
                f"{type(module).__name__} has no hook for an experts_implementation, so "
                f'"{NAME}" changes nothing in this model: drop the setting, or try its MoE blocks '
                "with moe.MoELayer.from_pretrained()",
                stacklevel=1,  # Nested models then warn from one line, and so only once.
            )
            return
