"""From Hydra's config to a checked Job."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf, open_dict

from moe.formats.registry import PLAIN
from moe.hf.config.keywords import read_config, read_sizes
from moe.tables.files import user_path
from moe.tiles.gpu import INTERPRETER, Gpu
from moe.tiles.ranking import BATCH_SIZES
from moe.tiles.shape import Shape
from tuner.config.fields import as_list
from tuner.config.job import Job, split_shape
from tuner.config.limits import check_range
from tuner.config.presets import presets
from tuner.config.quantization import Quantization, find_quantization, job_format
from tuner.config.schema import CONF, Config, HardwareConfig, group_files
from tuner.config.typed import as_typed, for_hydra
from tuner.errors import TunerError
from tuner.workload.batches import check_blocks

_GRID_MODEL = "qwen3_235b"  # A benchmark grid names its own shapes, but a job needs one.
_ROUTER_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in PLAIN}


def compose_job(overrides: Sequence[str]) -> Job:
    """The job that `python -m tuner` would run with these overrides."""
    overrides = for_hydra(overrides)
    composed = _compose(overrides)
    choices = dict(composed.hydra.runtime.choices)
    with open_dict(composed):
        del composed["hydra"]
    return make_job(composed, choices, overrides)


def model_fields(overrides: Sequence[str]) -> dict[str, Any]:
    """The values that `model.*` overrides give, with their types checked."""
    model = _compose(for_hydra(overrides)).model if overrides else {}
    return {name: value for name, value in model.items() if value is not None}


def _compose(overrides: list[str]) -> DictConfig:
    if GlobalHydra.instance().is_initialized():
        return compose("config", overrides, return_hydra_config=True)
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return compose("config", overrides, return_hydra_config=True)


def make_job(composed: DictConfig, choices: Mapping[str, Any], overrides: Sequence[str]) -> Job:
    """`choices` names the file taken from each group."""
    config = OmegaConf.to_object(composed)
    assert isinstance(config, Config)
    model = choices.get("model")
    if config.mode == "bench" and config.bench.grid and not (model or config.hf_model):
        return compose_job([f"model={_GRID_MODEL}", *overrides])
    layer = _layer(config, model)
    quantization = find_quantization(config)
    on_cpu = config.mode == "serve" and config.serve.device == "cpu"
    optional = config.mode == "check" and config.hw.name is None and not torch.cuda.is_available()
    gpu, device = (INTERPRETER, None) if on_cpu or optional else _find_gpu(config.hw)
    sizes = _listed("batch_sizes", config.batch_sizes, int)
    return Job(
        model=model or config.hf_model or "custom",
        layer=layer,
        shape=_shape(config, layer, quantization),
        gpu=gpu,
        hw=_listed_name(gpu),
        device=device,
        hf_model=config.hf_model,
        tp=config.tp,
        ep=config.ep,
        batch_sizes=BATCH_SIZES if sizes is None else tuple(sorted(sizes)),
        passes=_listed("passes", config.passes, str) or (),
        target=config.target,
        mode=config.mode,
        routing=config.routing,
        max_trials=config.max_trials,
        hints=config.hints,
        budget_s=config.budget_s,
        timeout_s=config.timeout_s,
        workers=config.workers,
        resume=config.resume,
        replay=user_path(config.replay) if config.replay else None,
        out=user_path(config.out),
        seed=config.seed,
        command=shlex.join(["python", "-m", "tuner", *map(as_typed, overrides)]),
        bench=config.bench,
        serve=config.serve,
        server=config.server,
        quantization=quantization,
    )


def _layer(config: Config, model: str | None) -> dict[str, Any]:
    layer = {name: value for name, value in asdict(config.model).items() if value is not None}
    layer.pop("ships_in", None)
    if name := layer.get("router_dtype"):
        if name not in _ROUTER_DTYPES:
            raise TunerError(f"model.router_dtype={name}: use one of {', '.join(_ROUTER_DTYPES)}")
        layer["router_dtype"] = _ROUTER_DTYPES[name]
    if config.hf_model and model:
        raise TunerError(f"model={model} and hf_model={config.hf_model}: give only one")
    if config.hf_model:
        return _read_hf(config.hf_model, layer)
    if not layer:
        models = ", ".join(group_files("model"))
        raise TunerError(f"no model is given: pass hf_model=PATH, or model= one of {models}")
    return layer


def _read_hf(source: str, overrides: dict[str, Any]) -> dict[str, Any]:
    try:
        try:
            return read_config(source, **overrides)
        except ValueError:  # An unusual router does not change the kernels.
            return read_sizes(source, **overrides)
    except (ValueError, ImportError, OSError) as error:
        message = str(error)
        for name in asdict(Config().model):
            message = message.replace(f" {name}=", f" model.{name}=")
        raise TunerError(f"hf_model={source}: {message}") from error


def _shape(config: Config, layer: Mapping[str, Any], quantization: Quantization) -> Shape:
    format = job_format(config, quantization)
    shape = split_shape(layer, format, config.tp, config.ep, quantization.block(format))
    if (count := config.local_experts) is not None:
        if config.ep > 1 or not 1 <= count <= shape.total_experts:
            raise TunerError(f"local_experts={count}: use 1 to {shape.total_experts}, and no ep=")
        shape = replace(shape, num_experts=count)
    for name in ("up_block", "down_block"):
        if (block := getattr(config.dtype, name)) is None:
            continue
        if len(block) != 2 or min(block) < 0 or shape.format in map(str, PLAIN.values()):
            raise TunerError(f"dtype.{name}={block}: give [rows,K], for a quantised format")
        check_range(f"dtype.{name}", *block)
        shape = replace(shape, **{name: tuple(block)})  # type: ignore[arg-type]
    if config.dtype.up_block or config.dtype.down_block:
        check_blocks(shape)
    return shape


def _find_gpu(hardware: HardwareConfig) -> tuple[Gpu, str | None]:
    """The GPU asked for, and its device if it is in this machine."""
    given = {name: value for name, value in asdict(hardware).items() if value is not None}
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(count):
        if hardware.name in (None, torch.cuda.get_device_name(index)):
            return Gpu.of(torch.device("cuda", index)), f"cuda:{index}"
    if hardware.name is None:
        listed = ", ".join(name for name in group_files("hw") if name != "auto")
        raise TunerError(
            f"hw=auto, but this machine has no GPU: to predict, use hw= one of {listed}"
        )
    for name, value in asdict(hardware).items():
        if value is None:
            raise TunerError(f"hw.{name} is not set: {hardware.name} is not here, so describe it")
        if not isinstance(value, str):
            check_range(f"hw.{name}", value)
    if not re.fullmatch(r"sm_[1-9]\d\d?|gfx[1-9]\d{1,2}[\da-f]", given["arch"], re.ASCII):
        raise TunerError(f"hw.arch={hardware.arch}: write it as sm_90 or gfx942, with no suffix")
    return Gpu(**given), None


def _listed_name(gpu: Gpu) -> str:
    listed = (name for name, fields in presets("hw").items() if fields.get("name") == gpu.name)
    return next(listed, "auto")


def _listed(name: str, value: Any, kind: type) -> tuple[Any, ...] | None:
    """One value or a list of them, each of type `kind`."""
    if value is None:
        return None
    values = as_list(value)
    if any(type(each) is not kind for each in values):
        what = "whole number" if kind is int else "name"
        raise TunerError(f"{name}={value}: give one {what} or a list, as in '{name}=[a,b]'")
    return tuple(values)
