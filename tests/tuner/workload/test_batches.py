"""Weights, routings and their timing."""

from dataclasses import replace

import pytest
import torch

from moe import reference
from moe.formats.registry import FORMATS
from moe.inputs import DIFFERENTIABLE
from moe.tiles.gpu import INTERPRETER
from tests.tuner.fakes import LAYER, ScriptedClock
from tuner.config.job import split_shape
from tuner.timing import take_turns, time_runs
from tuner.workload.batches import Workload
from tuner.workload.gradients import backward_error

SHAPE = split_shape(LAYER, "bf16")


def workload(shape=SHAPE, **options):
    return Workload(shape, "swiglu", "cpu", **options)


def test_a_tensor_parallel_shard_has_the_finer_scale_blocks():
    layer = {"hidden_size": 4096, "intermediate_size": 1536, "num_experts": 128, "top_k": 8}
    shape = split_shape(layer, "fp8", tp=8)
    assert (shape.intermediate_size, shape.up_block, shape.down_block) == (
        192,
        (64, 128),
        (128, 64),
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_weights_have_the_shape_that_was_asked_for(format, device):
    layer = {"hidden_size": 256, "intermediate_size": 384, "num_experts": 30, "top_k": 2}
    shape = split_shape(layer, format, tp=2, ep=2)
    assert Workload(shape, "swiglu", device).experts.shape(2) == shape


def test_expert_parallel_routes_over_all_experts():
    shape = split_shape(LAYER | {"num_experts": 8, "top_k": 4}, "bf16", ep=4)
    ids = torch.stack([call.routing.ids for call in workload(shape).batch(64).calls])
    assert ids.max() == 7 and 48 < (ids < 2).sum() / len(ids) < 80


def test_weights_that_fit_the_cache_rotate_through_copies():
    shape = replace(SHAPE, hidden_size=512, intermediate_size=256)
    calls = workload(shape, gpu=replace(INTERPRETER, cache_bytes=50 * 2**20)).batch(1).calls
    assert len({call.down.data_ptr() for call in calls}) == len(calls) == 16
    large = workload(shape, gpu=replace(INTERPRETER, cache_bytes=2**16)).batch(1).calls
    assert len({call.down.data_ptr() for call in large}) == 1


@pytest.mark.parametrize("routing", ["uniform", "skewed"])
def test_every_candidate_sees_the_same_draws(routing):
    first, second = workload(routing=routing), workload(routing=routing)
    second.batch(3)
    ids = [[call.routing.ids.tolist() for call in w.batch(32).calls] for w in (first, second)]
    assert ids[0] == ids[1] and ids[0][0] != ids[0][1]


def test_skewed_routing_is_less_even():
    shape = replace(SHAPE, num_experts=32, total_experts=32)
    even, skewed = (
        workload(shape, routing=kind).batch(1024).calls[0].routing.ids.flatten().bincount().max()
        for kind in ("uniform", "skewed")
    )
    assert skewed > 2 * even


def test_the_checks_tell_right_from_wrong():
    batch = workload().batch(100)

    def forward(index):
        return reference.forward(*batch.calls[index][:3])

    def backward(index):
        grad_out, call = batch.calls[0].x.flip(1), batch.calls[index][:3]
        return reference.backward(grad_out, *call, DIFFERENTIABLE)

    assert batch.error(forward) < batch.tolerance < batch.error(lambda i: forward(i + 1))
    assert backward_error(batch, backward) < batch.tolerance
    for name in ("x", "gate_up", "down"):
        wrong = backward(batch.checked[0]) | {name: backward(3)[name]}
        assert backward_error(batch, lambda _, wrong=wrong: wrong) > batch.tolerance


def test_contenders_take_turns_and_an_outlier_does_not_count():
    order, slow = [], iter([500.0, 10.0, 11.0, 12.0, 13.0])
    laps = {"a": lambda: order.append("a") or next(slow), "b": lambda: order.append("b") or 20.0}
    timings = take_turns(laps, 5)
    assert all(set(order[index : index + 2]) == {"a", "b"} for index in range(0, 10, 2))
    assert timings["a"] == (12.0, pytest.approx(1 / 12)) and timings["b"].us == 20.0


def test_each_contender_runs_before_it_is_recorded():
    ran = []
    assert time_runs({"a": ran.append}, 4, clock=ScriptedClock())["a"].us == 100.0 and ran == [3]
