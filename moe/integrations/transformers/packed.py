"""Experts that `quantize_experts` has packed, and what keeps casts, loads and saves right for them.

The values replace the weight's parameter, and the scales become buffers. The parameter never has a
plain weight's shape, so any tool that takes it for one fails, even in a process without moe.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe.formats.weight import QuantizedWeight
from moe.integrations.transformers import NAME
from moe.integrations.transformers.activation import ExpertsModule
from moe.integrations.transformers.patches import wrap
from moe.integrations.transformers.weights import (
    FIELDS,
    FORMAT,
    is_hooked,
    is_packed,
    mark_buffers,
    plain_weight,
    runs_on_moe,
    weight_names,
)
from moe.nn import checkpoints, loaders

# Attributes of a packed module: the dtype that plain weights would have, and the model's config.
_DTYPE, _CONFIG = "_moe_dtype", "_moe_config"
_AS_SAVED = (
    "load it into a model that quantize_experts() has packed in the same format and with the same "
    "options, or that is not packed if it was not"
)
_UNREADABLE = "a packed model is saved in a form that from_pretrained() then refuses"
_HALF_LOADED = "a refused load of packed experts may change other modules"
for _weights in (("gate_up_proj", "down_proj"), ("up_proj", "down_proj")):
    _buffers = tuple(f"{name}_{field}" for name in _weights for field in FIELDS)
    loaders.register(loaders.Companions(_weights, _buffers, _AS_SAVED, exact=True))


def pack(module: ExpertsModule, weights: dict[str, QuantizedWeight]) -> None:
    """Put these in the place of the module's weights."""
    # No other implementation can read them, whatever the model is switched to.
    config = copy.copy(module.config)
    config._experts_implementation_internal = NAME
    if not runs_on_moe(config):
        raise RuntimeError(
            "this transformers keeps a config's experts_implementation where moe cannot set it: "
            "upgrade moe-triton"
        )
    setattr(module, _DTYPE, module.down_proj.dtype)
    setattr(module, _CONFIG, module.config)
    module.config = config
    for name, weight in weights.items():
        tensors = weight.tensors()
        values, plain = tensors.pop("values"), getattr(module, name).shape
        values = values[:, None] if values.shape == plain else values
        setattr(module, name, nn.Parameter(values, requires_grad=False))
        for field, tensor in tensors.items():
            module.register_buffer(f"{name}_{field}", tensor)
        setattr(module, FORMAT, weight.format)
    mark_buffers(module)
    wrap(type(module), "_apply", _apply, "a cast of the model spoils its packed experts")
    if not vars(module).get("_moe_is_guarded"):
        module._moe_is_guarded = True
        module.register_state_dict_post_hook(_guard_loaders)
        module.register_load_state_dict_pre_hook(_check_state)


def unpack(module: ExpertsModule) -> None:
    """Give the module plain weights again, with the values that the packed ones stand for."""
    if hasattr(module.down_proj, "to_local") or module.down_proj.is_meta:
        raise ValueError(
            f"{type(module).__name__} is packed, and sharded or offloaded: save the adapter, and "
            "merge it into a model that is loaded whole"
        )
    weights: dict[str, Any] = {name: plain_weight(module, name) for name in weight_names(module)}
    plain = {name: weight.dequantize(plain_dtype(module)) for name, weight in weights.items()}
    for name, weight in plain.items():
        weight = weight.mT.contiguous() if module.is_transposed else weight
        setattr(module, name, nn.Parameter(weight, requires_grad=False))
        for field in weights[name].tensors().keys() - {"values"}:
            delattr(module, f"{name}_{field}")
    delattr(module, FORMAT)
    module.config = module.__dict__.pop(_CONFIG, module.config)


def plain_dtype(module: ExpertsModule) -> torch.dtype:
    return vars(module).get(_DTYPE, torch.bfloat16)


def guard_models(model_class: type) -> None:
    """Guard transformers' base class, since a model may be given a packed part at any time."""
    wrap(model_class, "save_pretrained", _save_pretrained, _UNREADABLE)
    wrap(model_class, "_load_from_state_dict", _load, _HALF_LOADED)
    wrap(model_class, "state_dict", _state_dict, _HALF_LOADED)


def guard_trainer() -> None:
    """This waits until a model is packed, since the Trainer takes long to import."""
    try:
        from transformers import Trainer
    except ImportError:
        return
    wrap(Trainer, "train", _train, "a packed model is refused only at its first checkpoint")


def _save_pretrained(method: Callable[..., Any], model: Any, *args: Any, **keywords: Any) -> Any:
    if _saves_packed_weights(model):
        raise ValueError(
            "transformers cannot load experts that quantize_experts() has packed: keep the "
            "original checkpoint, and call quantize_experts() after loading it. To keep other "
            "changes, save the model's state_dict(), and load that after packing"
        )
    return method(model, *args, **keywords)


