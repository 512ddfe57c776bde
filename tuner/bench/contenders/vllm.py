"""vLLM's Triton path, with its own tile and with tuned ones, and its DeepGEMM path."""

import json
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moe.tables import server_files
from moe.tables.server_names import VLLM
from moe.tiles.tile import Tile
from tuner.bench.contenders.base import Contender, Entries, NotApplicableError, Problem
from tuner.config.job import Job
from tuner.servers import cost
from tuner.servers.common import ServerTile, import_from, is_installed
from tuner.servers.vllm import VllmExperts, load

_KNOWN_TILES = Path(__file__).with_name("vllm_tiles.json")
_BLOCK = 128  # DeepGEMM's scale block, and the fewest tokens for which vLLM picks it

Choices = Mapping[str, Tile | None]  # by label; None is vLLM's own choice


def module(name: str, *names: str) -> Any:
    """One of vLLM's MoE modules."""
    if not is_installed(VLLM):
        raise NotApplicableError("vLLM is not installed")
    load()
    return import_from(VLLM, f"model_executor.layers.fused_moe.{name}", *names)


def experts_of(problem: Problem) -> list[VllmExperts]:
    """vLLM's view of each call's weights."""
    module("fused_moe")
    made: dict[int, VllmExperts] = {}
    for x, _, experts, gate_up, down in problem.batch.calls:
        if id(down) not in made:
            name, total = experts.activation.name, experts.total_experts
            try:
                made[id(down)] = VllmExperts(gate_up, down, name, total, x.dtype)
            except ValueError as error:
                raise NotApplicableError(str(error)) from None
    return [made[id(call.down)] for call in problem.batch.calls]


def own_choice(problem: Problem) -> Choices:
    return {"its own tile": None}


def tuned_choices(problem: Problem) -> Choices:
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
    found = (server_files.find_for(VLLM, Path(f).expanduser(), job.shape, job.gpu) for f in folders)
    return [file for file in found if file]


def _known_tiles(job: Job) -> dict[str, list[list[Any]]]:
    shape = job.shape
    sizes = shape.num_experts, shape.total_experts, shape.hidden_size, shape.intermediate_size
    key = "E={}/{} H={} I={}".format(*sizes) + f" k={shape.top_k} {shape.format}"
    return _read_known_tiles().get(job.gpu.name, {}).get(key, {})


@cache
def _read_known_tiles() -> dict[str, Any]:
    return json.loads(_KNOWN_TILES.read_text())


def _triton(choices: Callable[[Problem], Choices], problem: Problem) -> Entries:
    experts, calls = experts_of(problem), problem.batch.calls

    def run(tile: Tile | None, index: int) -> Tensor:
        return experts[index](calls[index].x, *calls[index].routing, tile)

    return {label: partial(run, tile) for label, tile in choices(problem).items()}


def _dry_run(choices: Callable[[Problem], Choices], problem: Problem) -> None:
    experts, (x, routing, *_) = experts_of(problem)[0], problem.batch.calls[0]
    for tile in choices(problem).values():
        experts.compile(x, *routing, tile, problem.job.gpu)  # type: ignore[arg-type]


def _deep_gemm(problem: Problem) -> Entries:
    """Quantise, permute, two GEMMs, activation and sum, in workspaces that a server also keeps.

    vLLM itself leaves out I <= 512, where its Triton path is usually faster. Here both run.
    """
    shape, calls = problem.batch.shape, problem.batch.calls
    _check_deep_gemm(problem)
    kind = module("experts.deep_gemm_moe", "DeepGemmExperts").DeepGemmExperts
    quantize = module("utils", "moe_kernel_quantize_input").moe_kernel_quantize_input
    silu, x = load().package.MoEActivation.SILU, calls[0].x
    paths = [_without_engine(kind, call.gate_up, call.down, x.dtype) for call in calls]
    local, total = shape.num_experts, shape.total_experts
    columns = 2 * shape.intermediate_size, shape.hidden_size
    sizes = paths[0].workspace_shapes(len(x), *columns, shape.top_k, total, local, None, silu)
    numbers = torch.arange(total, dtype=torch.int32, device=x.device)
    shared = {
        "activation": silu,
        "global_num_experts": total,
        "expert_map": numbers.where(numbers < local, -1) if local < total else None,
        "workspace13": x.new_empty(sizes[0]),
        "workspace2": x.new_empty(sizes[1]),
        "a2_scale": None,
        "expert_tokens_meta": None,
        "apply_router_weight_on_input": False,
    }

    def run(index: int) -> Tensor:
        x, (ids, topk_weights), experts = calls[index][:3]
        out, weights = torch.empty_like(x), (experts.gate_up.values, experts.down.values)
        values, scales = quantize(x, None, torch.float8_e4m3fn, False, [_BLOCK, _BLOCK])
        paths[index].apply(out, values, *weights, topk_weights, ids, a1q_scale=scales, **shared)
        return out

    return {"": run}


def _check_deep_gemm(problem: Problem) -> None:
    shape = problem.batch.shape
    blocks = {*shape.up_block, *shape.down_block}
    ragged = shape.hidden_size % _BLOCK or shape.intermediate_size % _BLOCK
    if shape.format != "fp8" or blocks != {_BLOCK} or ragged or problem.job.activation != "swiglu":
        raise NotApplicableError("it takes swiglu experts in whole 128 x 128 fp8 blocks")
    if problem.job.gpu.capability < 90:
        raise NotApplicableError("it needs an NVIDIA GPU from Hopper on")
    if problem.batch.tokens < _BLOCK:
        raise NotApplicableError(f"vLLM uses it from {_BLOCK} tokens")


def _without_engine(kind: Any, gate_up: Any, down: Any, dtype: torch.dtype) -> Any:
    """The constructor needs a running engine's configuration, of which `apply` reads only this."""
    path = object.__new__(kind)
    path.quant_config = load().config.fp8_w8a8_moe_quant_config(
        w1_scale=gate_up.scales, w2_scale=down.scales, block_shape=[_BLOCK, _BLOCK]
    )
    path.moe_config, path.mxfp8 = SimpleNamespace(in_dtype=dtype), False
    path.gemm1_clamp_limit, path.gemm1_alpha, path.gemm1_beta = None, 1.0, 0.0
    return path


OWN = Contender(partial(_triton, own_choice), partial(_dry_run, own_choice))
TUNED = Contender(partial(_triton, tuned_choices), partial(_dry_run, tuned_choices))
DEEP_GEMM = Contender(_deep_gemm)
