"""The whole model that a job stands for: its transformers config, and its weights' source."""

from typing import Any

from transformers import CONFIG_MAPPING

from moe.hf.source import load_config
from moe.tables.files import user_path
from tuner.config.job import Job
from tuner.errors import TunerError
from tuner.serve.architectures import ARCHITECTURES

# A config's fields for each of the job's sizes, the more specific first.
_SIZE_FIELDS = {
    "hidden_size": ("hidden_size",),
    "intermediate_size": ("moe_intermediate_size", "intermediate_size"),
    "num_experts": ("n_routed_experts", "num_local_experts", "num_experts"),
    "top_k": ("num_experts_per_tok",),
}


def weights_of(job: Job) -> str | None:
    """The checkpoint to run, if any. A hub id as `hf_model` gives only its config."""
    if job.serve.weights or not job.hf_model:
        return job.serve.weights
    return job.hf_model if any(user_path(job.hf_model).glob("*.safetensors")) else None


def make_config(job: Job, cut: bool = True) -> Any:
    """With `cut`, it keeps only `serve.layers` layers."""
    source = job.serve.weights or job.hf_model
    if source is None and job.model not in ARCHITECTURES:
        raise TunerError(
            f"mode=serve cannot build model={job.model}, of which it knows only the MoE layer: "
            f"pass hf_model=, or use one of {', '.join(ARCHITECTURES)}"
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


def _resize(config: Any, job: Job) -> None:
    """Apply `model.*` to random weights. A checkpoint must already have the job's sizes."""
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
