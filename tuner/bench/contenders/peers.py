"""The peers of `tuner.peers.registry` as contenders."""

from dataclasses import replace
from unittest.mock import patch

import torch

from moe.runtime.compile import every_configuration
from tuner.bench.contenders.base import BenchProblem, Contender, Step, leaf
from tuner.peers import sonic
from tuner.peers.base import Entries, require
from tuner.peers.registry import PEERS


def contender(name: str, trains: bool = False) -> Contender:
    """If it `trains`, the peer gets calls whose tokens and weights require gradients."""
    peer = PEERS[name]

    def entries(problem: BenchProblem) -> Entries:
        batch = replace(problem.batch, calls=tuple(problem.trainable)) if trains else problem.batch
        return peer.entries(problem.job, batch)

    return Contender(entries, check=peer.check if peer.warms else None)


def _liger(problem: BenchProblem) -> Entries:
    PEERS["liger"].check(problem.job)
    count = problem.job.bench.liger_shapes
    require(problem.case.position < count, f"bench.liger_shapes={count} leaves these shapes out")
    return contender("liger", trains=True).entries(problem)


def _dry_run_liger(problem: BenchProblem) -> None:
    (run,) = _liger(problem).values()
    # Liger reads the number of tiles back from the GPU, and a meta tensor has no value.
    with every_configuration(), patch.object(torch.Tensor, "item", lambda _: 1):
        problem.step(run, 0)


def _sonic_training(problem: BenchProblem) -> Entries:
    """Its leaves are its own copies of the weights, which have another layout."""
    pairs = [[*map(leaf, pair)] for pair in sonic.weights(problem.job, problem.batch)]
    calls = problem.frozen
    step = Step(
        lambda index: sonic.experts(calls[index].x, calls[index].routing, *pairs[index]),
        lambda index: [calls[index].x, calls[index].routing.topk_weights, *pairs[index]],
        sonic.restore,
    )
    return {"autotuned": step}


LIGER = Contender(_liger, _dry_run_liger)
SONIC_TRAINING = Contender(_sonic_training)
