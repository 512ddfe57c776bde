"""vLLM's Triton path, with its own tile and with tuned ones."""

import json
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from moe.tables import server_files
from moe.tables.files import user_path
from moe.tables.server_names import VLLM
from moe.tiles.tile import Tile
from tuner.bench.contenders.base import BenchProblem, Contender, Entries
from tuner.config.job import Job
from tuner.peers.backends.common import vllm_module
from tuner.peers.base import NotApplicableError
from tuner.peers.common import ServerTile
from tuner.peers.vllm import VllmExperts
from tuner.targets.server import cost

_KNOWN_TILES = Path(__file__).with_name("vllm_tiles.json")

Choices = Mapping[str, Tile | None]  # by label; None is vLLM's own choice


def experts_of(problem: BenchProblem) -> list[VllmExperts]:
    """vLLM's view of each call's weights."""
    vllm_module("fused_moe")
    made: dict[int, VllmExperts] = {}
    for x, _, experts, gate_up, down in problem.batch.calls:
        if id(down) not in made:
            name, total = experts.activation.name, experts.total_experts
            try:
                made[id(down)] = VllmExperts(gate_up, down, name, total, x.dtype)
            except ValueError as error:
                raise NotApplicableError(str(error)) from None
    return [made[id(call.down)] for call in problem.batch.calls]


def own_choice(problem: BenchProblem) -> Choices:
    return {"its own tile": None}


def tuned_choices(problem: BenchProblem) -> Choices:
    """The tiles of tuned files, the best ones known, and the predicted ones that were asked for."""
    job, tokens = problem.job, problem.batch.tokens
    tiles: list[Tile] = [ServerTile.from_json(file.entry(tokens)) for file in tuned_files(job)]
    tiles += [ServerTile(*settings) for settings in _known_tiles(job).get(str(tokens), ())]
    if trials := job.bench.vllm_trials:
        tiles += cost.ranked(job.shape, tokens, job.gpu, "vllm")[:trials]
    if not tiles:
        raise NotApplicableError(
            "no tuned tile is known: run target=vllm, or set bench.vllm_trials"
        )
    return {str(tile): tile for tile in tiles}


def tuned_files(job: Job) -> list[server_files.ServerFile]:
    folders = filter(None, [job.out / "tuned" / "vllm", job.bench.vllm_folder])
    found = (server_files.find_for(VLLM, user_path(f), job.shape, job.gpu) for f in folders)
    return [file for file in found if file]


def _known_tiles(job: Job) -> dict[str, list[list[Any]]]:
    shape = job.shape
    sizes = shape.num_experts, shape.total_experts, shape.hidden_size, shape.intermediate_size
    key = "E={}/{} H={} I={}".format(*sizes) + f" k={shape.top_k} {shape.format}"
    return _read_known_tiles().get(job.gpu.name, {}).get(key, {})


@cache
def _read_known_tiles() -> dict[str, Any]:
    return json.loads(_KNOWN_TILES.read_text())


def _triton(choices: Callable[[BenchProblem], Choices], problem: BenchProblem) -> Entries:
    experts, calls = experts_of(problem), problem.batch.calls

    def run(tile: Tile | None, index: int) -> Tensor:
        return experts[index](calls[index].x, *calls[index].routing, tile)

    return {label: partial(run, tile) for label, tile in choices(problem).items()}


def _dry_run(choices: Callable[[BenchProblem], Choices], problem: BenchProblem) -> None:
    experts, (x, routing, *_) = experts_of(problem)[0], problem.batch.calls[0]
    for tile in choices(problem).values():
        experts.compile(x, *routing, tile, problem.job.gpu)  # type: ignore[arg-type]


OWN = Contender(partial(_triton, own_choice), partial(_dry_run, own_choice))
TUNED = Contender(partial(_triton, tuned_choices), partial(_dry_run, tuned_choices))
