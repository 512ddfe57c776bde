"""Which tiles can run a GEMM, judged without compiling them."""

from moe.formats.registry import FORMATS
from moe.tiles.gpu import Gpu
from moe.tiles.shape import FORWARD, WEIGHT_GRADIENTS, Shape
from moe.tiles.tile import DIRECT_PAIRS, Tile, Tiles

HOPPER_STAGING_BYTES = 32768  # Two warp groups each stage 64 x 128 outputs on their way out.
_BARRIER_BYTES = 1024
_LEAST_FP8_DEPTH = 32  # of the matrix instruction


def multiplies_fp8(tile: Tile, shape: Shape) -> bool:
    """Whether the activations are quantised too, so that the fp8 units do the work."""
    return FORMATS[shape.format].fp8_step is not None and not tile.widen and tile.kernel != "vector"


def operand_bytes(name: str, tile: Tile, shape: Shape) -> tuple[float, float]:
    """The bytes of one activation and of one weight, as the GEMM reads them."""
    plain = 4 if shape.format == "fp32" else 2
    if name not in FORWARD:
        return plain, plain
    return 1 if multiplies_fp8(tile, shape) else plain, FORMATS[shape.format].bits / 8


def shared_memory(name: str, tile: Tile, shape: Shape, gpu: Gpu) -> int:
    """An upper estimate of one program's shared memory, in bytes."""
    if tile.kernel == "vector":
        return 4 * tile.block_k
    activation, weight = operand_bytes(name, tile, shape)
    stage = (tile.block_m * activation + tile.block_n * weight) * tile.block_k
    if tile.kernel == "hopper":
        return int(stage * tile.num_stages) + HOPPER_STAGING_BYTES + _BARRIER_BYTES
    # Asynchronous matrix instructions read one buffer more.
    wide = tile.block_n if tile.swap else tile.block_m
    asynchronous = gpu.capability in range(90, 120) and wide >= 64 and tile.num_warps >= 4
    pipeline = stage * max(tile.num_stages - (not asynchronous), 1)
    if weight < activation:  # The widened weights may pass through shared memory.
        pipeline += tile.block_n * tile.block_k * activation * (not tile.swap)
    epilogue = tile.block_m * tile.block_n * 2
    total = pipeline + epilogue if tile.flatten else max(pipeline, epilogue // 2)
    return int(total) + _BARRIER_BYTES * asynchronous


def refusal(name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> str | None:
    """Why the tile cannot run the GEMM called `name`, or None if it can."""
    if not tile.sorts and name not in FORWARD:
        return f"the {tile.kernel} kernel has no backward pass"
    if tile.kernel == "vector":
        return _vector_refusal(name, tile, shape)
    least_rows = 8 if tile.swap and gpu.capability else 16
    if min(tile.block_n, tile.block_k) < 16 or tile.block_m < least_rows:
        return f"a matrix instruction needs a block of at least {least_rows} x 16 x 16"
    if tile.kernel == "direct" and tokens * shape.top_k > DIRECT_PAIRS:
        return f"the direct kernel takes at most {DIRECT_PAIRS} (token, slot) pairs"
    if tile.tma and max(tile.block_m, tile.block_n, tile.block_k) > 256:
        return "a descriptor's block is at most 256 long"
    if name in FORWARD and multiplies_fp8(tile, shape):
        depth = shape.scale_block(name)[1] or tile.block_k
        if not gpu.has_fp8 and gpu.arch != "cpu":
            return f"{gpu.name} has no fp8 units"
        if not _LEAST_FP8_DEPTH <= tile.block_k <= depth:
            return f"an fp8 step must be at least 32 deep and lie under one scale, {depth} deep"
    if (needed := shared_memory(name, tile, shape, gpu)) > gpu.shared_memory:
        return f"it needs {needed} bytes of shared memory, and {gpu.name} has {gpu.shared_memory}"
    return _hopper_refusal(name, tile, shape, tokens, gpu) if tile.kernel == "hopper" else None


def pass_refusal(tiles: Tiles, shape: Shape, tokens: int, gpu: Gpu) -> str | None:
    """Why the tiles cannot run one pass together, or None if they can."""
    if len({tile.sorts for tile in tiles.values()}) > 1:
        return "one GEMM's kernel sorts the rows and another's does not"
    for name, tile in tiles.items():
        if reason := refusal(name, tile, shape, tokens, gpu):
            return f"{name} ({tile}): {reason}"
    return None


def _vector_refusal(name: str, tile: Tile, shape: Shape) -> str | None:
    gemm = shape.gemm(name)
    if not shape.standard_layout or gemm.depth * FORMATS[shape.format].bits % 128:
        return "the vector kernel needs contiguous weight rows of a multiple of 16 bytes"
    if tile.block_n < gemm.parts or tile.block_k < 32:
        return "the vector kernel needs a whole column and a depth of at least 32"
    return None


def _hopper_refusal(name: str, tile: Tile, shape: Shape, tokens: int, gpu: Gpu) -> str | None:
    gemm, fp8 = shape.gemm(name), name in FORWARD and shape.format == "fp8"
    if gpu.arch != "sm_90":
        return f"the hopper kernel runs on sm_90, not {gpu.arch}"
    if not shape.standard_layout or shape.hidden_size % 64 or shape.intermediate_size % 16:
        return "the hopper kernel needs contiguous weights, H in 64s and I in 16s"
    if shape.format not in ("bf16", "fp16", "fp8") or tile.widen:
        return "the hopper kernel takes bf16, fp16 and block fp8 weights"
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
        return f"block_k must divide the depth, {gemm.depth}"
    if fp8 and (
        shape.scale_block(name)[0] < tile.block_n // 2
        or gemm.columns // gemm.parts % (tile.block_n // 2)
    ):
        return "each half of an fp8 tile must lie under one scale"
    return None
