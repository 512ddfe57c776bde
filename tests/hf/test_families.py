"""Every listed family against its own block in transformers."""

import pytest
import torch
import torch.nn.functional as F

from moe import MoELayer
from moe.hf.config.families import FAMILIES
from moe.reference import relative_error
from tests.hf import blocks, tiny
from tests.hf.tiny import BLOCK, EXPERTS, HIDDEN, INNER

pytestmark = pytest.mark.usefixtures("plain")

# Families whose code is not in transformers, or under another name: the one that stands for each.
ALIASES = {
    "kimi_k2": "deepseek_v3",
    "hunyuan_image_3_moe": None,  # test_load.py writes out its block.
    **dict.fromkeys(("granitemoeshared", "granitemoehybrid", "granitemoe_swa"), "granitemoe"),
    "llama4": "llama4_text",
    "minimax_m3": "minimax_m3_vl",
    "minimax_m3_vl_text": "minimax_m3_vl",
    "step3p5": "step3p7",
    "glm5_next_text": "glm5_next",
    "qwen3_vl_moe_text": "qwen3_vl_moe",
    "glm4v_moe_text": "glm4v_moe",
    "hy_v4_vl_text": "hy_v4",
}
LISTED = {ALIASES.get(name, name) for name, family in FAMILIES.items() if not family.unsupported}
NEEDED = {
    "hunyuan_v1_moe": {"head_dim": 16},
    "nemotron_h": {"layers_block_type": ["attention", "moe"] * 2},
    "lfm2_moe": {"layer_types": ["full_attention"] * 4},
    "dots1": {"first_k_dense_replace": 0},
}
STEP_LIMITS = {"swiglu_limits": [0, 0, 0, 7], "swiglu_limits_shared": [0, 0, 0, 16]}
BAILING_LIMITS = {"expert_swiglu_limit_list": [3] * 4, "share_expert_swiglu_limit_list": [5] * 4}
VARIANTS = [
    ("deepseek_v4", {"swiglu_limit": 3.0, "mlp_bias": True}),
    ("gpt_oss", {"swiglu_limit": 5.0, "swiglu_alpha": 1.3}),
    ("minimax_m3_vl", {"swiglu_limit": 5.0, "swiglu_alpha": 1.3}),
    ("step3p7", STEP_LIMITS),
    ("step3p7", {"swiglu_limits": [0, 0, 0, 7]}),
    ("bailing_hybrid", BAILING_LIMITS),
    ("bailing_hybrid", {"expert_swiglu_limit_list": [0, 0, 0, 3]}),
    ("cohere2_moe", {"norm_topk_prob": False}),
    ("cohere2_moe", {"norm_topk_prob": False, "expert_selection_fn": "sigmoid"}),
    ("laguna", {"moe_router_logit_softcapping": 1.0}),
    ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
    ("mistral4", {"n_group": 1, "topk_group": 1}),
    ("nemotron_h", {"moe_latent_size": 8}),
    ("nemotron_h", {"moe_latent_size": 8, "mlp_bias": True, "mlp_hidden_act": "silu"}),
    ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}),
]


@pytest.mark.parametrize(
    ("family", "fields"), [(name, {}) for name in sorted(filter(None, LISTED))] + VARIANTS, ids=str
)
def test_the_layer_is_the_models_own_block(family, fields, tmp_path):
    model, index, name = blocks.make_block(family, **NEEDED.get(family, {}) | fields)
    if family == "gpt_oss" and fields and model.get_submodule(name).experts.limit == 7:
        pytest.skip("this release of transformers ignores gpt-oss's swiglu_limit")
    layer = MoELayer.from_pretrained(blocks.save_block(tmp_path, model, name), index)
    x = torch.randn(2, 20, HIDDEN)
    with torch.no_grad():
        assert relative_error(layer(x), tiny.block_output(model.get_submodule(name), x)) < 1e-4
    assert repr(MoELayer.from_config(model.config, layer=index)) == repr(layer)


def test_kimi_k3_has_situ_and_a_normed_latent(tmp_path):
    """transformers lacks it, so its block is written out, after vLLM's."""
    latent = 8
    shapes = {
        "gate": (EXPERTS, HIDDEN),
        "routed_expert_down_proj": (latent, HIDDEN),
        "routed_expert_norm": (latent,),
        "routed_expert_up_proj": (HIDDEN, latent),
    }
    for place, width in [("shared_experts", HIDDEN), *((f"experts.{e}", latent) for e in range(8))]:
        shapes |= {f"{place}.{name}": (INNER, width) for name in ("w1", "w3")}
        shapes[f"{place}.w2"] = width, INNER
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    weights["gate"] /= 5
    tensors = {f"{BLOCK}{name}.weight": weight for name, weight in weights.items()}
    tensors[f"{BLOCK}gate.e_score_correction_bias"] = bias = torch.randn(EXPERTS)
    config = {"model_type": "kimi_linear", "hidden_act": "situ", "num_shared_experts": 1}
    config |= {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    config |= {"routed_expert_hidden_size": latent, "latent_moe_use_norm": True}
    layer = MoELayer.from_pretrained(tiny.save(tmp_path, tensors, **config), 0)

    def mlp(place, row):
        gate, up = weights[f"{place}.w1"] @ row, weights[f"{place}.w3"] @ row
        hidden = 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
        return weights[f"{place}.w2"] @ hidden

    def block(row):
        scores, inner = (weights["gate"] @ row).sigmoid(), weights["routed_expert_down_proj"] @ row
        ids = (scores + bias).topk(2).indices
        mixed = sum(scores[e] * mlp(f"experts.{e}", inner) for e in ids) / scores[ids].sum()
        normed = F.rms_norm(mixed, (latent,), weights["routed_expert_norm"], 1e-5)
        return 100 * weights["routed_expert_up_proj"] @ normed + mlp("shared_experts", row)

    layer.latent.up.data *= 100  # The shared expert would drown the others.
    x = torch.randn(5, HIDDEN)
    assert relative_error(layer(x), torch.stack([block(row) for row in x])) < 1e-4
