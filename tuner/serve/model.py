"""The transformers model that a job stands for."""

from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, GenerationConfig

from moe.formats.registry import get_format
from moe.hf.source import load_config
from moe.tables.files import user_path
from tuner.config.job import Job
from tuner.errors import TunerError, one_line
from tuner.serve.architectures import ARCHITECTURES

# A config's fields for each of the job's sizes, the more specific first.
_SIZE_FIELDS = {
    "hidden_size": ("hidden_size",),
    "intermediate_size": ("moe_intermediate_size", "intermediate_size"),
    "num_experts": ("n_routed_experts", "num_local_experts", "num_experts"),
    "top_k": ("num_experts_per_tok",),
}
# At their usual size, random embeddings drown in attention's averages within a few layers, and all
# of a request's tokens then go to the same experts.
_EMBEDDING_STD = 32.0


def weights_of(job: Job) -> str | None:
    """The checkpoint to run, if any. A hub id as `hf_model` gives only its config."""
    if job.serve.weights or not job.hf_model:
        return job.serve.weights
    return job.hf_model if any(user_path(job.hf_model).glob("*.safetensors")) else None


def build_model(job: Job, device: torch.device) -> Any:
    config, weights = make_config(job), weights_of(job)
    format = get_format(job.format)
    stored = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if stored == "fp8" and not format.quantize:
        raise TunerError(f"{weights} is an fp8 checkpoint: pass dtype=fp8")
    if format.quantize and not (stored == "fp8" and job.format.startswith("fp8")):
        raise TunerError(
            f"dtype={job.format}: transformers has no such experts of its own to compare with; use "
            "bf16 or fp16, or dtype=fp8 with the weights of an fp8 checkpoint"
        )
    dtype = torch.bfloat16 if format.quantize else format.dtypes[0]
    with torch.device("meta"):
        _check(AutoModelForCausalLM.from_config(config, dtype=dtype), job, device)
    model = _load(weights, config, dtype, device) if weights else _draw(config, dtype, device, job)
    find_experts(model, job)  # A quantiser may have put in its own.
    model.generation_config = GenerationConfig()  # greedy, and with no token that ends a request
    return model.eval()


def make_config(job: Job, cut: bool = True) -> Any:
    source = job.serve.weights or job.hf_model
    if source is None and job.model not in ARCHITECTURES:
        raise TunerError(
            f"mode=serve cannot build model={job.model} in transformers: pass hf_model=, or use "
            f"one of {', '.join(ARCHITECTURES)}"
        )
    fields = load_config(source) if source else dict(ARCHITECTURES[job.model])
    model_type = (
        "deepseek_v3" if fields.get("model_type") == "kimi_k2" else fields.get("model_type")
    )
    if model_type not in CONFIG_MAPPING:
        raise TunerError(
            f"transformers has no model_type {model_type!r}, and a checkpoint's own code is never "
            "run: use another model"
        )
    for name in ("auto_map", "model_type"):
        fields.pop(name, None)
    if not weights_of(job):
        fields.pop("quantization_config", None)
    config = CONFIG_MAPPING[model_type].from_dict(fields)
    text = config.get_text_config()
    _resize(text, job)
    if cut and job.serve.layers is not None:
        _keep_layers(text, job.serve.layers)
    return config


def find_experts(model: Any, job: Job) -> Any:
    """The first module that `experts_implementation` reaches."""
    for module in model.modules():
        if hasattr(module, "is_concatenated"):
            return module
    raise TunerError(
        f"{job.model} holds no experts that transformers lets us replace: raise serve.layers if "
        "the first ones are dense, or use another model"
    )


def _resize(config: Any, job: Job) -> None:
    """Apply `model.*` to random weights. Real ones must fit, or the wrong table would be named."""
    for size, names in _SIZE_FIELDS.items():
        name = next((name for name in names if hasattr(config, name)), None)
        if name is None or getattr(config, name) == job.layer[size]:
            continue
        if not weights_of(job):
            setattr(config, name, job.layer[size])
        elif isinstance(getattr(config, name), int):
            raise TunerError(
                f"{weights_of(job)} has {name}={getattr(config, name)}, but model.{size} is "
                f"{job.layer[size]}: pass hf_model={weights_of(job)} and no model overrides"
            )


def _keep_layers(config: Any, count: int) -> None:
    total = config.num_hidden_layers
    if count > total:
        raise TunerError(f"serve.layers={count}: the model has only {total}")
    for name, value in list(vars(config).items()):
        if isinstance(value, list) and len(value) == total and not name.endswith("_id"):
            setattr(config, name, value[:count])
    config.num_hidden_layers = count


def _check(empty: Any, job: Job, device: torch.device) -> None:
    find_experts(empty, job)
    layers = empty.config.get_text_config().num_hidden_layers
    if device.type == "cuda":
        quantized = getattr(empty.config, "quantization_config", None)
        needed = empty.num_parameters() * (1 if quantized else empty.dtype.itemsize)
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        if needed > 0.95 * free:
            raise TunerError(
                f"{layers} layers take {needed / 2**30:.0f} GiB and {free / 2**30:.0f} are free: "
                f"pass serve.layers={max(1, int(0.8 * layers * free / needed))}"
            )


def _load(weights: str, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    try:
        return AutoModelForCausalLM.from_pretrained(
            user_path(weights).as_posix(),
            config=config,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
        )
    except OSError as error:
        raise TunerError(f"{weights} did not load: {one_line(error)}") from error


def _draw(config: Any, dtype: torch.dtype, device: torch.device, job: Job) -> Any:
    torch.manual_seed(job.seed)
    with device:  # Drawn where they will live, 60 GB of weights take seconds.
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=_EMBEDDING_STD)
    return model
