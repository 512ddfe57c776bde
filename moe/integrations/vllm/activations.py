"""vLLM's activations under our names."""

from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, MoEActivation

from moe.activations import spell

NAMES = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "swigluoai": "swiglu_clamped",
    "swigluoai_uninterleave": "swiglu_clamped",
    "swiglustep": "swiglu_step",
    "situ": "situ",
    "silu_no_mul": "silu_ungated",
    "gelu_no_mul": "gelu_ungated",
    "gelu_tanh_no_mul": "gelu_tanh_ungated",
    "relu2_no_mul": "relu2",
}
INTERLEAVED = MoEActivation.SWIGLUOAI


def translate(activation: MoEActivation, config: ApplyMoEActivationConfig) -> str:
    """Each takes the parameters that vLLM's `apply_moe_activation` gives it."""
    limit, linear_beta = config.clamp_limit, config.activation_situ_linear_beta
    parameters: dict[str, dict[str, float | None]] = {
        "silu": {"limit": limit},
        "swiglustep": {"limit": limit},
        "swigluoai_uninterleave": {"limit": limit, "alpha": config.alpha, "beta": config.beta},
        "situ": {
            "beta": config.activation_situ_beta,
            "linear_beta": linear_beta if linear_beta and linear_beta > 0 else None,
        },
    }
    if activation == MoEActivation.SWIGLUOAI_UNINTERLEAVE and limit is None:
        raise ValueError(f"{activation.value} without swiglu_limit")
    if activation == MoEActivation.SITU and config.activation_situ_beta is None:
        raise ValueError(f"{activation.value} without activation_situ_beta")
    return spell(NAMES[activation.value], **parameters.get(activation.value, {}))
