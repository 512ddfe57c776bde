"""What the servers load, and how much of a GPU each needs for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from moe.hf.source import load_config
from moe.tables.files import user_path
from tuner.config.job import Job
from tuner.errors import TunerError
from tuner.serve.model import make_config, weights_of

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}
_BY_CHANNEL = {
    "targets": ["Linear"],
    "weights": _FLOAT8 | {"strategy": "channel", "dynamic": False},
    "input_activations": _FLOAT8 | {"strategy": "token", "dynamic": True},
}
QUANTIZATION: dict[str, dict[str, Any]] = {
    "fp8": _FP8 | {"weight_block_size": [128, 128]},
    "fp8_tensor": _FP8,
    "fp8_channel": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": _BY_CHANNEL},
    },
}
DTYPES = {"bf16": "bfloat16", "bf12": "bfloat16", "fp16": "float16"}
_RECURRENT = ("mamba", "linear_conv", "linear_attn", "ssm_")  # in the names of a config's fields


@dataclass(frozen=True)
class Model:
    source: str  # what `vllm serve` is given
    random: bool
    layers: int | None
    all_layers: int | None
    # Bytes on each GPU. None if only vLLM can tell.
    weight_bytes: int | None = None
    cache_bytes_per_token: int | None = None


def prepare_model(job: Job, folder: Path) -> Model:
    """For random weights, `folder` gets a config and a tokenizer."""
    if job.format not in (*DTYPES, *QUANTIZATION):
        raise TunerError(
            f"dtype={job.format}: our vLLM back end leaves such experts to vLLM; use one of "
            f"{', '.join([*DTYPES, *QUANTIZATION])}"
        )
    if weights := weights_of(job):
        return _real_model(job, weights)
    config = make_config(job, cut=False)
    all_layers = config.get_text_config().num_hidden_layers
    config = make_config(job)
    text = config.get_text_config()
    sizes = _sizes(job, config)
    if not config.architectures:
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    if job.format in QUANTIZATION:
        # As in published checkpoints, the routers stay in 16 bits.
        kept = ["lm_head", *(f"model.layers.{i}.mlp.gate" for i in range(text.num_hidden_layers))]
        field = "ignore" if job.format == "fp8_channel" else "ignored_layers"
        config.quantization_config = QUANTIZATION[job.format] | {field: kept}
    config.dtype = DTYPES.get(job.format, "bfloat16")
    config.save_pretrained(folder)
    _save_tokenizer(text.vocab_size, folder)
    return Model(str(folder), True, text.num_hidden_layers, all_layers, *sizes)


def _real_model(job: Job, weights: str) -> Model:
    if job.serve.layers is not None:
        raise TunerError(
            f"serve.layers={job.serve.layers}: vLLM loads a checkpoint whole. Drop it, or pass "
            "hf_model= the checkpoint's config.json for random weights"
        )
    try:
        fields = load_config(weights)
    except ValueError as error:
        raise TunerError(f"serve.weights={weights}: {error}") from error
    quantized = bool(fields.get("quantization_config"))
    if quantized != (job.format in QUANTIZATION):
        remedy = f"one of {', '.join(QUANTIZATION)}" if quantized else "bf16 or fp16"
        raise TunerError(
            f"dtype={job.format}, but {weights} is {'' if quantized else 'not '}quantised: pass "
            f"its own format, {remedy}"
        )
    source = str(path) if (path := user_path(weights)).exists() else weights
    layers = fields.get("text_config", fields).get("num_hidden_layers")
    sizes = _sizes(job, make_config(job)) if fields.get("model_type") in CONFIG_MAPPING else ()
    return Model(source, False, layers, layers, *sizes)


def _sizes(job: Job, config: Any) -> tuple[int, ...]:
    """The weights' bytes and a token's in the KV cache, or nothing."""
    text, ranks = config.get_text_config(), job.tp * job.ep
    if config is not text or any(part in name for name in vars(text) for part in _RECURRENT):
        return ()
    if text.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return ()
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(config).num_parameters()
    vocabulary = 2 * text.vocab_size * text.hidden_size  # never quantised
    weights = count + vocabulary if job.format in QUANTIZATION else 2 * count
    if rank := getattr(text, "kv_lora_rank", None):
        width = rank + text.qk_rope_head_dim
    else:
        head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        width = 2 * head * max(1, text.num_key_value_heads // ranks)
    return weights // ranks, 2 * width * text.num_hidden_layers


def _save_tokenizer(size: int, folder: Path) -> None:
    """One word for each token, so that a prompt's length survives the trip through text."""
    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(size)}, unk_token="t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
