"""Which servers share the GPUs."""

from collections.abc import Sequence

import torch

from moe.integrations.serving import NAMES
from tuner.errors import TunerError
from tuner.serve.backends import DEFAULT
from tuner.serve.deployment import Deployment


def form_groups(jobs: Sequence[Sequence[Deployment]]) -> list[list[Deployment]]:
    """Groups that start together, from each job's servers. This also sets their `shares`.

    A job stays in one group if it fits. If not, the default is paired first with our back end that
    should gain most over it, since that ratio is the one that gets quoted.
    """
    groups: list[list[Deployment]] = []
    for servers in jobs:
        _check(servers[0])
        if whole := next((group for group in groups if _fit([*group, *servers])), None):
            whole += servers
            continue
        own: list[list[Deployment]] = []
        for server in sorted(servers, key=_priority):
            if own and _fit([*own[-1], server]):
                own[-1].append(server)
            else:
                own.append([server])
        groups += own
    for servers in jobs:  # All of a job's servers get the same KV cache, or each sizes its own.
        crowded = any(len(group) > 1 and set(group) & set(servers) for group in groups)
        for server in servers:
            server.shares = crowded or bool(server.job.serve.side_by_side)
    return groups


def _priority(server: Deployment) -> int:
    order = [DEFAULT, *reversed(NAMES)]
    return order.index(server.backend) if server.backend in order else len(order)


def _check(server: Deployment) -> None:
    if server.job.serve.side_by_side and server.gpu_bytes is None:
        raise TunerError(
            f"serve.side_by_side=true: only {server.engine.title} can size the cache of "
            f"{server.job.model}, and it takes all free memory; drop the option"
        )


def _fit(servers: Sequence[Deployment]) -> bool:
    asked = {server.job.serve.side_by_side for server in servers}
    sizes = [size for server in servers if (size := server.gpu_bytes) is not None]
    if False in asked or len(sizes) < len(servers):
        return False
    return asked == {True} or sum(sizes) <= gpu_memory(servers[0].job.device)


def gpu_memory(device: str | None) -> float:
    return torch.cuda.get_device_properties(device).total_memory if device else float("inf")
