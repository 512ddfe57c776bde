"""vLLM's own `RoutedExperts`, filled through its own loaders, and the right answers for them."""

import math
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F

import moe
from tests.integrations.makers import MAKERS, gpt_oss_projection, maker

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
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8_tensor"),
    "channel": (
        compressed(
            _FLOAT8 | {"strategy": "channel"}, _FLOAT8 | {"strategy": "token", "dynamic": True}
        ),
        "fp8_channel",
    ),
}


STATIC = ("static", "modelopt")


def quantization_of(scheme):
    if scheme == "gpt_oss":
        return {"quant_method": "gpt_oss_mxfp4"}
    return maker(scheme).config if scheme in MAKERS else scheme and SCHEMES[scheme][0]


def _quant_config(fields):
    """The class that vLLM would pick for a checkpoint's `quantization_config`."""
    from vllm.model_executor.layers.quantization import get_quantization_config

    if not isinstance(fields, dict):
        return fields
    name = {"awq": "auto_awq", "gptq": "auto_gptq"}.get(fields["quant_method"])
    if fields["quant_method"] == "modelopt":
        by_algorithm = {
            "NVFP4": "modelopt_fp4",
            "MXFP8": "modelopt_mxfp8",
            "MIXED_PRECISION": "modelopt_mixed",
        }
        name = by_algorithm.get(fields["quant_algo"])
    return get_quantization_config(name or fields["quant_method"]).from_config(deepcopy(fields))


