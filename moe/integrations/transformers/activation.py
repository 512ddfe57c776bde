"""Which of our activations an experts module computes.

Its flags do not say. So the module's `_apply_gate` is recognised by the class that defines it, and
then compared with our activation on a grid of inputs, in case a release has changed its formula.
Any other function stays unfused.
"""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F

from moe.activations import spell
from moe.reference import activate

ExpertsModule: TypeAlias = Any  # transformers gives these modules no common class

_SILU = "swiglu", "silu_ungated"
_TANH_GELU = "geglu_tanh", "gelu_tanh_ungated"
# By the class of `act_fn`: our activation for gated experts, and ours for ungated ones.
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
_OPTIONS = {"is_concatenated", "is_transposed", "has_bias", "has_gate", "has_post_expert_norm"}
# By module: the functions that were last compared with one of ours, and whether they agreed.
_COMPARED: WeakKeyDictionary[Any, tuple[object, bool]] = WeakKeyDictionary()


def fused_activation(module: ExpertsModule) -> str | None:
    """The kernels' name for the module's activation, or None unless they compute the same."""
    if normalizes(module):
        return None
    try:
        name = _recognize(module)
    except AttributeError:  # A release has renamed one of the module's settings.
        return None
    return name if name is not None and _agrees(module, name) else None


def new_options(module: ExpertsModule) -> list[str]:
    """The options of transformers' experts that we do not know, and that this module uses."""
    from transformers.integrations.moe import use_experts_implementation

    return [
        name
        for name, option in inspect.signature(use_experts_implementation).parameters.items()
        if name not in _OPTIONS and vars(module).get(name, option.default) != option.default
    ]


def normalizes(module: ExpertsModule) -> bool:
    """Whether each expert's output passes a norm before it is weighed."""
    return module.__dict__.get("has_post_expert_norm", False)


def _recognize(module: ExpertsModule) -> str | None:
    if not module.has_gate:
        return _function(module)[1]
    if "_apply_gate" in module.__dict__:
        return None
    form = _FORMS.get(_owner(type(module)._apply_gate))
    return form(module) if form else None


@torch.compiler.assume_constant_result
def _agrees(module: ExpertsModule, name: str) -> bool:
    function = vars(module).get("_modules", {}).get("act_fn")
    code = getattr(type(module), "_apply_gate", None), getattr(type(function), "forward", None)
    compared, agrees = _COMPARED.get(module, (None, False))
    if compared != (name, function, code):
        # A new thread is outside the caller's autocast, tracing and dispatch modes.
        with ThreadPoolExecutor(1) as thread:
            agrees = not new_options(module) and thread.submit(_computes, module, name).result()
        _COMPARED[module] = (name, function, code), agrees
    return agrees


def _computes(module: ExpertsModule, name: str) -> bool:
    """Compare the two on pairs of gate and up that reach beyond any clamp."""
    sizes = torch.logspace(-2, 3, 32, dtype=torch.float32, device="cpu")
    gate, up = torch.meshgrid(*[torch.cat((-sizes, sizes))] * 2, indexing="ij")
    ours = theirs = torch.cat((gate, up), 1) if module.has_gate else gate
    if module.has_gate and not vars(module).get("is_concatenated", True):
        theirs = torch.stack((gate, up), 2).flatten(1)
    expected = activate(ours, name, module.has_gate)
    try:
        actual = (module._apply_gate if module.has_gate else module.act_fn)(theirs.clone())
        error = (actual - expected).abs()
    except (RuntimeError, TypeError, ValueError):  # It needs other arguments than it did.
        return False
    # Equal formulas round differently, most of all where GELU's terms cancel.
    return bool((error <= 1e-5 * expected.abs() + 1e-6 * (1 + gate.abs()) * (1 + up.abs())).all())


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
