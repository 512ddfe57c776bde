"""Cases of layers inside data-parallel wrappers."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import moe
from tests.distributed.world import assert_same_weights, full, make_mesh, own_part
from tests.nn.layers import trained, with_lora
from tests.support.oracle import BIASED, EVERYTHING, assert_close, make_layer


def models(world, **options):
    """A model around a whole layer, and the same around this rank's part."""
    torch.manual_seed(0)
    layers = make_layer(**options, device=world.device), world.unwrapped(**options)
    dense = nn.Linear(64, 64, device=world.device, dtype=options.get("dtype"))
    whole, part = (nn.Sequential(copy.deepcopy(dense), layer) for layer in layers)
    part.load_state_dict(whole.state_dict())
    return whole, part


def fsdp1(world, module, **options):
    device = torch.device(world.device, None if world.device == "cpu" else dist.get_rank())
    return FullyShardedDataParallel(module, device_id=device, use_orig_params=True, **options)


def assert_mean_gradients(world, whole, part, wrapped, tolerance=1e-5):
    """Two accumulated passes give the gradients of the mean of the ranks' losses."""
    shares = ("dp" in world.names) + ("a2a" in world.names)
    for tokens in (17, 11):
        x = torch.randn(tokens, 64, device=world.device, dtype=whole[0].weight.dtype)
        (whole(x).float().square().sum() / 2**shares).backward()
        wrapped(x[world.own_rows(tokens)]).float().square().sum().backward()
    expected = {
        name: own_part(name.removeprefix("1."), p.grad, part[1])
        for name, p in whole.named_parameters()
        if p.requires_grad
    }
    actual = {name: full(p.grad) for name, p in part.named_parameters() if p.requires_grad}
    assert_close(actual, expected, tolerance)


def refused(world):
    whole, part = models(world, **EVERYTHING)
    x = torch.randn(5, 64, device=world.device)
    for wrap, remedy in (
        (lambda: DistributedDataParallel(part), "prepare_for_ddp"),
        (lambda: DistributedDataParallel(copy.deepcopy(part[1]).quantize("int8")), "prepare_for"),
        (lambda: replicate(copy.deepcopy(part))(x), "prepare_for_ddp"),
        (lambda: fully_shard(copy.deepcopy(part), mesh=world.mesh()), "on the layer alone"),
        (lambda: fsdp1(world, copy.deepcopy(part)), "wrap the layer alone"),
        (lambda: ZeroRedundancyOptimizer(part.parameters(), torch.optim.SGD).step(), "same exp"),
        (part[1].experts._replicate_for_data_parallel, "one process a GPU"),
        (lambda: moe.prepare_for_ddp(part, world.mesh()), "split a layer"),
        (lambda: DistributedDataParallel(copy.deepcopy(moe.prepare_for_ddp(part))), "again"),
    ):
        with pytest.raises(ValueError, match=remedy):
            wrap()
    assert_close({"out": part(x)}, {"out": whole(x)})


def ddp_over_all_ranks(world):
    whole, part = models(world, **EVERYTHING)
    replicas = world.mesh()["dp"] if "dp" in world.names else None
    if replicas:
        with pytest.raises(ValueError, match="2 of DistributedDataParallel's ranks hold each"):
            DistributedDataParallel(moe.prepare_for_ddp(part))
        with pytest.raises(ValueError, match="bring different tokens"):
            DistributedDataParallel(part, process_group=replicas.get_group())
    wrapped = DistributedDataParallel(moe.prepare_for_ddp(part, replicas))
    assert_mean_gradients(world, whole, part, wrapped)


def quantised_under_ddp(world):
    """Replicas start from the first one's experts, as they do from its other weights."""
    whole, part = models(world, dtype=torch.bfloat16)
    if world.mesh()["dp"].get_local_rank():
        part[1].experts.down.data.zero_()
    with_lora(whole[1].quantize("fp8"))
    part[1].quantize("fp8")
    adapters = {name: t for name, t in whole.state_dict().items() if "lora" in name}
    part.load_state_dict(adapters, strict=False)
    wrapped = DistributedDataParallel(moe.prepare_for_ddp(part, world.mesh()["dp"]))
    assert_same_weights(whole[1], part[1])
    assert_mean_gradients(world, whole, part, wrapped, 0.06)


