"""A config's activation, for the routed and for the shared experts."""

import math
import reprlib

from moe.activations import spell
from moe.hf.config import names
from moe.hf.config.fields import Fields

# By transformers' name of the function: ours if it gates, and ours if it does not.
_FUNCTIONS = {
    **dict.fromkeys(("silu", "swish"), ("swiglu", "silu_ungated")),
    **dict.fromkeys(("gelu", "gelu_python"), ("geglu", "gelu_ungated")),
    **dict.fromkeys(
        ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"),
        ("geglu_tanh", "gelu_tanh_ungated"),
    ),
    "relu2": (None, "relu2"),
    "swiglu": ("swiglu", None),
    "swigluoai": ("swiglu_clamped", None),
    "swiglustep": ("swiglu_step", None),
    "situ": ("situ", None),
}
_PARAMETERS = {
    "swiglu": {"limit"},
    "swiglu_step": {"limit"},
    "swiglu_clamped": {"limit", "alpha"},
    "situ": {"beta", "linear_beta"},
}


def read_activation(fields: Fields) -> str:
    return _spell(fields, "activation", names.LIMIT)


def read_shared_activation(fields: Fields, routed: str) -> str | None:
    """None if it is the routed experts'."""
    limits = fields.family.shared_limits
    if fields.has(*names.SHARED_LIMIT):
        limits = names.SHARED_LIMIT
    elif not fields.listed and fields.number("activation", *names.LIMIT):
        raise ValueError(
            f"the config of {fields.model_type} does not say whether swiglu_limit also clamps the "
            f'shared experts: pass shared_activation="{routed}" or "swiglu"'
        )
    shared = _spell(fields, "shared_activation", names.LIMIT if limits is None else limits)
    return None if shared == routed else shared


def needs_own_shared_activation(fields: Fields) -> bool:
    """Whether an override of the routed experts' activation leaves the shared experts' open."""
    return fields.foreign and fields.has(*names.LIMIT, *names.SHARED_LIMIT)


def is_gated(fields: Fields) -> bool:
    if fields.listed:
        return fields.family.gated
    return "relu2" not in (fields.values.get("mlp_hidden_act"), fields.values.get("hidden_act"))


def _spell(fields: Fields, keyword: str, limits: tuple[str, ...]) -> str:
    spellings = ("mlp_hidden_act",) if fields.has("mlp_hidden_act") else names.ACTIVATION
    function, gated = fields.text(keyword, *spellings, default="silu"), is_gated(fields)
    name = _FUNCTIONS.get(function, (None, None))[not gated]
    if name is None:
        field = next(filter(fields.has, spellings), spellings[0])
        raise ValueError(
            f"the config has {field}={reprlib.repr(function)}, which MoELayer lacks for "
            f"{'' if gated else 'un'}gated experts: if another will do, pass it as {keyword}="
        )
    return _with_parameters(fields, keyword, name, limits)


def _refuse_clamp(fields: Fields, keyword: str, given: dict[str, float]) -> None:
    """Models clamp before the SiLU, after it or as gpt-oss does, all under the same fields."""
    limit = f"limit={given.get('limit', math.inf):g}"
    choices = f'"swiglu({limit})" for before the SiLU, or "swiglu_step({limit})" for after it'
    if "alpha" in given:
        choices = f'"swiglu_clamped(alpha={given["alpha"]:g}, {limit})" if it does as gpt-oss'
    raise ValueError(
        f"the config of {fields.model_type} does not say where its SwiGLU clamps, and the family "
        f"is not listed: pass {keyword}={choices}"
    )


def _with_parameters(fields: Fields, keyword: str, name: str, limits: tuple[str, ...]) -> str:
    sources = {"limit": limits, "alpha": ("swiglu_alpha",)}
    sources |= {"beta": names.SITU[:1], "linear_beta": names.SITU[1:]}
    # Configs write 0 for "none".
    given = {key: value for key in sources if (value := fields.number(keyword, *sources[key]))}
    if name == "swiglu" and given.keys() & {"limit", "alpha"}:
        if fields.foreign:
            _refuse_clamp(fields, keyword, given)
        name = "swiglu_clamped" if "alpha" in given else fields.family.clamp
    if name.startswith("swiglu") and fields.has(*limits):
        given.setdefault("limit", math.inf)
    for key in given.keys() - _PARAMETERS.get(name, set()):
        raise ValueError(
            f"the config has {next(filter(fields.has, sources[key]))}={given[key]}, which {name} "
            f"does not take: pass {keyword}= to say what holds"
        )
    return spell(name, **given)
