"""Any architecture's MoE block from transformers. The rest stays on the meta device."""

import re

import pytest
import torch

from tests.hf.tiny import EXPERTS, HIDDEN, INNER, safetensors, transformers

LAYERS = 4
# A config takes those that it has. Values differ, so that no field can stand in for another.
_FIELDS = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "moe_intermediate_size": INNER,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS),
    **dict.fromkeys(("num_experts_per_tok", "moe_topk", "top_k_experts"), 2),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size"), 24),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "share_expert_dim"), 24),
    **dict.fromkeys(("moe_router_scaling_factor", "moe_routed_scaling_factor"), 3.0),
    "routed_scaling_factor": 2.25,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
}


def make_config(family, **fields):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers lacks {family}")
    outer = transformers.CONFIG_MAPPING[family]
    nested = "text_config" in outer.sub_configs
    inner = type(outer().text_config) if nested else outer
    own = {name: value for name, value in _FIELDS.items() if name in inner.__dataclass_fields__}
    return outer(text_config=inner(**own | fields)) if nested else inner(**own | fields)


def make_block(family, layer=None, **fields):
    """The model, a layer's index (by default the last with experts), and its block's name.

    A third of the projections' outputs pass 10, the highest clamp of any model.
    """
    config = make_config(family, **fields)
    loaders = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
    loaders = loaders[:: -1 if "text_config" in config.sub_configs else 1]
    loader = next((a for a in loaders if type(config) in a._model_mapping), transformers.AutoModel)
    with torch.device("meta"):
        model = loader.from_config(config, experts_implementation="eager").eval()
    names = (re.fullmatch(r"(.*layers\.(\d+)\.\w+)\.experts", n) for n, _ in model.named_modules())
    blocks = {int(match[2]): match[1] for match in names if match}
    layer = max(blocks) if layer is None else layer
    block = model.get_submodule(blocks[layer]).to_empty(device="cpu")
    for name, tensor in block.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(0, 2.0 if "experts." in name and "bias" not in name else 0.2)
    return model, layer, blocks[layer]


def save_block(folder, model, name):
    """Under the names that `save_pretrained` gives, which are the published ones."""
    from transformers.core_model_loading import revert_weight_conversion

    state = revert_weight_conversion(model, model.get_submodule(name).state_dict(prefix=f"{name}."))
    tensors = {key: tensor.contiguous().clone() for key, tensor in state.items()}
    safetensors.save_file(tensors, folder / "model.safetensors")
    model.config.save_pretrained(folder)
    return folder
