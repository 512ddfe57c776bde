"""Cases of split layers under torch's own tools, which must treat them as they do a whole one."""

import copy
import io
import math
import os
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save, save_model
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.nn.utils import clip_grad_norm_, get_total_norm

import moe
from moe.formats.registry import FORMATS
from tests.distributed.world import assert_same_parameters, assert_same_weights, compare, full
from tests.distributed.wrappers import fsdp1
from tests.nn.layers import with_lora
from tests.support.oracle import EVERYTHING, assert_close, make_layer

FULL = StateDictOptions(full_state_dict=True)
FROM_RANK_0 = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
# Where DeepSpeed is installed, accelerate imports it too. So CI gives it a check of its own.
NEEDS_DEEPSPEED = [
    pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed"),
    pytest.mark.may_skip,
]


def clipping(world):
    whole, part = world.layers(**EVERYTHING)
    compare(world, whole, part)
    factor = 2 if "dp" in world.names else 1  # FSDP takes the mean.
    order = 3 if "dp" in world.names else math.inf  # torch has no maximum of an empty shard.
    expected, actual = (
        {
            "other order": get_total_norm([p.grad for p in layer.parameters()], order) * scale,
            "weights": get_total_norm(layer.parameters(), 1),
            "torch's": clip_grad_norm_(layer.parameters(), 0.1) * scale,
            "ours": moe.clip_grad_norm_(layer, 0.01),
            "router": full(layer.router.weight.grad),
        }
        for layer, scale in ((whole, 1), (part, factor))
    )
    assert_close(actual, expected)


def loss_scaling(world):
    """Only the last rank's experts overflow, and every rank skips the step."""
    part, scaler = world.layer(), torch.amp.GradScaler(world.device, 4)
    optimizer, before = torch.optim.SGD(part.parameters(), 0.1), part.router.weight.clone()
    scaler.scale(part(torch.randn(5, 64, device=world.device)).sum()).backward()
    if dist.get_rank() == dist.get_world_size() - 1:
        part.experts.down.grad[0] = math.inf
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(part.router.weight, before)
    assert scaler.get_scale() == 2


