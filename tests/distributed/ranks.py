"""What each process of `test_parallel` runs: cases that compare with a layer in one process."""

import copy
import io
import itertools
import os
import runpy
from contextlib import nullcontext
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import moe
from moe.formats.weight import shard
from tests.support.oracle import (
    EVERYTHING,
    EXAMPLE,
    FAMILIES,
    assert_close,
    gradients,
    make_layer,
    plain_path,
)
from tests.support.paths import SAMPLES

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

    def layer(self, **options):
        mode = "all_to_all" if "a2a" in self.names else "all_reduce"
        layer = make_layer(**{"device": self.device} | options, mesh=self.mesh(), ep_mode=mode)
        if "dp" in self.names:
            fully_shard(layer, mesh=self.mesh()["dp"], reshard_after_forward=True)
        return layer

    def layers(self, **options):
        """A whole layer, and this rank's part of it."""
        torch.manual_seed(0)
        whole, part = make_layer(**options, device=self.device), self.layer(**options)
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
    if name.startswith("experts."):
        tensor = shard(tensor, 0, split.ep_rank, split.ep_size)
    if name.endswith("gate_up"):
        return shard(tensor, -2, split.tp_rank, split.tp_size, parts)
    if name.endswith(("gate_up_bias", "down")):
        return shard(tensor, -1, split.tp_rank, split.tp_size, parts if "bias" in name else 1)
    return tensor