def over_replicas(world):
    group = world.mesh()["dp"].get_group()
    whole, part = models(world, **EVERYTHING)
    assert_mean_gradients(world, whole, part, DistributedDataParallel(part, process_group=group))
    whole, part = models(world)
    part[1] = fsdp1(world, part[1], process_group=group)
    x = torch.randn(5, 64, device=world.device)
    assert_close({"out": fsdp1(world, part)(x)}, {"out": whole(x)})


def fsdp2_over_all_ranks(world):
    ranks = dist.get_world_size()
    mesh = make_mesh(world.device, (ranks // 2, 2), mesh_dim_names=("dp", "ep"))
    whole, model = models(world, **EVERYTHING)
    layer = fully_shard(model[1], mesh=mesh["dp"])
    layer.set_gradient_divide_factor(mesh.size())
    layer.set_force_sum_reduction_for_comms(world.device == "cpu" and mesh["dp"].size() > 1)
    fully_shard(model, mesh=make_mesh(world.device, (ranks,)))
    assert_mean_gradients(world, whole, model, model)
    expected, actual = (
        {
            "torch's": nn.utils.clip_grad_norm_(each.parameters(), 0.1),
            "ours": moe.clip_grad_norm_(each, 0.01),
            "dense": full(each[0].weight.grad),
        }
        for each in (whole, model)
    )
    assert_close(actual, expected)


def fp32_router(world):
    """As `from_pretrained` leaves one that was trained in fp32."""

    def build():
        layer = make_layer(**BIASED, dtype=torch.bfloat16, device=world.device)
        layer.router.weight = nn.Parameter(torch.randn(4, 64, device=world.device) / 8)
        return layer

    torch.manual_seed(0)
    whole, x = build(), torch.randn(9, 64, device=world.device).bfloat16()
    layer, apart = fully_shard(copy.deepcopy(whole), mesh=world.mesh()), copy.deepcopy(whole)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    actual, expected = trained(layer, x), trained(whole, x)
    assert torch.equal(actual["out"], expected["out"])
    assert_close({name: full(t) for name, t in actual.items()}, expected, 0.008)
    optimizer.step()
    (fresh := build()).load_state_dict({name: full(t) for name, t in layer.state_dict().items()})
    assert not torch.equal(fresh.router.weight, whole.router.weight)
    assert torch.equal(fresh(x), layer(x))
    fully_shard(apart.router, mesh=world.mesh())
    found = trained(fully_shard(apart, mesh=world.mesh()), x)
    assert found["router.weight"].dtype == torch.float32


def buffers_cast_by_fsdp1(world):
    x = torch.randn(5, 64, device=world.device)
    for layer in (make_layer(**BIASED), make_layer().quantize("fp8")):
        policy = MixedPrecision(buffer_dtype=torch.bfloat16)
        with pytest.raises(ValueError, match="buffer_dtype"):
            fsdp1(world, layer, mixed_precision=policy)(x)
    layer = make_layer(**BIASED)
    policy = MixedPrecision(param_dtype=torch.bfloat16)
    fsdp1(world, layer, mixed_precision=policy)(x).sum().backward()
    before = layer.router.selection_bias.add_(7).clone()
    layer.update_selection_bias(0.001)
    assert (layer.router.selection_bias - before).abs().max() == pytest.approx(0.001, rel=0.01)


def adapters_under_wrappers(world):
    """They are refused in a wrapper that is older, and saved from inside a newer one."""
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(64, 64), make_layer()).to(world.device)
    model, x = copy.deepcopy(whole), torch.randn(5, 64, device=world.device)
    older = DistributedDataParallel(model)
    with_lora(model[1])
    with pytest.raises(ValueError, match="newer than DistributedDataParallel"):
        older(x)
    expected, folder = model(x), world.folder / str(dist.get_rank())
    moe.save_lora(DistributedDataParallel(model), folder / "ddp")
    wrapped = fsdp1(world, model)
    with pytest.raises(ValueError, match="summon_full_params"):
        moe.save_lora(wrapped, folder / "fsdp")
    with FullyShardedDataParallel.summon_full_params(wrapped):
        moe.save_lora(wrapped, folder / "fsdp")
    for name in ("ddp", "fsdp"):
        moe.load_lora(loaded := copy.deepcopy(whole), folder / name)
        assert torch.equal(loaded(x), expected)
