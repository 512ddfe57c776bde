"""Whether SGLang runs a model's shared expert as one more routed expert."""

from moe.hf.checkpoint.rules import Rules, read_quantization
from moe.hf.config.fields import text_fields
from moe.hf.source import Source, load_config
from tuner.config.job import Job
from tuner.targets.server.launch import needs_wna16

# These are built on SGLang's class for DeepSeek-V3, which has the most conditions for fusing.
_DEEPSEEK = ("DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM")
_DEEPSEEK_EXPERTS = 256
_QWEN3_NEXT = "Qwen3NextForCausalLM"
_GLM = ("Glm4MoeForCausalLM", "Glm4vMoeForConditionalGeneration")
_OTHERS = (
    *("Glm4MoeLiteForCausalLM", "Glm5NextForConditionalGeneration", "BailingMoeV3ForCausalLM"),
    *("MiniMaxM3SparseForCausalLM", "MiniMaxM3SparseForConditionalGeneration"),
    "MiniCPM5ForCausalLM",
)
_PRESETS = {
    **dict.fromkeys(("deepseek_v3", "glm5"), _DEEPSEEK[0]),
    **dict.fromkeys(("glm45", "glm45_air"), _GLM[0]),
    "qwen3_next": _QWEN3_NEXT,
}


def fuses_shared_expert(job: Job) -> bool:
    """`server.fused_shared_expert` if it is given, and otherwise what SGLang does by default."""
    forced = job.server.fused_shared_expert
    return fuses_by_default(job) if forced is None else forced


def fuses_by_default(job: Job) -> bool:
    """SGLang decides by the model's architecture, so a custom layer is never fused."""
    layer, architecture = job.layer, _architecture(job)
    if layer.get("shared_intermediate_size") != layer["intermediate_size"]:
        return False
    if architecture == _QWEN3_NEXT:
        return not job.gpu.is_amd and not _leaves_out_shared(job)
    if job.ep > 1 and not job.gpu.is_amd:
        return False
    if architecture in _DEEPSEEK:
        packed_int4 = job.format.startswith("int4") and not needs_wna16(job)
        if packed_int4 or layer["num_experts"] != _DEEPSEEK_EXPERTS:
            return False
    return architecture in _GLM or (
        architecture in (*_DEEPSEEK, *_OTHERS) and not _leaves_out_shared(job)
    )


def _architecture(job: Job) -> str | None:
    if not job.hf_model:
        return _PRESETS.get(job.model)
    config = load_config(job.hf_model)
    names = config.get("architectures") or text_fields(config).get("architectures") or [None]
    return names[0]


def _leaves_out_shared(job: Job) -> bool:
    """Whether the checkpoint quantises its routed experts and not its shared one.

    SGLang looks for that only in ModelOpt's and compressed-tensors' configs.
    """
    if not job.hf_model or job.quantization.method not in ("modelopt", "compressed-tensors"):
        return False
    config = load_config(job.hf_model)
    rules = Rules(read_quantization(config, Source.of(job.hf_model)))
    stem = f"model.layers.{text_fields(config).get('num_hidden_layers', 0) // 2}.mlp"
    modules = (f"{stem}.{name}.down_proj" for name in ("shared_experts", "shared_expert"))
    return any(map(rules.leaves_out, modules))
