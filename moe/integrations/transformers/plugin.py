"""Registers the experts with transformers, which is imported only then."""

import functools
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn

from moe.hf.source import require
from moe.integrations.transformers import NAME, lora
from moe.integrations.transformers.weights import is_hooked


def register_transformers() -> None:
    """Make `experts_implementation="moe"` available in transformers, fp8 checkpoints included."""
    transformers = require("transformers", "register_transformers()")
    try:
        from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
        from transformers.integrations.moe import ExpertsInterface
        from transformers.quantizers import HfQuantizer

        from moe.integrations.transformers.experts import fp8_forward, plain_forward
    except ImportError as error:
        raise ImportError(
            f"transformers {transformers.__version__} lacks the experts interface that this "
            f"package was tested with ({error}): install transformers 5.17"
        ) from error
    ExpertsInterface.register(NAME, plain_forward)
    FP8ExpertsInterface.register(NAME, fp8_forward)
    # transformers accepts the name for any model, and never calls us where there is no hook.
    _follow(transformers.PreTrainedModel, "post_init", _check_model)
    _follow(transformers.PreTrainedModel, "set_experts_implementation", _check_request)
    _follow(HfQuantizer, "postprocess_model", lambda _, model, **__: _check_model(model))
    with suppress(ImportError):
        from peft.tuners.lora.layer import ParamWrapper

        lora.install(ParamWrapper)


def _follow(owner: type, name: str, check: Callable[..., None]) -> None:
    """From now on `check` runs after the method, with the same arguments."""
    method = getattr(owner, name)
    if hasattr(method, "followed_by"):
        return

    @functools.wraps(method)
    def followed(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        check(*args, **kwargs)
        return result

    followed.followed_by = check  # type: ignore[attr-defined]
    setattr(owner, name, followed)


def _check_model(model: Any) -> None:
    _check_request(model, model.config._experts_implementation)


def _check_request(model: nn.Module, experts_implementation: Any) -> None:
    requested = experts_implementation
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
                stacklevel=1,  # One place, so that nested models warn once.
            )
            return
