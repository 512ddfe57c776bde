"""Builds the job's model in this process, with real or random weights."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from moe.formats.registry import get_format
from moe.tables.files import user_path
from tuner.config.job import Job
from tuner.errors import TunerError, one_line
from tuner.serve.model import make_config, weights_of

# Within a few layers, attention's averages would outweigh random embeddings of the usual size. All
# of a request's tokens would then go to the same experts.
_EMBEDDING_STD = 32.0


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
    find_experts(model, job)  # Loading may have replaced the experts' class.
    model.generation_config = GenerationConfig()  # greedy, and with no token that ends a request
    return model.eval()


def find_experts(model: Any, job: Job) -> Any:
    """The first module that `experts_implementation` reaches."""
    for module in model.modules():
        if hasattr(module, "is_concatenated"):
            return module
    raise TunerError(
        f"{job.model} holds no experts that transformers lets us replace: raise serve.layers if "
        "the first ones are dense, or use another model"
    )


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
    with device:  # On the GPU, drawing 60 GB of weights takes only seconds.
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=_EMBEDDING_STD)
    return model
