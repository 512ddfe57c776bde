"""Layers with the newer parts, for these tests and those of split layers."""

import torch
import torch.distributed.checkpoint as dcp

import moe
from tests.support.oracle import assert_close, gradients

LATENT = {"latent_size": 32, "latent_bias": True, "latent_norm_eps": 1e-5, "shared_bias": True}


def with_lora(layer, rank=4, alpha=6, **options):
    """As after some training: a new adapter changes nothing."""
    experts = layer.add_lora(rank, alpha, **options).experts
    for factor in (experts.gate_up_lora_b, experts.down_lora_b):
        torch.nn.init.normal_(factor, std=0.1)
    return layer


def trained(layer, x, run=None):
    """The output, and the gradients of all that is not frozen."""
    return {name: t for name, t in gradients(layer, x, run).items() if t is not None}


def assert_resumes(layer, optimizer, saved):
    """The layer gives a sample's output, and after one more step its next output."""
    x = saved["input"].to(layer.router.weight.device)
    (out := layer(x)).float().square().sum().backward()
    optimizer.step()
    assert_close(
        {"output": out.cpu(), "next_output": layer(x).cpu()},
        {name: saved[name] for name in ("output", "next_output")},
        1e-5 if x.dtype == torch.float32 else 0.008,
    )


def resume_sample(path, build):
    """Load a sample's dcp folder into a layer from `build`, as that release's docs showed."""
    saved = torch.load(path)
    layer = build(**saved["options"])
    if saved["quantize"]:
        layer.quantize(saved["quantize"][0], **saved["quantize"][1])
    if saved["lora"]:
        layer.add_lora(saved["lora"][0], alpha=100)
    optimizer = torch.optim.AdamW(p for p in layer.parameters() if p.requires_grad)
    state = {"model": layer, "optimizer": moe.OptimizerState(layer, optimizer)}
    dcp.load(state, checkpoint_id=path.with_suffix(""))
    assert_resumes(layer, optimizer, saved)
