"""A block of quantised experts, written matrix by matrix."""

import torch

from moe import MoELayer
from tests.hf import tiny
from tests.hf.tiny import BLOCK

HIDDEN, INNER, EXPERTS = 256, 192, 4  # 192 leaves half a block, as Qwen3-235B has at tp=8.
SIZES = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "num_experts": EXPERTS}


def write_expert(place, writer):
    tensors, matrices = {}, {}
    for name in ("gate", "up", "down"):
        parts, matrices[name] = writer(*((HIDDEN, INNER) if name == "down" else (INNER, HIDDEN)))
        tensors |= {f"{BLOCK}{place}.{name}_proj.{part}": t for part, t in parts.items()}
    return tensors, torch.cat([matrices["gate"], matrices["up"]]), matrices["down"]


def write_block(writer):
    """The tensors, and the gate_up and down that they stand for."""
    experts = [write_expert(f"experts.{expert}", writer) for expert in range(EXPERTS)]
    parts, gate_up, down = zip(*experts, strict=True)
    tensors = {name: tensor for part in parts for name, tensor in part.items()}
    tensors[f"{BLOCK}gate.weight"] = torch.randn(EXPERTS, HIDDEN).bfloat16()
    return tensors, torch.stack(gate_up), torch.stack(down)


def load(folder, tensors, quantization, **config):
    tiny.save(folder, tensors, quantization_config=quantization, **SIZES | config)
    return MoELayer.from_pretrained(folder, layer=0)


def dequantized(layer):
    return [weight.dequantize() for weight in layer.experts.weights()]


def unquantized(rows, depth):
    matrix = torch.randn(rows, depth).bfloat16()
    return {"weight": matrix}, matrix