def _train(method: Callable[..., Any], trainer: Any, *args: Any, **keywords: Any) -> Any:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if trainer.args.save_strategy != "no" and _saves_packed_weights(model):
        raise ValueError(
            "Trainer could not save checkpoints of experts that quantize_experts() has packed: "
            'train adapters with PEFT, or pass save_strategy="no" and save the state_dict()'
        )
    return method(trainer, *args, **keywords)


def _saves_packed_weights(model: Any) -> bool:
    """PEFT's models, and those that were given `add_adapter`, save their adapters alone."""
    if not hasattr(type(model), "set_experts_implementation"):
        return False
    has_adapters = getattr(model, "_hf_peft_config_loaded", False)
    return not has_adapters and any(map(is_packed, model.modules()))


def _apply(
    method: Callable[..., Any],
    module: Any,
    change: Callable[[Tensor], Tensor],
    *args: Any,
    **kw: Any,
) -> Any:
    """Packed tensors follow the model from device to device, but keep their dtypes."""
    if not is_packed(module):
        return method(module, change, *args, **kw)
    kept = list(_stored(module).values())

    def keeping_dtypes(tensor: Tensor) -> Tensor:
        if any(tensor is one for one in kept):
            probe = change(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            if probe.dtype != tensor.dtype:
                return tensor.to(probe.device)
        return change(tensor)

    setattr(module, _DTYPE, change(torch.empty(0, dtype=plain_dtype(module), device="cpu")).dtype)
    result = method(module, keeping_dtypes, *args, **kw)
    mark_buffers(module)
    return result


def _names(module: ExpertsModule) -> Iterator[str]:
    for name in weight_names(module):
        yield from (name, *(f"{name}_{field}" for field in FIELDS))


def _stored(module: ExpertsModule) -> dict[str, Tensor]:
    return {name: getattr(module, name) for name in _names(module) if hasattr(module, name)}


def _guard_loaders(module: ExpertsModule, state: Any, prefix: str, metadata: Any) -> None:
    loaders.guard_loaders(state, prefix)


def _state_dict(method: Callable[..., Any], model: Any, *args: Any, **keywords: Any) -> Any:
    """Experts that are not packed must refuse a packed checkpoint before it is half read, too."""
    state = method(model, *args, **keywords)
    if any(map(is_hooked, model.modules())):
        loaders.guard_loaders(state, prefix := keywords.get("prefix", ""))
        saved = checkpoints.of_transformers(prefix, (".down_proj", ".down_proj_scales"))
        found = saved.tensors.keys() if saved else set()
        if any(f"{key}_scales" in found - state.keys() for key in found & state.keys()):
            raise ValueError(
                "from_pretrained() would drop the scales of experts that quantize_experts() "
                "packed: load the original checkpoint, pack it alike, and give it these files "
                "with accelerate.load_checkpoint_in_model()"
            )
    return state


def _load(
    method: Callable[..., Any], model: Any, state: Any, prefix: str, *args: Any, **keywords: Any
) -> Any:
    """Check all of a model's experts before any of its modules loads."""
    for name, module in model.named_modules():
        if name and is_hooked(module):
            _check_state(module, state, f"{prefix}{name}.")
    return method(model, state, prefix, *args, **keywords)


def _check_state(module: ExpertsModule, state: Any, prefix: str, *rest: Any) -> None:
    """The state must have all of the packed tensors, with their shapes and dtypes, or none."""
    given = {name: state[prefix + name] for name in _names(module) if prefix + name in state}
    has_packed_weight = "down_proj" in given and "down_proj_scales" in given
    if not (given if is_packed(module) else has_packed_weight):
        return
    own = _stored(module)
    for name in _names(module):
        if name in given and name in own and own[name].dim() == 4 and given[name].dim() == 3:
            given[name] = given[name][:, None]  # An earlier release saved it.
        saved, held = _describe(given.get(name)), _describe(own.get(name))
        if saved != held:
            raise ValueError(
                f"{prefix}{name} is {saved} in the state dict and {held} in the model: {_AS_SAVED}"
            )
    for name in weight_names(module):
        values = given[name]
        tensors: Any = {field: given.get(f"{name}_{field}") for field in FIELDS}
        if type(values) in (Tensor, nn.Parameter) and values.dim() > 2:  # It is not sharded.
            values = values[:, 0] if values.dim() == 4 else values
            weight = QuantizedWeight(values, format=getattr(module, FORMAT), **tensors)
            weight.check_scales(prefix + name)
    state.update({prefix + name: tensor for name, tensor in given.items()})


def _describe(tensor: Tensor | None) -> str:
    if tensor is None:
        return "missing"
    return f"{tensor.dtype} {list(getattr(tensor, 'ds_shape', tensor.shape))}"  # ZeRO-3 empties it.
