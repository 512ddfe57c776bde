"""Compiles each format for GPUs that are absent, and prints one JSON line for each kernel.

    python -m tests.formats.compile_check sm_90 gfx942

It needs a process of its own, since Triton cannot both interpret and compile in one.
"""

import json
import re
import sys

import torch

from moe.formats.device.operands import Rows
from moe.formats.weight import as_projection
from moe.kernels.down import project_and_combine, project_down
from moe.kernels.schedule import PassContext
from moe.kernels.sort import Plan
from moe.runtime.compile import compile_only
from moe.tiles.shape import Shape
from moe.tiles.tile import Tile
from tests.support.schemes import quantized
from tests.support.tiles import GPUS

TILES = {
    "few_rows": Tile(16, 32, 128, num_warps=2, kernel="direct", swap=True, widen=True),
    "many_rows": Tile(64, 64, 64, kernel="direct", swap=True, tma=True, widen=True),
    "vector": Tile(1, 2, 1024, num_warps=1, num_stages=1, kernel="vector"),
    "warp_group": Tile(16, 64, 64, kernel="direct", swap=True),
    "swapped": Tile(16, 128, 128, kernel="hopper_swap", swap=True),
    "native": Tile(16, 64, 128, kernel="direct", swap=True),
}
WORK = [
    ("fp8", "few_rows", torch.bfloat16),
    ("fp8_channel", "vector", torch.bfloat16),
    ("fp8_tensor_static", "native", torch.bfloat16),
    ("fp7", "native", torch.bfloat16),
    ("fp7", "vector", torch.bfloat16),
    ("mxfp4_a8", "native", torch.bfloat16),
    ("int8", "many_rows", torch.bfloat16),
    ("int4_32_zeros", "few_rows", torch.bfloat16),
    ("int4", "many_rows", torch.float16),
    ("mxfp4", "few_rows", torch.bfloat16),
    ("nvfp4", "warp_group", torch.bfloat16),
    ("mxfp8", "warp_group", torch.bfloat16),
    ("bf12", "few_rows", torch.bfloat16),
    ("bf12", "warp_group", torch.bfloat16),
    ("bf12", "swapped", torch.bfloat16),
    ("nvfp4", "swapped", torch.bfloat16),
    ("int4_32_zeros", "swapped", torch.float16),
]


def build(scheme, tile, dtype, gpu):
    with torch.device("meta"):
        weight = as_projection(quantized(torch.empty(4, 256, 1024, dtype=dtype), scheme))
        rows, ids = Rows(torch.empty(4, 1024, dtype=dtype)), torch.empty(2, 2, dtype=torch.int32)
        topk_weights = torch.empty(2, 2)
    plan = Plan(ids, blocks={tile.block_m: ids}) if tile.sorts else Plan(ids)
    context = PassContext(plan, Shape(256, 1024, 4, 4, 2, True, weight.format.name), gpu)
    with compile_only(gpu) as kernels:
        if tile.kernel == "vector":
            project_and_combine(rows, weight, topk_weights, context, tile)
        else:
            project_down(rows, weight, dtype, context, tile)
    return kernels[-1]


def main(archs):
    for gpu in map(GPUS.get, archs):
        for scheme, tile, dtype in WORK:
            if tile == "native" and not gpu.has_fp8:
                continue
            if tile == "swapped" and gpu.arch != "sm_90":
                continue
            code = build(scheme, TILES[tile], dtype, gpu).asm["ttgir"]
            found = {
                "arch": gpu.arch,
                "scheme": scheme,
                "tile": tile,
                "pipelined": bool(
                    re.search(r"async_.*memdesc<[\dx]+x(i8|f8|i32)|async_.*ptr<(i8|f8|i32)", code)
                ),
                # Widened weights that reach the matrix units by way of shared memory.
                "stored": code.count("local_alloc %"),
            }
            print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
