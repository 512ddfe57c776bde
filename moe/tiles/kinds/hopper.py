"""The warp-specialised GEMM for sm_90."""

from __future__ import annotations

from typing import TYPE_CHECKING

from moe.tiles.counts import expected_blocks
from moe.tiles.gpu import Gpu
from moe.tiles.kinds.base import (
    BARRIER_BYTES,
    KernelKind,
    Tiling,
    columns_and_steps,
    gradient_tiling,
    stage_bytes,
)
from moe.tiles.shape import FORWARD, WEIGHT_GRADIENTS, Shape

if TYPE_CHECKING:
    from moe.tiles.tile import Tile

STAGING_BYTES = 32768  # Two warp groups each stage 64 x 128 outputs on their way out.


def hopper_layout_refusal(kernel: str, shape: Shape) -> str | None:
    """Why TMA cannot cut these weights into the blocks that the Hopper kernels load."""
    if not shape.standard_layout:
        return f"the weights are strided, unaligned or interleaved, which {kernel} does not take"
    for name, size, unit in (("H", shape.hidden_size, 64), ("I", shape.intermediate_size, 16)):
        if size % unit:
            return f"{name}={size}: the {kernel} kernel needs a multiple of {unit}"
    return None


class Hopper(KernelKind):
    name = "hopper"
    gluon = True
    warp_specialized = True

    def refusal(self, name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> str | None:
        if reason := super().refusal(name, tile, shape, tokens, gpu):
            return reason
        gemm, fp8 = shape.gemm(name), name in FORWARD and shape.format == "fp8"
        if gpu.arch != "sm_90":
            return f"the hopper kernel runs on sm_90, not {gpu.arch}"
        if reason := hopper_layout_refusal(self.name, shape):
            return reason
        if shape.format not in ("bf16", "fp16", "fp8") or tile.widen:
            return f"the hopper kernel takes bf16, fp16 and fp8 without widen, not {shape.format}"
        sizes = {(128, 128), (128, 256)} if fp8 else {(128, 128), (128, 256), (256, 128)}
        depths = (64, 128) if fp8 else (64,)
        if (tile.block_m, tile.block_n) not in sizes or tile.block_k not in depths:
            return f"the hopper kernel's blocks are {sorted(sizes)}, {depths} deep"
        if tile.num_stages < 2 or tile.num_warps != 4:
            return "the hopper kernel needs num_warps=4 and at least 2 stages"
        if gemm.gathers and tokens * shape.hidden_size >= 2**31:
            return "the hopper kernel gathers from fewer than 2^31 elements"
        if name in WEIGHT_GRADIENTS:
            return None
        if (gemm.gathers or name not in FORWARD) and gemm.depth % tile.block_k:
            return f"BLOCK_SIZE_K={tile.block_k} does not divide K={gemm.depth}"
        if fp8 and (
            shape.scale_block(name)[0] < tile.block_n // 2
            or gemm.columns // gemm.parts % (tile.block_n // 2)
        ):
            return "each half of an fp8 tile must lie under one scale"
        return None

    def shared_memory(self, name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
        return int(stage_bytes(name, tile, shape) * tile.num_stages) + STAGING_BYTES + BARRIER_BYTES

    def tiling(self, name: str, tile: Tile, shape: Shape, tokens: int) -> Tiling:
        if name in WEIGHT_GRADIENTS:
            gemm = shape.gemm(name)
            return gradient_tiling(gemm.columns, gemm.depth, tile, shape, tokens)
        columns, steps = columns_and_steps(name, tile, shape)
        blocks = expected_blocks(shape, tokens, tile.block_m)
        halves = expected_blocks(
            shape, tokens, tile.block_m // 2
        )  # A warp group skips an empty one.
        return Tiling(blocks * columns, 0, steps, halves / blocks / 2)

    def resident(self, name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
        return 1
