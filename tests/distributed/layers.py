"""Cases that compare a split layer with one in a single process."""

import copy
import io
import runpy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import moe
from tests.distributed.world import (
    assert_same_parameters,
    assert_same_weights,
    compare,
    full,
)
from tests.nn.layers import LATENT, assert_resumes, resume_sample
from tests.support.oracle import (
    EVERYTHING,
    EXAMPLE,
    FAMILIES,
    assert_close,
    make_layer,
)
from tests.support.paths import SAMPLES


def outputs_and_gradients(world):
    for options in (EVERYTHING, FAMILIES["nemotron"] | LATENT, FAMILIES["llama4"]):
        whole, part = world.layers(**options)
        for tokens in (11, 3, 0):
            x, rows, out = compare(world, whole, part, tokens)
            with torch.no_grad():
                assert_close({"out": part(x[rows])}, {"out": out})


def checkpointed(world):
    whole, part = world.layers(**EVERYTHING)
    compare(world, whole, part, run=partial(checkpoint, part, use_reentrant=False))


def compiled(world):
    torch.compiler.reset()
    whole, part = world.layers("a2a" not in world.names, **EVERYTHING)
    counter = CompileCounterWithBackend("aot_eager")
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


def saved_by_c9a5c8e(world):
    folder, file = SAMPLES / "c9a5c8e", f"{world.names}_rank{dist.get_rank()}.pt"
    for name in ("whole", "tp", "ep", "tp_int8_lora"):
        resume_sample(folder / "dcp" / f"{name}.pt", world.layer)
    if world.names == "tp":  # Each rank saved its own state dicts.
        saved = torch.load(folder / "split" / file)
        part = world.layer(**saved["options"])
        part.load_state_dict(saved["state"])
        optimizer = torch.optim.AdamW(part.parameters())
        optimizer.load_state_dict(saved["optimizer"])
        assert_resumes(part, optimizer, saved)
    else:
        saved = torch.load(folder / "pickles" / "split" / file, world.device, weights_only=False)
        assert_close({"out": saved["layer"](saved["input"])}, {"out": saved["output"]})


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
    for format in ("fp8", "fp8_channel", "fp8_tensor", "int4", "bf12", "nvfp4", "mxfp8"):
        whole, part = world.layers(**options)
        loaded, resumed = world.layer(**options), world.layer(**options).quantize(format)
        loaded.load_state_dict(whole.quantize(format).state_dict())
        dcp.save({"layer": part.quantize(format)}, checkpoint_id=world.folder / format)
        dcp.load({"layer": resumed}, checkpoint_id=world.folder / format)
        x = torch.randn(5, 256, device=world.device).bfloat16()
        for layer in (part, loaded, resumed):
            assert_same_weights(whole, layer)
            assert_close({"out": layer(x)}, {"out": whole(x)}, 0.06 if x.is_cuda else 0.008)


@torch.no_grad()
def quantised_with_another_split(world):
    """A checkpoint loads to the same weights, or not at all."""
    for format, width, options, loads in (
        ("bf12", 64, {}, True),
        ("bf12", 12, {}, True),
        ("bf12", 32, {}, False),  # The whole row is packed in words, and a rank's in bytes.
        ("bf12", 6, {}, False),
        ("nvfp4", 32, {"parts": 2}, True),
        ("nvfp4", 48, {}, False),
        ("int4", 256, {"zero_point": True}, True),  # Each rank has one group, which is its own.
        ("int8", 64, {"group_size": 32}, True),
        ("int4_a8", 64, {"group_size": 0}, True),
        ("int8", 64, {}, True),
        ("mxfp8", 64, {}, True),
        ("mxfp8", 10, {}, False),
        ("fp7", 256, {}, True),
        ("fp7", 320, {}, False),  # Both ranks' rows together are as long as the whole, but differ.
    ):
        sizes = {"intermediate_size": width, "dtype": torch.bfloat16}
        whole, part = (layer.quantize(format, **options) for layer in world.layers(**sizes))
        dcp.save({"layer": part}, checkpoint_id=(folder := world.folder / f"{format} {width}"))
        unsplit = make_layer(**sizes, device=world.device).quantize(format, **options)
        with nullcontext() if loads else pytest.raises(dcp.CheckpointException, match="mismatch"):
            dcp.load({"layer": unsplit}, checkpoint_id=folder)
            assert_same_weights(whole, unsplit)
        resumed, loaded = world.layer(**sizes).quantize(format, **options), world.layer(**sizes)
        dcp.load({"layer": resumed}, checkpoint_id=folder)
        loaded.load_state_dict(whole.state_dict())
        for layer in (part, resumed, loaded):
            assert_same_weights(whole, layer)
        if format.startswith("int"):
            (by_rank := world.layer(**sizes)).load_state_dict(part.state_dict())
            for layer in (resumed, loaded, by_rank):
                state = layer.state_dict()
                unsplit.load_state_dict({key: full(tensor) for key, tensor in state.items()})
                assert_same_weights(whole, unsplit)
    with pytest.raises(ValueError, match="no gate"):
        world.layer(activation="relu2").quantize("nvfp4", parts=2)


def adapters(world):
    whole, part = world.layers(lora=True, **FAMILIES["qwen3_next"])
    for tokens in (11, 3):
        compare(world, whole, part, tokens)
    moe.save_lora(part, world.folder)
    dist.barrier()
    # Its router and shared expert differ from the saved ones.
    moe.load_lora(other := make_layer(**FAMILIES["qwen3_next"], device=world.device), world.folder)
    trainable = [name for name, p in whole.named_parameters() if p.requires_grad]
    assert all(torch.equal(other.get_parameter(n), whole.get_parameter(n)) for n in trainable)
    if "dp" in world.names:
        with pytest.raises(ValueError, match="FSDP"):
            part.merge_lora()
        return
    fresh = world.layers(**FAMILIES["qwen3_next"])[1]
    moe.load_lora(fresh, world.folder)
    assert_same_parameters(whole, fresh)
    if "tp" in world.names:  # A change that spares the writer's part is saved too.
        changed = world.layers(**FAMILIES["qwen3_next"])[1].add_lora(4, 6)
        changed.shared.down.data += changed.split.tp_rank
        moe.save_lora(changed, world.folder / "changed")
        dist.barrier()
        moe.load_lora(other, world.folder / "changed")
        assert torch.equal(other.shared.down, changed.shared.gather("down"))
    assert_same_parameters(whole.merge_lora(), fresh.merge_lora(), 1e-6)


def replayed_picks(world):
    (whole, part), x = world.layers(**EVERYTHING), torch.randn(11, 64, device=world.device)
    ids, rows = torch.randint(-3, 7, (11, 2), device=world.device), world.own_rows(11)
    actual = part(x[rows], topk_ids=ids[rows])
    assert_close({"out": actual}, {"out": whole(x, topk_ids=ids)[rows]})


@torch.no_grad()
def batch_invariant(world):
    whole, part = world.layers(top_k=4, batch_invariant=True)
    x = torch.randn(37, 64, device=world.device)
    out = part(x)
    assert_close({"out": out}, {"out": whole(x)})
    for rows in (slice(36, 37), slice(3, 20)):
        assert torch.equal(part(x[rows]), out[rows])


def other_derivatives(world):
    part, x = world.layer(), torch.randn(5, 64, device=world.device, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(part(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no forward-mode"):
        torch.func.jvp(part, (x,), (x,))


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
