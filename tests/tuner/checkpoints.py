"""Small configs in each kind of quantisation."""

import json

SIZES = {
    **{"model_type": "qwen3_moe", "hidden_size": 256, "moe_intermediate_size": 256},
    **{"num_experts": 8, "num_experts_per_tok": 2, "hidden_act": "silu", "num_hidden_layers": 3},
    "mlp_only_layers": [0],
}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64}
MXFP4 = {"quant_method": "mxfp4"}
UNKNOWN = {"quant_method": "bitsandbytes"}


def packed_int4(group):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


def checkpoint(folder, quantization=None, **fields):
    """The override that names a folder with such a config."""
    config = SIZES | fields | ({"quantization_config": quantization} if quantization else {})
    (folder / "config.json").write_text(json.dumps(config))
    return f"hf_model={folder}"
