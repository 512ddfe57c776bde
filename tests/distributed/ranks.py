"""What each process of `test_parallel` runs."""

import os
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.distributed import layers, titan, tools, wrappers
from tests.distributed.world import World
from tests.support.oracle import (
    plain_path,
)

TRAINING = (
    layers.outputs_and_gradients,
    tools.clipping,
    layers.first_values,
    layers.resumed_with_another_split,
    layers.selection_bias,
)
STATE = (layers.whole_and_own_state_dicts, layers.quantised)
CASES = {
    2: {
        "tp": (
            *TRAINING,
            *STATE,
            layers.saved_by_v1,
            layers.saved_by_c9a5c8e,
            layers.quantised_with_another_split,
            layers.wrong_splits,
            tools.resumed_by_torch,
            tools.gathered_when_quantised,
            tools.converted,
            tools.refused_by_files,
            tools.adapters_from_rank_0,
            layers.other_derivatives,
            wrappers.refused,
        ),
        "ep": (
            *TRAINING,
            layers.saved_by_v1,
            layers.saved_by_c9a5c8e,
            layers.steps_on_the_kernels,
            layers.replayed_picks,
            tools.resumed_by_torch,
            tools.checkpointed_by_parameter,
            tools.loss_scaling,
            tools.refused_by_tools,
            wrappers.refused,
            wrappers.ddp_over_all_ranks,
        ),
        "a2a": (
            *TRAINING,
            layers.checkpointed,
            layers.steps_on_the_kernels,
            layers.example,
            layers.other_derivatives,
            wrappers.ddp_over_all_ranks,
            wrappers.fsdp2_over_all_ranks,
        ),
        "dp": (
            wrappers.fp32_router,
            wrappers.adapters_under_wrappers,
            wrappers.buffers_cast_by_fsdp1,
            titan.with_fsdp,
            titan.with_ep,
            titan.gpt_oss_with_ep,
            tools.under_deepspeed,
        ),
    },
    4: {
        "ep tp": (
            *TRAINING,
            *STATE,
            layers.compiled,
            layers.jitter,
            layers.adapters,
            tools.loss_scaling,
        ),
        "a2a tp": (*TRAINING, layers.compiled, layers.adapters, layers.replayed_picks),
        "a2a": (layers.outputs_and_gradients, layers.batch_invariant),
        "ep": (layers.batch_invariant,),
        "dp tp": (
            *TRAINING,
            wrappers.over_replicas,
            tools.resumed_by_torch,
            tools.checkpointed_by_parameter,
            tools.refused_under_fsdp1,
        ),
        "dp a2a": (
            *TRAINING,
            layers.adapters,
            wrappers.ddp_over_all_ranks,
            wrappers.quantised_under_ddp,
            wrappers.fsdp2_over_all_ranks,
        ),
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
        with nullcontext() if case is layers.steps_on_the_kernels else plain_path():
            case(World(names, device, folder / f"{names} {case.__name__}"))
        dist.all_reduce(torch.zeros(1))  # It has passed only when it has on every rank.
        (folder / f"passed {index}").touch()
    dist.destroy_process_group()
