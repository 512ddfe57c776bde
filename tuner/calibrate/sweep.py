"""Times the candidates of each GEMM on the GPU present, and appends them to a file of trials."""

import asyncio
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from triton.errors import TritonError

from moe.tiles.candidates import candidates
from moe.tiles.gpu import Gpu
from moe.tiles.limits import refusal
from moe.tiles.ranking import is_too_tall
from moe.tiles.shape import BACKWARD, FORWARD, Shape
from moe.tiles.tile import Tile
from tuner.calibrate.stages import Stages
from tuner.config.job import split_shape
from tuner.timing import GraphClock, Run, time_runs
from tuner.workers.compile_pool import CompilePool, DryRun, compile_workers
from tuner.workload.batches import Workload

_LOG = logging.getLogger(__name__)
_ROUNDS = 3
_COMPILING_S = 300.0  # for one kernel


class SweepCase(NamedTuple):
    shape: Shape
    tokens: tuple[int, ...]
    gemms: tuple[str, ...] = FORWARD

    @property
    def activation(self) -> str:
        return "swiglu" if self.shape.gated else "relu2"


def shape_of(sizes: Sequence[int], format: str = "bf16", tp: int = 1, ep: int = 1) -> Shape:
    """From a whole gated layer's (H, I, E, k)."""
    names = "hidden_size", "intermediate_size", "num_experts", "top_k"
    return split_shape(dict(zip(names, sizes, strict=True)), format, tp, ep)


def calibration_cases() -> list[SweepCase]:
    """None is a shape of the reference grid, which is left to check the model's accuracy."""
    even, odd = (1, 4, 16, 64, 256, 1024, 4096, 16384), (1, 2, 8, 32, 128, 512, 2048, 8192)
    qwen3_30b, deepseek = (2048, 768, 128, 8), (7168, 2048, 256, 8)
    on_fp8 = "fp7", "int4_a8", "mxfp4_a8"
    return [
        SweepCase(shape_of(qwen3_30b), even),
        SweepCase(shape_of(qwen3_30b, tp=4), odd),
        SweepCase(shape_of(qwen3_30b, "fp8", tp=4), even),
        SweepCase(shape_of(deepseek, "fp8", tp=8), odd),
        SweepCase(shape_of(deepseek, "fp8", ep=8), even),
        SweepCase(shape_of((4096, 1408, 128, 8), ep=4), odd),
        SweepCase(shape_of((4096, 14336, 16, 8), tp=2, ep=2), even[:-1]),
        SweepCase(shape_of((2048, 512, 512, 8), tp=4), odd),
        *(
            SweepCase(shape_of((4096, 768, 96, 8), format, tp=2), (1, 8, 48, 192, 768, 3072, 12288))
            for format in ("fp8_channel", "int8", "int4", "mxfp4", "nvfp4", "bf12", *on_fp8)
        ),
        *(SweepCase(shape_of((2048, 1024, 64, 8), format), odd) for format in on_fp8),
        SweepCase(shape_of(qwen3_30b, "bf12", tp=4), even),
        SweepCase(shape_of((4096, 1536, 128, 8), "bf12", ep=4), odd),
        SweepCase(shape_of((3072, 1536, 256, 8), "mxfp4"), odd),
        SweepCase(shape_of((2624, 1728, 64, 4), "mxfp4"), even[:-1]),  # Its last steps are short.
        SweepCase(shape_of(deepseek, "int4", ep=8), even),
        SweepCase(shape_of(qwen3_30b), (512, 4096, 16384), BACKWARD),
        SweepCase(shape_of(qwen3_30b, tp=3), (2048, 16384), BACKWARD),
    ]


def plausible(name: str, shape: Shape, tokens: int, gpu: Gpu) -> Iterator[Tile]:
    """The candidates whose height is anywhere near the rows that an expert gets."""
    rows = tokens * shape.top_k / shape.total_experts
    for tile in candidates(name, shape, gpu):
        if shape.format.endswith("_a8") and not tile.quantizes_activations:
            continue  # The 16-bit form's cases time this kernel.
        if not tile.kind.matrix_units:
            near = tokens <= 16
        else:
            too_low = name in FORWARD and tile.block_m < min(rows / 3, 64)
            near = not too_low and not is_too_tall(name, tile, shape, tokens)
        if near and not refusal(name, tile, shape, tokens, gpu):
            yield tile


def sweep(cases: Sequence[SweepCase], out: Path) -> None:
    gpu, clock = Gpu.of(torch.device("cuda")), GraphClock()
    precompile(cases, gpu, out.with_name(f"{out.name}.log"))
    for case in cases:
        workload = Workload(case.shape, case.activation)
        for tokens in case.tokens:
            batch = workload.batch(tokens)
            stages = Stages(batch, gpu)
            for name in case.gemms:
                tiles = plausible(name, case.shape, tokens, gpu)
                runs = {tile: run for tile in tiles if _works(run := stages.run(name, tile))}
                cell = {"gpu": asdict(gpu), "shape": asdict(case.shape), "tokens": tokens}
                times = time_runs(runs, len(batch.calls), _ROUNDS, clock)
                trials = [[tile.to_json(), round(timing.us, 2)] for tile, timing in times.items()]
                with out.open("a") as file:
                    print(json.dumps(cell | {"gemm": name, "trials": trials}), file=file)
        _LOG.info("timed %s", case.shape)


def precompile(cases: Sequence[SweepCase], gpu: Gpu, log: Path) -> None:
    """Fill Triton's cache. A tile that fails here fails again in `_works`, which reports it."""
    workers = compile_workers(None, log, "tuner.workers.preload")
    pool = CompilePool(workers, gpu, True, _COMPILING_S)

    def dry_runs(case: SweepCase, name: str) -> list[DryRun]:
        distinct = {
            tile.compiled: partial(_dry_run, case, name, tile, tokens, gpu)
            for tokens in case.tokens
            for tile in plausible(name, case.shape, tokens, gpu)
        }
        return list(distinct.values())

    async def build_all() -> None:
        groups = [dry_runs(case, name) for case in cases for name in case.gemms]
        _LOG.info("compiling %d tiles", sum(map(len, groups)))
        await asyncio.gather(*map(pool.build, groups))

    try:
        asyncio.run(build_all())
    finally:
        for worker in workers:
            worker.stop()


def _dry_run(case: SweepCase, name: str, tile: Tile, tokens: int, gpu: Gpu) -> None:
    Stages(_meta_workload(case, gpu).batch(tokens), gpu).run(name, tile)(0)


@cache
def _meta_workload(case: SweepCase, gpu: Gpu) -> Workload:
    return Workload(case.shape, case.activation, "meta", gpu=gpu)


def _works(run: Run) -> bool:
    try:
        run(0)
    except (TritonError, RuntimeError) as error:
        _LOG.warning("skipped a tile: %s", str(error)[-200:])
        return False
    return True
