"""SGLang's activations under our names, with the meanings that its Triton kernels give them."""

from typing import Any

from moe.activations import spell

_PLAIN = {
    ("silu", True): "swiglu",
    ("gelu", True): "geglu",
    ("gelu_tanh", True): "geglu_tanh",
    ("silu", False): "silu_ungated",
    ("gelu", False): "gelu_ungated",
    ("gelu_tanh", False): "gelu_tanh_ungated",
    ("relu2", False): "relu2",
}
_SITU_BETA = 4.0  # SGLang's default, which is not ours.


def translate(config: Any) -> str:
    """The activation of a `MoeRunnerConfig`. It raises `ValueError` if we have no such function."""
    kind = config.activation, config.is_gated
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if kind == ("situ", True):
        return spell("situ", beta=_SITU_BETA if alpha is None else alpha, linear_beta=limit)
    if kind == ("silu", True):
        if alpha is not None and limit is not None:
            return spell("swiglu_clamped", alpha=alpha, limit=limit, beta=config.gemm1_beta)
        if limit is not None:
            return spell("swiglu_step", limit=limit)
        if alpha is None:
            return spell("swiglu", limit=config.swiglu_limit)
    if kind in _PLAIN and alpha is None and limit is None:
        return _PLAIN[kind]
    raise ValueError(
        f"the kernels have no activation {config.activation} with is_gated={config.is_gated}, "
        f"gemm1_alpha={alpha} and gemm1_clamp_limit={limit}"
    )


def is_interleaved(config: Any) -> bool:
    """Whether the rows alternate gate, up. SGLang reads its flag for gpt-oss's activation only."""
    clamped = (config.activation, config.is_gated) == ("silu", True) and config.gemm1_alpha
    return bool(clamped and config.gate_up_interleaved)
