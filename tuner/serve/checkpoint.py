"""What the servers load, and how much of a GPU each needs for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from moe.formats.registry import get_format
from moe.hf.source import load_config
from moe.integrations.serving.backends import source_of
from moe.integrations.serving.checkpoint import read_experts
from moe.tables.files import user_path
from tuner.config.job import Job, split_shape
from tuner.errors import TunerError
from tuner.serve.model import make_config, weights_of
from tuner.serve.quantization import quantization_config
from tuner.serve.random_weights import BITS_FIELD

DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
_RECURRENT = ("mamba", "linear_conv", "linear_attn", "ssm_")  # in the names of a config's fields
_SCALE_BITS = 0.5  # for each quantised weight: nvfp4 has the most


@dataclass(frozen=True)
class ServedModel:
    source: str  # the folder or hub id that the servers are given
    format: str  # of the experts there, before a back end packs them
    random: bool
    layers: int | None
    all_layers: int | None
    # Bytes on each GPU. They are None if only the server can tell.
    weight_bytes: int | None = None
    cache_bytes_per_token: int | None = None


def prepare_model(job: Job, folder: Path) -> ServedModel:
    """For random weights, `folder` gets a config and a tokenizer."""
    format = source_of(job.format)[1]
    if weights := weights_of(job):
        return _real_model(job, weights, format)
    all_layers = make_config(job, cut=False).get_text_config().num_hidden_layers
    config = make_config(job)
    text = config.get_text_config()
    sizes = _sizes(job, config, format)
    if not config.architectures:
        config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    if format not in DTYPES:
        config.quantization_config = _quantization(job, config, format)
        setattr(config, BITS_FIELD, get_format(format).bits)
    config.dtype = DTYPES.get(format, "bfloat16")
    config.save_pretrained(folder)
    _save_tokenizer(text.vocab_size, folder)
    return ServedModel(str(folder), format, True, text.num_hidden_layers, all_layers, *sizes)


def _quantization(job: Job, config: Any, format: str) -> dict[str, Any]:
    """`hf_model`'s own settings if they give this format, and otherwise the format's usual ones."""
    if job.hf_model and (own := load_config(job.hf_model).get("quantization_config")):
        scheme = read_experts(job.hf_model).scheme
        if scheme and scheme.format == format:
            return own
    block = job.shape.up_block
    if block == split_shape(job.layer, job.format, job.tp, job.ep).up_block:
        block = get_format(format).block or block  # TP refines a block, and the server does so too.
    layers = config.get_text_config().num_hidden_layers
    try:
        return quantization_config(format, block, config.model_type, layers)
    except ValueError as error:
        raise TunerError(f"dtype={job.format}: {error}; use bf16 or a quantised format") from error


def _real_model(job: Job, weights: str, format: str) -> ServedModel:
    if job.serve.layers is not None:
        raise TunerError(
            f"serve.layers={job.serve.layers}: a server loads a checkpoint whole. Drop it, or pass "
            "hf_model= the checkpoint's config.json for random weights"
        )
    try:
        fields, experts = load_config(weights), read_experts(weights)
    except ValueError as error:
        raise TunerError(f"serve.weights={weights}: {error}") from error
    if experts.scheme is None or experts.declined:
        raise TunerError(
            f"our back ends leave the experts of {weights} to the server ({experts.declined}): "
            "use another checkpoint"
        )
    stored = experts.scheme.format
    if stored in DTYPES and format not in DTYPES:
        raise TunerError(f"dtype={job.format}, but {weights} is not quantised: pass bf16 or fp16")
    if stored not in DTYPES and format != stored:
        raise TunerError(f"dtype={job.format}, but {weights} is in {stored}: pass dtype={stored}")
    source = str(path) if (path := user_path(weights)).exists() else weights
    layers = fields.get("text_config", fields).get("num_hidden_layers")
    known = fields.get("model_type") in CONFIG_MAPPING
    sizes = _sizes(job, make_config(job), format) if known else ()
    return ServedModel(source, format, False, layers, layers, *sizes)


def _sizes(job: Job, config: Any, format: str) -> tuple[int, ...]:
    """The bytes of the weights and of one token's keys and values, or nothing if unknown."""
    text, ranks = config.get_text_config(), job.tp * job.ep
    if config is not text or any(part in name for name in vars(text) for part in _RECURRENT):
        return ()
    if text.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return ()
    with torch.device("meta"):
        parameters = list(AutoModelForCausalLM.from_config(config).parameters())
    experts = sum(it.numel() for it in parameters if it.dim() == 3)
    others = sum(it.numel() for it in parameters) - experts  # These count as 16 bits each.
    bits = get_format(format).bits + _SCALE_BITS * (format not in DTYPES)
    if rank := getattr(text, "kv_lora_rank", None):
        width = rank + text.qk_rope_head_dim
    else:
        head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        width = 2 * head * max(1, text.num_key_value_heads // ranks)
    return int(experts * bits / 8 + 2 * others) // ranks, 2 * width * text.num_hidden_layers


def _save_tokenizer(size: int, folder: Path) -> None:
    """It has one word for each token, so a prompt keeps its length when it is sent as text."""
    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(size)}, unk_token="t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
