"""A rank's view of the processes, and of a layer beside its whole."""

import itertools
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from moe.formats.weight import shard
from tests.nn.layers import trained, with_lora
from tests.support.oracle import (
    assert_close,
    make_layer,
    plain_path,
)

make_mesh = cache(init_device_mesh)
serial_numbers = itertools.count()


class World(NamedTuple):
    """The ranks as a mesh with `names`, such as "ep tp"; "a2a" is "ep" by all-to-all."""

    names: str
    device: str
    folder: Path

    def mesh(self):
        names = tuple(self.names.replace("a2a", "ep").split())
        shape = (2, 2) if len(names) == 2 else (dist.get_world_size(),)
        return make_mesh(self.device, shape, mesh_dim_names=names)

    def unwrapped(self, **options):
        mode = "all_to_all" if "a2a" in self.names else "all_reduce"
        return make_layer(**{"device": self.device} | options, mesh=self.mesh(), ep_mode=mode)

    def layer(self, lora=False, **options):
        layer = self.unwrapped(**options)
        if lora:
            layer.add_lora(4, 6)
        if "dp" in self.names:
            fully_shard(layer, mesh=self.mesh()["dp"], reshard_after_forward=True)
        return layer

    def layers(self, lora=False, **options):
        """A whole layer, and this rank's part of it."""
        torch.manual_seed(0)
        whole, part = make_layer(**options, device=self.device), self.layer(lora, **options)
        if lora:
            with_lora(whole)
        if "dp" in self.names:
            folder = self.folder / f"whole {next(serial_numbers)}"
            dcp.save({"layer": whole}, checkpoint_id=folder)
            dcp.load({"layer": part}, checkpoint_id=folder)
        else:
            part.load_state_dict(whole.state_dict())
        return whole, part

    def own_rows(self, tokens):
        """Unequal shares. Of 3 tokens, the first rank gets none."""
        rows, mesh = torch.arange(tokens, device=self.device), self.mesh()
        for name, dim in (("dp", "dp"), ("a2a", "ep")):
            if name in self.names:
                starts = [
                    len(rows) * r // (mesh[dim].size() + 2) for r in range(1, mesh[dim].size())
                ]
                rows = rows.tensor_split(starts)[mesh[dim].get_local_rank()]
        return rows


def own_part(name, tensor, layer):
    """This rank's part of a whole tensor, by the documented layout."""
    split, parts = layer.split, 1 if layer.activation == "relu2" else 2
    if name.startswith("latent."):
        return tensor
    if name.startswith("experts."):
        tensor = shard(tensor, 0, split.ep_rank, split.ep_size)
    if name.endswith(("gate_up", "gate_up_lora_b")):
        return shard(tensor, -2, split.tp_rank, split.tp_size, parts)
    if name.endswith(("gate_up_bias", "down", "down_lora_a")):
        return shard(tensor, -1, split.tp_rank, split.tp_size, parts if "bias" in name else 1)
    return tensor


def full(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def compare(world, whole, part, tokens=11, run=None, tolerance=1e-5):
    x, rows = torch.randn(tokens, 64, device=world.device), world.own_rows(tokens)
    with plain_path():
        expected = {name: own_part(name, t, part) for name, t in trained(whole, x).items()}
    actual = {name: full(t) for name, t in trained(part, x[rows], run).items()}
    if "dp" in world.names:  # FSDP takes the mean.
        actual = {name: t * 2 if "." in name else t for name, t in actual.items()}
    expected |= {name: expected[name][rows] for name in ("out", "x")}
    assert_close(actual, expected, tolerance)
    return x, rows, expected["out"]


def assert_same_parameters(whole, part, tolerance=0):
    expected = {name: own_part(name, p, part) for name, p in whole.named_parameters()}
    assert_close({name: full(p) for name, p in part.named_parameters()}, expected, tolerance)


def assert_same_weights(whole, part):
    weights = (layer.experts.weights() for layer in (part, whole))
    for name, own, entire in zip(("experts.gate_up", "experts.down"), *weights, strict=True):
        assert torch.equal(own.dequantize(), own_part(name, entire.dequantize(), part))
