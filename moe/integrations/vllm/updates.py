"""vLLM's ways to update and to save a model, for layers whose parameters we have converted."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import vllm.envs
from torch import Tensor
from torch.nn import Module, Parameter
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.model_loader.reload import direct
from vllm.model_executor.model_loader.reload.lifecycle import weight_update_active
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

from moe.integrations.serving.schemes import PROJECTIONS
from moe.integrations.vllm.weights import LayerWeights


def needs_direct_reload() -> bool:
    """Whether the user has asked for the kind of reload that keeps the checkpoint's storage."""
    engine = get_current_vllm_config_or_none()
    transfer = engine and engine.weight_transfer_config
    return vllm.envs.VLLM_RELOAD_MODE == "direct" or bool(
        transfer and transfer.backend == "sharded_rdt"
    )


def _is_online(weights: LayerWeights) -> bool:
    """Whether we have converted experts that are quantised as they load, by us or by vLLM."""
    layer = weights.layer
    theirs = layer.quant_method.uses_meta_device or getattr(layer, "quantizes_on_load", False)
    return weights.kind.online is not None or (weights.differs and theirs)


def convert_later_loads(weights: LayerWeights) -> None:
    """Let trainers call `model.load_weights` on a running model, with no reload around it."""
    for projection in PROJECTIONS:
        for field, name in weights.names(projection).items():
            parameter = getattr(weights.layer, name)
            load = getattr(parameter, "weight_loader", None)
            if not hasattr(load, "converts") and (load or weights.kind.online is not None):
                parameter.weight_loader = _converting(load, weights, projection, field)


def _converting(
    load: Any, weights: LayerWeights, projection: str, field: str
) -> Callable[..., Any]:
    def load_and_convert(
        param: Parameter,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str | None,
        expert_id: int | None,
        return_success: bool = False,
    ) -> Any:
        arguments = loaded_weight, weight_name, shard_id, expert_id, return_success
        if weight_update_active():  # A direct reload converts the whole layer as it finishes.
            return load(param, *arguments)
        if _is_online(weights):
            raise RuntimeError(
                f"{weight_name} belongs to experts that were quantised as they loaded, so it "
                "cannot be updated alone: use reload_weights or a weight transfer"
            )
        experts = slice(None)
        if expert_id is not None and (loaded_weight.dim() < 3 or "gpt_oss" in str(shard_id)):
            if (local := weights.layer._map_global_expert_id_to_local_expert_id(expert_id)) < 0:
                return load(param, *arguments)
            experts = slice(local, local + 1)
        restored = weights.read(projection, experts)
        # Whichever expert the loader picks from this view, it writes the one that was restored.
        rows = restored[field].expand(len(param), *restored[field].shape[1:])
        view = Parameter(rows, requires_grad=False)
        vars(view).update(vars(param))
        loaded = load(view, *arguments)
        weights.write(projection, experts, restored)
        return loaded

    vars(load_and_convert).update(getattr(load, "__dict__", {}), converts=True)
    return load_and_convert


@functools.cache
def hook_loaders() -> None:
    """Patch vLLM's choice of reload and its saving, in a process that runs our back ends."""
    refusal, save = direct._module_refusal, ShardedStateLoader.save_model

    def module_refusal(model: Module) -> str | None:
        methods = (getattr(module, "quant_method", None) for module in model.modules())
        if (
            any(getattr(it, "reloads_by_layer", False) for it in methods)
            and not needs_direct_reload()
        ):
            return "packed experts"
        return refusal(model)

    def save_model(model: Module, *arguments: Any, **keywords: Any) -> None:
        """The files hold the checkpoint's layout, which is what vLLM's loader expects of them."""
        with ExitStack() as hooks:
            for module in model.modules():
                config = getattr(getattr(module, "quant_method", None), "moe_quant_config", None)
                if (weights := getattr(config, "layer_weights", None)) and weights.layer is module:
                    hook = functools.partial(_restore_state, weights)
                    hooks.enter_context(module.register_state_dict_post_hook(hook))
            save(model, *arguments, **keywords)

    direct._module_refusal, ShardedStateLoader.save_model = module_refusal, staticmethod(save_model)


def _restore_state(
    weights: LayerWeights, layer: Any, state: dict[str, Tensor], prefix: str, metadata: Any
) -> None:
    """Restored tensors go to the host, expert by expert, since the GPU has no room for them."""
    if _is_online(weights):
        raise RuntimeError(
            "experts that were quantised as they loaded cannot be saved as sharded_state: save "
            "the model without --quantization, and add it when you load the files"
        )
    for name in weights.added_parameters():
        del state[prefix + name]
    for projection in PROJECTIONS:
        names = weights.names(projection)
        if names["values"] != f"{projection}_weight":  # That name is then only an alias.
            del state[f"{prefix}{projection}_weight"]
        if weights.differs:
            experts = [
                {k: v.cpu() for k, v in weights.read(projection, slice(e, e + 1)).items()}
                for e in range(len(layer.w2_weight))
            ]
            for field, name in names.items():
                state[prefix + name] = torch.cat([expert[field] for expert in experts])
