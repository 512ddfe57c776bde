"""Which of our activations an experts module computes.

Its flags do not say. So the module's `_apply_gate` is recognised, by the class that defines it,
and any other function stays unfused.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F

from moe.activations import spell

ExpertsModule: TypeAlias = Any  # transformers gives these modules no common class

_SILU = "swiglu", "silu_ungated"
_TANH_GELU = "geglu_tanh", "gelu_tanh_ungated"
# By the class of `act_fn`: ours if it gates, and ours if it does not.
_FUNCTIONS = {
    "SiLUActivation": _SILU,
    "SiLU": _SILU,
    "GELUActivation": ("geglu", "gelu_ungated"),
    "GELUTanh": _TANH_GELU,
    "NewGELUActivation": _TANH_GELU,
    "FastGELUActivation": _TANH_GELU,
    "AccurateGELUActivation": _TANH_GELU,
    "ReLUSquaredActivation": (None, "relu2"),
}


def fused_activation(module: ExpertsModule) -> str | None:
    """None unless the kernels certainly compute the same."""
    if normalizes(module):
        return None
    if not module.has_gate:
        return _function(module)[1]
    if "_apply_gate" in module.__dict__:
        return None
    form = _FORMS.get(_owner(type(module)._apply_gate))
    return form(module) if form else None


def normalizes(module: ExpertsModule) -> bool:
    """Whether each expert's output passes a norm before it is weighed."""
    return module.__dict__.get("has_post_expert_norm", False)


@torch.compiler.assume_constant_result  # torch 2.13 cannot trace a function's `__qualname__`.
def _owner(gate: Callable[..., Any]) -> str:
    """The class of transformers that defines the method."""
    known = getattr(gate, "__module__", "").startswith("transformers.")
    return gate.__qualname__.partition(".")[0] if known else ""


def _function(module: ExpertsModule) -> tuple[str | None, str | None]:
    function = module.act_fn
    return _SILU if function is F.silu else _FUNCTIONS.get(type(function).__name__, (None, None))


def _plain(module: ExpertsModule) -> str | None:
    return _function(module)[0]


def _limited(module: ExpertsModule, name: str, limit: float | None) -> str | None:
    """`act_fn` with a clamp, which the kernels have only around SiLU."""
    plain = _plain(module)
    if limit is None:
        return plain
    return spell(name, limit=limit) if plain == "swiglu" else None


def _of_fp8(module: ExpertsModule) -> str | None:
    """`FP8Experts` stands in for every model's experts. Its attributes vary by release."""
    settings = module.__dict__
    limit = module.swiglu_limit if "swiglu_limit" in settings else module.limit
    if settings.get("gate_softcap") is not None:
        return spell("situ", beta=module.gate_softcap, linear_beta=module.up_softcap)
    if module.swiglu_alpha is not None:
        return spell("swiglu_clamped", alpha=module.swiglu_alpha, limit=limit)
    return _limited(module, "swiglu_step" if settings.get("limit_after_act") else "swiglu", limit)


def _softcapped(module: ExpertsModule) -> str | None:
    function = module.act_fn
    if type(function).__name__ not in ("Inkling2SoftcappedSwiGLU", "Inkling2LoopSoftcappedSwiGLU"):
        return None
    return spell(
        "situ", beta=function.gate_softcap.softcap, linear_beta=function.up_softcap.softcap
    )


_FORMS: dict[str, Callable[[ExpertsModule], str | None]] = {
    **dict.fromkeys(("_default_apply_gate", "BeamExperts"), _plain),
    **dict.fromkeys(("Inkling2Experts", "Inkling2LoopExperts"), _softcapped),
    "FP8Experts": _of_fp8,
    "DeepseekV4Experts": lambda module: _limited(module, "swiglu", module.limit),
    **dict.fromkeys(
        ("Glm5NextTextExperts", "HYV4Experts", "HYV4VLExperts"),
        lambda module: spell("swiglu", limit=module.swiglu_limit),
    ),
    **dict.fromkeys(
        ("Step3p7Experts", "BailingHybridExperts"),
        lambda module: _limited(module, "swiglu_step", module.limit),
    ),
    **dict.fromkeys(
        ("GptOssExperts", "OpenAIPrivacyFilterExperts"),
        lambda module: spell("swiglu_clamped", alpha=module.alpha, limit=module.limit),
    ),
    "MiniMaxM3VLExperts": lambda module: spell(
        "swiglu_clamped", alpha=module.swiglu_alpha, limit=module.swiglu_limit
    ),
}
