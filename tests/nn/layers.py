"""Layers with the newer parts, for these tests and those of split layers."""

import torch

from tests.support.oracle import gradients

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