def stepped(world, layer, x, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9)
    rows = ... if layer.split.size == 1 else world.own_rows(len(x))
    (layer(x[rows]).square().sum() * (2 if hasattr(layer, "unshard") else 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def named_state(layer, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(layer, optimizer), strict=True))


def resumed_by_torch(world):
    """Through dcp, a full state dict, or a file for each rank."""
    (whole, part), x = world.layers(**EVERYTHING), torch.randn(11, 64, device=world.device)
    optimizer, expected = stepped(world, part, x), stepped(world, whole, x)
    gathered = copy.deepcopy(get_state_dict(part, optimizer, options=FULL))
    assert_close(gathered[0], whole.state_dict())
    stepped(world, whole, x, expected)
    dcp.save(named_state(part, optimizer), checkpoint_id=world.folder / "dcp")
    torch.save([part.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    on_rank_0 = get_state_dict(part, optimizer, options=FROM_RANK_0)
    assert bool(on_rank_0[0]) == (dist.get_rank() == 0)

    def by_dcp(layer, optimizer):
        state = named_state(layer, optimizer)
        dcp.load(state, checkpoint_id=world.folder / "dcp")
        by_torch(list(state.values()), None)(layer, optimizer)

    def by_torch(state, options):
        def load(layer, optimizer):
            set_model_state_dict(layer, state[0], options=options)
            set_optimizer_state_dict(layer, optimizer, state[1], options=options)

        return load

    def by_rank(*both):
        for each, state in zip(both, torch.load(io.BytesIO(file.getvalue())), strict=True):
            each.load_state_dict(state)

    from_rank_0 = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for load in (by_dcp, by_torch(gathered, FULL), by_torch(on_rank_0, from_rank_0), by_rank):
        layer = world.layer(**EVERYTHING)
        load(layer, optimizer := torch.optim.SGD(layer.parameters(), 1.0, momentum=0.9))
        stepped(world, layer, x, optimizer)
        assert_same_parameters(whole, layer, 1e-5)


@torch.no_grad()
def gathered_when_quantised(world):
    """A tensor-parallel rank's edge cuts every format's blocks, and fp7's packed runs."""
    formats = [name for name, format in FORMATS.items() if format.quantize]
    for format, width in (*((name, 96) for name in formats), ("fp7", 320), ("bf12", 320)):
        options = {"intermediate_size": width, "dtype": torch.bfloat16}
        whole, part = (layer.quantize(format) for layer in world.layers(**options))
        gathered = get_model_state_dict(part, options=FULL)
        for layer in (make_layer(**options, device=world.device), world.layer(**options)):
            layer.load_state_dict(gathered)
            assert_same_weights(whole, layer)


@torch.no_grad()
def converted(world):
    """A layer that is already quantised becomes what the unsplit one does."""
    for first, second in (("fp8", "fp7"), ("int4", "int4_a8"), ("mxfp4", "mxfp4_a8")):
        layers = world.layers(intermediate_size=384, dtype=torch.bfloat16)
        whole, part = (layer.quantize(first).quantize(second) for layer in layers)
        assert part.experts.format == second
        assert_same_weights(whole, part)


def adapters_from_rank_0(world):
    """The other ranks' layers have none of the keys for the scales or the adapters."""
    torch.manual_seed(0)
    whole, part = make_layer(device=world.device), world.layer()
    with_lora(whole.quantize("int4", zero_point=True), alpha=0.7)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(part, {} if dist.get_rank() else whole.state_dict(), options=options)
    assert_same_weights(whole, part)
    assert_same_parameters(whole, part)
    assert part.experts.alpha == 0.7


def checkpointed_by_parameter(world):
    """Programs save what trains from `named_parameters()`, which says nothing of the split."""
    (whole, part), folder = world.layers(**EVERYTHING), world.folder / "parameters"
    state = {name: p.detach() for name, p in part.named_parameters()}
    dcp.save(state, checkpoint_id=folder / "now")
    dcp.async_save(state, checkpoint_id=folder / "later").result()
    layers = make_layer(**EVERYTHING, device=world.device), world.layer(**EVERYTHING)
    for layer, name in zip(layers, ("now", "later"), strict=True):
        dcp.load(dict(layer.named_parameters()), checkpoint_id=folder / name)
        assert_same_parameters(whole, layer)


def refused_by_files(world):
    part = world.layer()
    writer = dcp.HuggingFaceStorageWriter(str(world.folder), save_distributed=True)
    with pytest.raises(dcp.CheckpointException, match="default writer"):
        dcp.save(part.state_dict(), storage_writer=writer)
    world.folder.mkdir(exist_ok=True)
    torch.save(part, world.folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    with pytest.raises(ValueError, match="its own file"):
        torch.load(world.folder / f"{1 - dist.get_rank()}.pt", weights_only=False)


class Flattening(torch.optim.SGD):
    """Its state is not laid out as its parameters are, like that of 8-bit optimisers."""

    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p].setdefault("flat", p.detach().flatten().clone())


def refused_by_tools(world):
    part = world.layer()
    for kind in (torch.optim.LBFGS, torch.optim.Adafactor):
        with pytest.raises(ValueError, match="element-wise"):
            kind(part.parameters()).step(lambda: 0)
    with pytest.raises(TypeError, match="full_state_dict=True"):
        save(part.state_dict())
    with pytest.raises(TypeError, match="full_state_dict=True"):
        save_model(part, world.folder.with_name("part.safetensors"))
    with pytest.raises(ValueError, match="DeepSpeed would mix up"):
        part.experts.set_deepspeed_parallelism(False)
    (optimizer := Flattening(part.parameters())).step()
    with pytest.raises(dcp.CheckpointException, match="a file of its own"):
        dcp.save(get_state_dict(part, optimizer)[1], checkpoint_id=world.folder)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    optimizer.state.clear()
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(optimizer.state[part.experts.down]["flat"], part.experts.down.flatten())


def refused_under_fsdp1(world):
    layer = fsdp1(world, world.unwrapped(), process_group=world.mesh()["dp"].get_group())
    optimizer = torch.optim.Adam(layer.parameters())
    torch.manual_seed(0)
    layer(x := torch.randn(5, 64, device=world.device)).sum().backward()
    optimizer.step()
    with pytest.raises(ValueError, match="use fully_shard"):
        layer.clip_grad_norm_(1.0)
    with pytest.raises(ValueError, match="a file of its own"):
        get_optimizer_state_dict(layer, optimizer)
    (whole := make_layer(device=world.device)).load_state_dict(
        get_model_state_dict(layer, options=FULL)
    )
    assert_close({"out": layer(x).detach()}, {"out": whole(x)})
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.step()
    with pytest.raises(TypeError, match="full_state_dict=True"):
        get_model_state_dict(layer)


def under_deepspeed(world):
    """It changes torch as it is imported, so this case runs last."""
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    import deepspeed

    world = world._replace(names="ep")
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # It would compile C++.

    def engine(layer, config, **keywords):
        optimizer = torch.optim.SGD([p for p in layer.parameters() if p.requires_grad], 0.1)
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.1} | config
        config["zero_allow_untested_optimizer"] = True
        return deepspeed.initialize(model=layer, optimizer=optimizer, config=config, **keywords)[0]

    (whole, part), x = world.layers(), torch.randn(5, 64, device=world.device)
    with pytest.raises(ValueError, match="DeepSpeed would mix up"):
        engine(part, {})
    assert_same_parameters(whole, part)

    torch.manual_seed(0)
    saved = with_lora(make_layer(dtype=torch.bfloat16).quantize("int4"), alpha=0.7)
    stage_3 = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    stage_3["stage3_param_persistence_threshold"] = 0
    expected, config = (
        saved(x.bfloat16()),
        {"zero_optimization": stage_3, "bf16": {"enabled": True}},
    )
    other = engine(with_lora(make_layer(dtype=torch.bfloat16).quantize("int4")), config)
    engine(saved, config).save_checkpoint(world.folder)
    dist.barrier()
    other.load_checkpoint(world.folder)
    other.save_16bit_model(world.folder)
    dist.barrier()
    loaded = make_layer(dtype=torch.bfloat16)
    loaded.load_state_dict(torch.load(world.folder / "pytorch_model.bin"))
    assert torch.equal(loaded(x.bfloat16()), expected)

    with pytest.raises(ValueError, match="GatheredParameters"):
        moe.save_lora(other, world.folder / "adapters")
    with deepspeed.zero.GatheredParameters(other.parameters()):
        moe.save_lora(other, world.folder / "adapters")
    dist.barrier()
    for parameter in loaded.parameters():
        parameter.detach().zero_()
    moe.load_lora(loaded, world.folder / "adapters")
    assert torch.equal(loaded(x.bfloat16()), expected)

    alone = dist.new_subgroups(1)[0]
    mpu = SimpleNamespace(
        get_data_parallel_group=lambda: alone,
        get_data_parallel_rank=lambda: 0,
        get_data_parallel_world_size=lambda: 1,
        get_model_parallel_group=lambda: dist.group.WORLD,
        get_model_parallel_rank=dist.get_rank,
        get_model_parallel_world_size=dist.get_world_size,
    )
    wrapped = engine(part, {}, mpu=mpu)
    wrapped.backward(wrapped(x).square().sum())
    wrapped.step()
    whole(x).square().sum().backward()
    clip_grad_norm_(whole.parameters(), 0.1)
    torch.optim.SGD(whole.parameters(), 0.1).step()
    assert_same_parameters(whole, part, 1e-5)
