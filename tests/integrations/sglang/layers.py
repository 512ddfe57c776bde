"""SGLang's own `FusedMoE` layers, filled through its own loaders."""

import copy
from dataclasses import dataclass
from functools import partial

import torch

import moe
from moe.reference import relative_error
from tests.hf import stored
from tests.integrations.makers import Maker, maker
from tests.support.cases import TOLERANCES

SHARDS = {"gate": "w1", "up": "w3", "down": "w2"}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_GPTQ = {"quant_method": "gptq_marlin", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
_AWQ = {"quant_method": "awq_marlin", "bits": 4, "group_size": 64, "zero_point": True}


def _random(config, format, write, **options):
    """The writer draws its own weights, in the shape of the matrix that it is given."""
    return Maker(config, lambda weight: write(*weight.shape, **options), format)


def _compressed_fp8(strategy, inputs, **weights):
    numbers = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {"weights": numbers | {"strategy": strategy} | weights, "targets": ["Linear"]}
    group["input_activations"] = numbers | inputs
    fields = {"format": "float-quantized", "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors"} | fields


def _gptq(weight, bits):
    """SGLang's reference packer stands in for AutoGPTQ."""
    from sglang.srt.layers.quantization.utils import pack_rows

    (rows, depth), middle = weight.shape, 2 ** (bits - 1)
    codes = torch.randint(2 * middle, (depth, rows))
    scales = ((0.5 + torch.rand(depth // 64, rows)) / middle / depth**0.5).bfloat16()
    exact = (codes - middle) * scales.float().repeat_interleave(64, 0)
    return {"qweight": pack_rows(codes, bits, depth, rows), "scales": scales}, exact.T


def _fp8_blocks(weight):
    fp8 = moe.quantize(weight[None], "fp8")
    return {"weight": fp8.values[0], "weight_scale_inv": fp8.scales[0]}, fp8.dequantize()[0]


def _renamed(kind, config, **names):
    """The tensors of `maker(kind)`, under the names and the config that SGLang knows them by."""

    def write(weight):
        tensors, exact = maker(kind).write(weight)
        return {names.get(name, name): tensor for name, tensor in tensors.items()}, exact

    return Maker(config, write, maker(kind).format)


def _plain(config, format, dtype=torch.bfloat16):
    return Maker(config, lambda it: ({"weight": it.to(dtype)}, it.to(dtype).float()), format)


_BLOCKS = _FP8 | {"weight_block_size": [128, 128]}
_MODELOPT = {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "group_size": 16, "ignore": []}
_static = partial(_random, format="fp8_tensor", write=stored.fp8, block=(0, 0), static=True)
KINDS = {
    "bf16": lambda: _plain(None, "bf16"),
    "fp16": lambda: _plain(None, "fp16", torch.float16),
    "fp8": lambda: Maker(_BLOCKS, _fp8_blocks, "fp8"),
    "fp8_tensor": lambda: _random(_FP8, "fp8_tensor", stored.fp8, block=(0, 0)),
    "fp8_static": lambda: _static(_FP8 | {"activation_scheme": "static"}),
    "fp8_online": lambda: _plain(_FP8 | {"quant_method": "online"}, "fp8_channel"),
    "w8a8_fp8": lambda: _random(
        {"quant_method": "w8a8_fp8"}, "fp8_channel", stored.fp8, block=(1, 0)
    ),
    "modelopt_fp8": lambda: _static({"quant_method": "modelopt_fp8", "quant_algo": "FP8"}),
    "compressed_fp8": lambda: _random(
        _compressed_fp8(
            "block",
            {"strategy": "group", "group_size": 128, "dynamic": True},
            block_structure=[128, 128],
        ),
        "fp8",
        stored.fp8,
        block=(128, 128),
    ),
    "compressed_fp8_channel": lambda: _random(
        _compressed_fp8("channel", {"strategy": "token", "dynamic": True}),
        "fp8_channel",
        stored.fp8,
        block=(1, 0),
    ),
    "compressed_fp8_static": lambda: _static(_compressed_fp8("tensor", {"strategy": "tensor"})),
    "deepseek_v4": lambda: _renamed("deepseek_v4", _BLOCKS, weight_scale="weight_scale_inv"),
    "modelopt_mxfp8": lambda: _renamed(
        "modelopt_mxfp8", _FP8 | {"quant_method": "mxfp8"}, weight_scale="weight_scale_inv"
    ),
    "modelopt_nvfp4": lambda: _renamed("modelopt_nvfp4", _MODELOPT),
    "mxfp4": lambda: _renamed("mxfp4", maker("mxfp4").config, weight_packed="weight"),
    "mxfp4_apart": partial(maker, "mxfp4"),
    "awq": lambda: _random(_AWQ, "int4", stored.awq, group=64),
    "gptq": lambda: Maker(_GPTQ, partial(_gptq, bits=4), "int4"),
    "gptq_int8": lambda: Maker(_GPTQ | {"bits": 8}, partial(_gptq, bits=8), "int8"),
    **{
        kind: partial(maker, kind)
        for kind in ("nvfp4", "int4", "int4_zeros", "int4_w4a8", "int8", "int8_rows")
    },
}


def pretend_gpu(monkeypatch, capability):
    """SGLang picks a quantisation method by the GPU, and by what its compiled kernels take."""
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS, mxfp4

    monkeypatch.setitem(QUANTIZATION_METHODS, "mxfp4", mxfp4.Mxfp4Config)
    compressed = "compressed_tensors.compressed_tensors.CompressedTensorsConfig"
    for name, answer in {
        "awq.awq.verify_marlin_supported": None,
        "moe_wna16.get_device_capability": capability,
        "modelopt_quant.is_cuda": True,
        "modelopt_quant._worker_device_capability": capability,
        f"{compressed}._check_scheme_supported": capability >= (10, 0),  # It is asked about W4A4.
    }.items():
        target = f"sglang.srt.layers.quantization.{name}"
        monkeypatch.setattr(target, lambda *_, answer=answer, **__: answer)


def quantization(kind):
    """SGLang's config for it, as its loader makes one from `quantization_config`."""
    from sglang.srt.layers.quantization import get_quantization_config

    if (fields := copy.deepcopy(KINDS[kind]().config)) is None:
        return None
    name = fields["quant_method"]
    if name == "online":
        return get_quantization_config("fp8")()
    # These are the names that SGLang gives a checkpoint's method, and not the checkpoint's own.
    own = {"w8a8_fp8": "compressed-tensors", "awq_marlin": "awq", "gptq_marlin": "gptq"}
    fields["quant_method"] = own.get(name, name)
    config = get_quantization_config(name).from_config(fields | {"packed_modules_mapping": {}})
    if kind == "deepseek_v4":
        config.is_fp4_experts = True
    return config


@dataclass
class Checkpoint:
    """One layer's experts. Both dicts have the keys (expert, projection)."""

    kind: str
    tensors: dict
    exact: dict

    @classmethod
    def random(cls, kind, experts=2, hidden=128, inner=128, gated=True):
        write, tensors, exact = KINDS[kind]().write, {}, {}
        for expert in range(experts):
            for projection in SHARDS if gated else ("gate", "down"):
                shape = (hidden, inner) if projection == "down" else (inner, hidden)
                sizes = (0.5 + torch.rand(shape[0], 1)) * (0.5 + torch.rand(shape[1]))
                weight = (torch.randn(shape) * sizes * shape[1] ** -0.5).bfloat16()
                tensors[expert, projection], exact[expert, projection] = write(weight)
        for (expert, projection), named in tensors.items():
            if projection == "up" and "input_scale" in named:  # They read the same rows.
                named["input_scale"] = tensors[expert, "gate"]["input_scale"]
        return cls(kind, tensors, exact)

    def build(self, top_k=2, **options):
        """The layer of the rank that `start` has set up, with these weights."""
        from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

        hidden, inner = self.exact[0, "down"].shape
        layer = FusedMoE(
            num_experts=1 + max(expert for expert, _ in self.exact),
            hidden_size=hidden,
            intermediate_size=inner,
            layer_id=0,
            top_k=top_k,
            params_dtype=torch.float16 if self.kind == "fp16" else torch.bfloat16,
            quant_config=quantization(self.kind),
            prefix="model.layers.0.mlp.experts",
            serves_fused_mxfp4=self.kind != "mxfp4_apart",
            is_gated=(0, "up") in self.exact,
            **options,
        )
        self.load(layer)
        finish(layer)
        return layer

    def load(self, layer, only=None):
        """As a model's `load_weights` does."""
        parameters = dict(layer.named_parameters())
        for expert, projection in only or self.tensors:
            for suffix, tensor in self.tensors[expert, projection].items():
                name = f"{'w2' if projection == 'down' else 'w13'}_{suffix}"
                loaded = parameters[name]
                loaded.weight_loader(
                    loaded, tensor.contiguous(), name, shard_id=SHARDS[projection], expert_id=expert
                )

    def expected(self, x, ids, weights, activation=None):
        """`activation` takes gate's and up's outputs, joined."""
        out = torch.zeros(x.shape)
        for expert in ids.unique().tolist():
            if expert >= 0:
                first = [self.exact[expert, p] for p in ("gate", "up") if (expert, p) in self.exact]
                hidden = (activation or _swiglu)(x.float() @ torch.cat(first).T)
                share = (weights * (ids == expert)).sum(1, keepdim=True)
                out += share * (hidden @ self.exact[expert, "down"].T)
        return out

    def error(self, layer):
        call = routed(layer)
        return relative_error(run(layer, *call), self.expected(*call))


def _swiglu(projected):
    gate, up = projected.chunk(2, 1)
    return torch.nn.functional.silu(gate) * up


def finish(model):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    DefaultModelLoader.postprocess_weights(model, next(model.parameters()).device)


def routed(layer, tokens=5, top_k=2):
    """Tokens, their experts' global ids, and their weights."""
    x = torch.randn(tokens, layer.hidden_size).to(layer.params_dtype)
    weights, ids = torch.rand(tokens, layer.num_experts).topk(top_k)
    return x, ids.int(), weights


def run(layer, x, ids, weights):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    with torch.inference_mode():
        return layer(x, StandardTopKOutput(weights, ids, None))


def served(layer):
    """What the layer passes to `fused_experts`."""
    return layer.quant_method._arguments.for_experts


def format_of(layer):
    down = served(layer)["down"]
    return getattr(down, "format", None) or {torch.bfloat16: "bf16"}.get(down.dtype, "fp16")


def tolerance(layer):
    return TOLERANCES[format_of(layer)]