def full(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def compare(world, whole, part, tokens=11, run=None, tolerance=1e-5):
    x, rows = torch.randn(tokens, 64, device=world.device), world.own_rows(tokens)
    with plain_path():
        expected = {name: own_part(name, t, part) for name, t in gradients(whole, x).items()}
    actual = {name: full(t) for name, t in gradients(part, x[rows], run).items()}
    if "dp" in world.names:  # FSDP takes the mean.
        actual = {name: t * 2 if "." in name else t for name, t in actual.items()}
    expected |= {name: expected[name][rows] for name in ("out", "x")}
    assert_close(actual, expected, tolerance)
    return x, rows, expected["out"]


def assert_same_parameters(whole, part, tolerance=0):
    expected = {name: own_part(name, p, part) for name, p in whole.named_parameters()}
    assert_close({name: full(p) for name, p in part.named_parameters()}, expected, tolerance)


def outputs_and_gradients(world):
    for options in (EVERYTHING, FAMILIES["nemotron"], FAMILIES["llama4"]):
        whole, part = world.layers(**options)
        for tokens in (11, 3, 0):
            x, rows, out = compare(world, whole, part, tokens)
            with torch.no_grad():
                assert_close({"out": part(x[rows])}, {"out": out})


def clipping(world):
    whole, part = world.layers(**EVERYTHING)
    compare(world, whole, part)
    expected = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
    norm = moe.clip_grad_norm_(part, 0.1) * (2 if "dp" in world.names else 1)
    assert_close(
        {"norm": norm, "router": full(part.router.weight.grad)},
        {"norm": expected, "router": whole.router.weight.grad},
    )


def checkpointed(world):
    whole, part = world.layers(**EVERYTHING)
    compare(world, whole, part, run=partial(checkpoint, part, use_reentrant=False))


def compiled(world):
    torch.compiler.reset()
    (whole, part), counter = world.layers(**EVERYTHING), CompileCounterWithBackend("aot_eager")
    run = torch.compile(part, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (29, 40):
        compare(world, whole, part, tokens, run)
    assert counter.frame_count == 1


def steps_on_the_kernels(world):
    """New memory holds NaN, so that rows which no kernel writes would show."""
    whole, part = world.layers()
    torch.use_deterministic_algorithms(world.device == "cpu")
    for tokens in (3, 5, 4):
        compare(world, whole, part, tokens)
        for layer in (whole, part):
            torch.optim.SGD(layer.parameters(), 0.1).step()
    torch.use_deterministic_algorithms(False)
    assert_same_parameters(whole, part, 1e-5)


def first_values(world):
    """From the meta device, and even if the ranks' seeds differ."""
    options = FAMILIES["qwen3_next"]
    part = world.layer(**options, device="meta").to_empty(device=world.device)
    torch.manual_seed(0 if "dp" in world.names else dist.get_rank())
    part.reset_parameters()
    torch.manual_seed(0)
    assert_same_parameters(make_layer(**options, device=world.device), part)


def whole_and_own_state_dicts(world):
    whole, part = world.layers(**EVERYTHING)
    torch.save(copy.deepcopy(part).state_dict(), file := io.BytesIO())
    for state in (whole.state_dict(), torch.load(io.BytesIO(file.getvalue()))):
        fresh = world.layer(**EVERYTHING, device="meta")
        fresh.load_state_dict(state, assign=True)
        assert_same_parameters(whole, fresh)


def saved_by_v1(world):
    saved = torch.load(SAMPLES / "split_v1" / f"{world.names}_rank{dist.get_rank()}.pt")
    part = world.layer(**saved["options"])
    part.load_state_dict(saved["state"])
    assert_close({"out": part(saved["input"].to(world.device)).cpu()}, {"out": saved["output"]})


def resumed_with_another_split(world):
    def stepped(layer, rows, optimizer=None):
        optimizer = optimizer or torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9)
        optimizer.zero_grad()
        (layer(x[rows]).square().sum() * (2 if hasattr(layer, "unshard") else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer

    (whole, part), x = world.layers(**EVERYTHING), torch.randn(11, 64, device=world.device)
    stepped(whole, ..., stepped(whole, ...))
    state = {
        "model": part,
        "optimizer": moe.OptimizerState(part, stepped(part, world.own_rows(11))),
    }
    dcp.async_save(state, checkpoint_id=world.folder / "saved").result()
    other = world._replace(names="ep" if world.names == "tp" else "tp")
    for layer in (other.layer(**EVERYTHING), make_layer(**EVERYTHING, device=world.device)):
        optimizer = torch.optim.SGD(layer.parameters(), 1.0, momentum=0.9)
        state = {"model": layer, "optimizer": moe.OptimizerState(layer, optimizer)}
        dcp.load(state, checkpoint_id=world.folder / "saved")
        stepped(layer, ..., optimizer)
        assert_same_parameters(whole, layer, 1e-5)


@torch.no_grad()
def quantised(world):
    """With I = 384, a tensor-parallel rank's edge cuts the 128-wide blocks."""
    options = {"hidden_size": 256, "intermediate_size": 384, "dtype": torch.bfloat16}
    for format in ("fp8", "fp8_channel", "fp8_tensor", "int4"):
        whole, part = world.layers(**options)
        loaded, resumed = world.layer(**options), world.layer(**options).quantize(format)
        loaded.load_state_dict(whole.quantize(format).state_dict())
        dcp.save({"layer": part.quantize(format)}, checkpoint_id=world.folder / format)
        dcp.load({"layer": resumed}, checkpoint_id=world.folder / format)
        x = torch.randn(5, 256, device=world.device).bfloat16()
        for layer in (part, loaded, resumed):
            weights = (each.experts.weights() for each in (layer, whole))
            for name, own, entire in zip(
                ("experts.gate_up", "experts.down"), *weights, strict=True
            ):
                assert torch.equal(own.dequantize(), own_part(name, entire.dequantize(), layer))
            assert_close({"out": layer(x)}, {"out": whole(x)}, 0.06 if x.is_cuda else 0.008)


def selection_bias(world):
    (whole, part), x = world.layers(**EVERYTHING), torch.randn(21, 64, device=world.device)
    whole(x), part(x[world.own_rows(21)])
    whole.update_selection_bias()
    part.update_selection_bias(group=world.mesh()["dp"] if "dp" in world.names else None)
    assert torch.equal(part.router.selection_bias, whole.router.selection_bias)


def jitter(world):
    (whole, part), x = world.layers(router_jitter=0.5), torch.randn(9, 64, device=world.device)
    torch.manual_seed(dist.get_rank())
    out = part(x)
    torch.manual_seed(0)
    assert_close({"out": out}, {"out": whole(x)})


def wrong_splits(world):
    group = world.mesh()["tp"]
    for options, message in (
        (
            {"tp_group": group, "intermediate_size": 33},
            "intermediate_size=33 does not split over 2",
        ),
        ({"tp_group": group, "shared_intermediate_size": 7}, "shared_intermediate_size=7"),
        ({"ep_group": dist.group.WORLD, "num_experts": 5}, "num_experts=5 does not split over 2"),
        ({"tp_group": group, "ep_group": dist.group.WORLD}, "both hold the ranks"),
        ({"tp_group": group, "mesh": group}, "either"),
    ):
        with pytest.raises(ValueError, match=message):
            make_layer(**options, device=world.device)
    with pytest.raises(ValueError, match="another rank's part"):
        world.layer().load_state_dict(world._replace(names="ep").layer().state_dict())


def example(world):
    ours, plain = zip(*runpy.run_path(str(EXAMPLE))["train"](8, dist.group.WORLD), strict=True)
    assert ours[-1] < ours[0]
    assert ours == pytest.approx(plain, rel=0.05)


TRAINING = (
    outputs_and_gradients,
    clipping,
    first_values,
    resumed_with_another_split,
    selection_bias,
)
CASES = {
    2: {
        "tp": (
            *TRAINING,
            whole_and_own_state_dicts,
            saved_by_v1,
            quantised,
            wrong_splits,
        ),
        "ep": (*TRAINING, saved_by_v1, steps_on_the_kernels),
        "a2a": (*TRAINING, checkpointed, steps_on_the_kernels, example),
    },
    4: {
        "ep tp": (*TRAINING, compiled, whole_and_own_state_dicts, quantised, jitter),
        "a2a tp": (*TRAINING, compiled),
        "a2a": (outputs_and_gradients,),
        "dp tp": TRAINING,
        "dp a2a": TRAINING,
    },
}


def main(rank, size, folder, cases):
    """Run `cases`, each a mesh's names and a function. Each that passes leaves a file."""
    device = "cuda" if torch.cuda.device_count() >= size else "cpu"
    if device == "cuda":
        torch.cuda.set_device(rank)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, (folder / "store").as_uri(), timedelta(minutes=5), size, rank)
    (folder / "started").touch()
    for index, (names, case) in enumerate(cases):
        with nullcontext() if case is steps_on_the_kernels else plain_path():
            case(World(names, device, folder / f"{names} {case.__name__}"))
        dist.all_reduce(torch.zeros(1))  # It has passed only when it has on every rank.
        (folder / f"passed {index}").touch()
    dist.destroy_process_group()