def make_layer(backend="moe", quantization=None, inner=128, tp=1, ep=1, rank=0, **fields):
    from vllm.model_executor.layers import fused_moe
    from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
    from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
    from vllm.platforms import current_platform

    ranks = {"tp_rank": rank} if ep == 1 else {"ep_rank": rank, "use_ep": True}
    parallel = fused_moe.FusedMoEParallelConfig.make_no_parallel()
    parallel = replace(parallel, tp_size=tp, ep_size=ep, **ranks, **fields.pop("parallel", {}))
    activation = fused_moe.MoEActivation(fields.pop("activation", "silu"))
    on_input, hidden = fields.pop("on_input", False), fields.pop("hidden", H)
    layer_class = fields.pop("layer_class", fused_moe.RoutedExperts)
    fields = {"in_dtype": torch.bfloat16, "experts_per_token": 2, "max_num_tokens": 8} | fields
    with patch.object(current_platform, "is_cuda_alike", lambda: True):  # for ungated activations
        config = fused_moe.FusedMoEConfig(
            num_experts=E,
            hidden_dim=hidden,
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
    with patch(
        "vllm.distributed.parallel_state._TP", SimpleNamespace(world_size=tp, rank_in_group=0)
    ):
        return layer_class(
            "experts",
            config.in_dtype,
            config,
            _quant_config(quantization),
            placement,
            ckpt_up_proj_name="up_proj" if activation.is_gated else None,
            apply_router_weight_on_input=on_input,
        )


class Checkpoint:
    """Whole experts, as files hold them: a tensor for each expert and projection."""

    def __init__(self, scheme=None, inner=None, gated=True, dtype=torch.bfloat16, gain=1.0):
        hidden = maker(scheme).size if scheme in MAKERS else H
        inner = inner or hidden
        self.scheme, self.sizes = scheme, {"hidden": hidden, "inner": inner}
        shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        self.tensors, self.exact, self.biases = {}, {}, None
        for name, shape in shapes.items():
            if name == "up" and not gated:
                continue
            weight = (torch.randn(E, *shape) * gain / math.sqrt(shape[1])).to(dtype)
            if scheme in MAKERS:
                self._write(name, weight, maker(scheme).write)
                continue
            stored = {"weight": weight}
            if scheme:
                weight = moe.quantize(weight, SCHEMES[scheme][1])
                scale = "weight_scale_inv" if scheme == "block" else "weight_scale"
                stored = {"weight": weight.values, scale: weight.scales}
                stored |= {"input_scale": torch.full((E, 1), 0.05)} if scheme in STATIC else {}
            self.exact[name] = weight.dequantize() if scheme else weight.float()
            for kind, stacked in stored.items():
                self.tensors |= {f"{e}.{name}_proj.{kind}": stacked[e] for e in range(E)}

    def _write(self, name, weights, write):
        """Rows and columns differ in size, so that a misplaced scale shows."""
        rows, depth = weights.shape[1:]
        sizes = (0.5 + torch.rand(E, rows, 1)) * (
            0.5 + torch.rand(depth // 16, 1).expand(-1, 16)
        ).flatten()
        written = [write(weight) for weight in (weights * sizes).bfloat16()]
        self.exact[name] = torch.stack([exact for _, exact in written])
        for e, (tensors, _) in enumerate(written):
            self.tensors |= {f"{e}.{name}_proj.{kind}": it for kind, it in tensors.items()}

    def layer(self, backend="moe", **fields):
        """An empty layer for it."""
        return make_layer(backend, quantization_of(self.scheme), **self.sizes | fields)

    def load(self, layer):
        group = SimpleNamespace(device=torch.get_default_device())
        group.rank_in_group = layer.moe_config.tp_rank
        with patch("vllm.distributed.parallel_state._TP", group):
            return list(layer.load_weights(self.tensors.items()))

    def batch(self, tokens=5):
        return batch(tokens, hidden=self.sizes["hidden"])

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


class GptOss(Checkpoint):
    """All experts in one tensor, with interleaved rows and biases, for the model's own loader."""

    def __init__(self, inner=96, gain=1.0):
        self.scheme, self.sizes = "gpt_oss", {"hidden": H, "inner": inner}
        self.tensors, self.exact = {}, {}
        self.biases = [torch.randn(E, rows).bfloat16() * gain / 4 for rows in (2 * inner, H)]
        shapes = {"gate": ("w13", 2 * inner, H), "down": ("w2", H, inner)}
        for (name, (stem, *shape)), bias in zip(shapes.items(), self.biases, strict=True):
            blocks, scales, self.exact[name] = gpt_oss_projection(E, *shape, gain)
            stored = {"weight": blocks, "weight_scale": scales, "bias": bias}
            self.tensors |= {f"experts.{stem}_{kind}": it for kind, it in stored.items()}

    def layer(self, backend="moe", **fields):
        from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

        fields = {"activation": "swigluoai", "has_bias": True} | fields
        return super().layer(backend, layer_class=GptOssRoutedExperts, **fields)

    def load(self, layer):
        from vllm.model_executor.models import gpt_oss

        config, model = layer.moe_config, torch.nn.ModuleDict({"experts": layer})
        model.parallel_config = SimpleNamespace(enable_expert_parallel=config.use_ep)
        model.config = SimpleNamespace(num_local_experts=E, intermediate_size=self.sizes["inner"])
        model._try_load_streamed_expert = lambda *arguments: False
        alone = SimpleNamespace(world_size=1, rank_in_group=0)
        ranks = SimpleNamespace(world_size=config.tp_size, rank_in_group=config.tp_rank)
        first = config.ep_rank * config.num_local_experts
        with patch.multiple("vllm.distributed.parallel_state", _TP=ranks, _DP=alone, _PCP=alone):
            return gpt_oss.GptOssModel._load_weights_mxfp4(
                model, first + config.num_local_experts, first, self.tensors.items(), []
            )

    def expected(self, x, ids, weights):
        from vllm.model_executor.layers.activation import SwigluOAIAndMul

        return super().expected(x, ids, weights, SwigluOAIAndMul().forward_native)


def checkpoint_of(scheme, **options):
    return GptOss(**options) if scheme == "gpt_oss" else Checkpoint(scheme, **options)


def weights_of(layer):
    """The arguments that our kernels get."""
    return layer.quant_method.moe_kernel.fused_experts.arguments(layer.expert_map)


def batch(tokens=5, top_k=2, dtype=torch.bfloat16, hidden=H):
    weights, ids = torch.randn(tokens, E).softmax(1).topk(top_k)
    return torch.randn(tokens, hidden).to(dtype), ids.int(), weights


def run(layer, x, ids, weights):
    with torch.inference_mode():
        return layer.forward_modular(x, weights, ids)


def error(found, expected):
    return float((found.float() - expected).norm() / expected.norm())
