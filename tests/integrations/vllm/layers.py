"""vLLM's own `RoutedExperts`, filled through its own loaders, and the right answers for them."""

import math
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F

import moe

E, H = 4, 128
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}


def compressed(weights, activations):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    fields = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return fields | {"config_groups": {"group_0": group}}


def blocks_of(side):
    weights = _FLOAT8 | {"strategy": "block", "block_structure": [side, side]}
    return compressed(weights, _FLOAT8 | {"strategy": "group", "group_size": side, "dynamic": True})


SCHEMES = {  # a checkpoint's quantization_config, and our format
    "block": (FP8 | {"weight_block_size": [128, 128]}, "fp8"),
    "tensor": (FP8, "fp8_tensor"),
    "static": (FP8 | {"activation_scheme": "static"}, "fp8_tensor"),
    "channel": (
        compressed(
            _FLOAT8 | {"strategy": "channel"}, _FLOAT8 | {"strategy": "token", "dynamic": True}
        ),
        "fp8_channel",
    ),
}


def make_layer(backend="moe", quantization=None, inner=128, tp=1, ep=1, rank=0, **fields):
    from vllm.model_executor.layers import fused_moe
    from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
    from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.platforms import current_platform

    ranks = {"tp_rank": rank} if ep == 1 else {"ep_rank": rank, "use_ep": True}
    parallel = fused_moe.FusedMoEParallelConfig.make_no_parallel()
    parallel = replace(parallel, tp_size=tp, ep_size=ep, **ranks, **fields.pop("parallel", {}))
    activation = fused_moe.MoEActivation(fields.pop("activation", "silu"))
    on_input = fields.pop("on_input", False)
    fields = {"in_dtype": torch.bfloat16, "experts_per_token": 2, "max_num_tokens": 8} | fields
    with patch.object(current_platform, "is_cuda_alike", lambda: True):  # for ungated activations
        config = fused_moe.FusedMoEConfig(
            num_experts=E,
            hidden_dim=H,
            intermediate_size=inner,
            num_local_experts=E // ep,
            num_logical_experts=E,
            activation=activation,
            device=torch.get_default_device(),
            routing_method=RoutingMethodType.Renormalize,
            moe_parallel_config=parallel,
            moe_backend=backend,
            **fields,
        )
    placement = ExpertMapManager(8, config.experts_per_token, E, 0, None, parallel, "linear", False)
    if quantization:
        scheme = get_quantization_config(quantization["quant_method"])
        quantization = scheme.from_config(dict(quantization))
    with patch("vllm.distributed.parallel_state._TP", SimpleNamespace(world_size=tp)):
        return fused_moe.RoutedExperts(
            "experts",
            config.in_dtype,
            config,
            quantization,
            placement,
            ckpt_up_proj_name="up_proj" if activation.is_gated else None,
            apply_router_weight_on_input=on_input,
        )


class Checkpoint:
    """Whole experts, as files hold them: a tensor for each expert and projection."""

    def __init__(self, scheme=None, inner=128, gated=True, dtype=torch.bfloat16, gain=1.0):
        shapes = {"gate": (inner, H), "up": (inner, H), "down": (H, inner)}
        self.tensors, self.exact, self.biases = {}, {}, None
        for name, shape in shapes.items():
            if name == "up" and not gated:
                continue
            weight = (torch.randn(E, *shape) * gain / math.sqrt(shape[1])).to(dtype)
            stored = {"weight": weight}
            if scheme:
                weight = moe.quantize(weight, SCHEMES[scheme][1])
                scale = "weight_scale_inv" if scheme == "block" else "weight_scale"
                stored = {"weight": weight.values, scale: weight.scales}
                stored |= {"input_scale": torch.full((E, 1), 0.05)} if scheme == "static" else {}
            self.exact[name] = weight.dequantize() if scheme else weight.float()
            for kind, stacked in stored.items():
                self.tensors |= {f"{e}.{name}_proj.{kind}": stacked[e] for e in range(E)}

    def load(self, layer):
        return list(layer.load_weights(self.tensors.items()))

    def start(self, layer):
        """As vLLM's model loader does."""
        self.load(layer)
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    def expected(self, x, ids, weights, activate=None, on_input=False):
        """`activate` takes the gate's and the up projection's outputs, side by side."""
        activate = activate or (lambda both: F.silu(both.chunk(2, 1)[0]) * both.chunk(2, 1)[1])
        first = torch.cat([self.exact[name] for name in ("gate", "up") if name in self.exact], 1)
        biases = self.biases or (torch.zeros(E, 1), torch.zeros(E, 1))
        x, total = x.float(), torch.zeros(x.shape)
        for expert in range(E):
            picked = ids == expert
            share = (weights * picked).sum(1, keepdim=True)
            hidden = activate(
                x * (share if on_input else 1.0) @ first[expert].T + biases[0][expert]
            )
            output = hidden @ self.exact["down"][expert].T + biases[1][expert]
            total += output * (picked.any(1, keepdim=True) if on_input else share)
        return total


def batch(tokens=5, top_k=2, dtype=torch.bfloat16):
    weights, ids = torch.randn(tokens, E).softmax(1).topk(top_k)
    return torch.randn(tokens, H).to(dtype), ids.int(), weights


def run(layer, x, ids, weights):
    with torch.inference_mode():
        return layer.forward_modular(x, weights, ids)


def error(found, expected):
    return float((found.float() - expected).norm() / expected.norm())
