"""Compiles shipped and default tiles for sm_90, and prints what their main loops hold.

    python -m tests.kernels.machine_code [every]

It prints one JSON line for each kernel. Without `every` it takes one tile of each code path, since
the 400 or so kernels need about 12 minutes of one core.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

import triton

from moe.formats.registry import FORMATS
from moe.runtime.compile import compile_only
from moe.tables.lookup import SHIPPED
from moe.tables.table import read_table
from moe.tiles.ranking import BUCKETS, default_tiles
from moe.tiles.shape import FORWARD, Shape
from tests.support.tiles import GPUS, shape_of
from tuner.calibrate.stages import Stages
from tuner.workload.batches import Workload

H100 = GPUS["sm_90"]
UNTUNED = (3072, 1024, 64, 6)  # No table has this (H, I, E, k).


def shape_in(name):
    """The shape that a table's file name stands for."""
    fields = dict(re.findall(r"(\w+)=(\[.*?\]|[^,]+)", name.removesuffix(".json")))
    up = tuple(json.loads(fields.get("block_shape", "[0, 0]")))
    down = tuple(json.loads(fields["down_block_shape"])) if "down_block_shape" in fields else up
    sizes = fields["H"], fields["N"], fields["E"], fields.get("total_experts", fields["E"])
    top_k, gated = int(fields["top_k"]), fields["gated"] == "True"
    return Shape(*map(int, sizes), top_k, gated, fields["dtype"], up, down)


def used_tiles():
    """Each (shape, GEMM, tile) that runs without a table of the user's."""
    for path in sorted(SHIPPED.glob("*.json")):
        for entry in read_table(path).values():
            yield from ((shape_in(path.name), *item) for item in entry.tiles.items())
    for shape in (shape_of(*UNTUNED, format) for format in FORMATS if format != "fp32"):
        for tokens in BUCKETS:
            yield from ((shape, *item) for item in default_tiles(shape, tokens, H100).items())


def binary(shape, name, tile):
    return shape.format, shape.scale_block(name), name, tile.compiled


def code_path(shape, name, tile):
    """What decides between the kinds of code that the compiler gives."""
    bits = FORMATS[shape.format].bits
    dequantises = bits < 16 and (FORMATS[shape.format].fp8 is None or tile.widen)
    kernel = "grouped" if tile.kernel == "direct" else tile.kernel
    warp_groups = tile.num_warps >= 4 and kernel == "grouped"
    return kernel, bits < 16, dequantises and tile.kind.matrix_units, warp_groups


def selection(every):
    """The most used tile of each binary, or of each code path."""
    found, key = {}, binary if every else code_path
    used = [work for work in used_tiles() if work[1] in FORWARD]
    uses = Counter(binary(*work) for work in used)
    for work in sorted(used, key=lambda work: -uses[binary(*work)]):
        found.setdefault(key(*work), work)
    return list(found.values())


def instructions(kernel):
    """The machine code's operations, and each loop as the range of its operations."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    operations, labels, loops = [], {}, []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(operations)
        elif found := re.match(r"\s+/\*\w+\*/\s+(@\S+ )?([\w.]+).*?(\.L_x_\d+)?\W*$", line):
            operations.append(found[2])
            if found[1] and found[3] in labels:  # A wait's retry also jumps back, unconditionally.
                loops.append(range(labels[found[3]], len(operations)))
    return operations, loops


def main_loops(kernel, tile):
    """The counts of operations in the innermost loops that multiply."""
    operations, loops = instructions(kernel)
    multiply = ("FFMA",) if tile.kernel == "vector" else ("HMMA", "HGMMA", "QGMMA", "QMMA")
    loops = [loop for loop in loops if any(operations[i].startswith(multiply) for i in loop)]
    inner = [a for a in loops if not any(b != a and b.start in a and b[-1] in a for b in loops)]
    # A loop of a single step is compiled away.
    return [Counter(operations[i] for i in loop) for loop in inner] or [Counter(operations)]


@cache
def workload(shape):
    return Workload(shape, "swiglu" if shape.gated else "relu2", "meta", gpu=H100)


def inspect(work):
    shape, name, tile = work
    with compile_only(H100) as kernels:
        Stages(workload(shape).batch(8), H100).run(name, tile)(0)
    loops = main_loops(kernels[-1], tile)

    def largest_share(pattern):
        counts = (sum(n for op, n in loop.items() if re.match(pattern, op)) for loop in loops)
        return max(count / loop.total() for count, loop in zip(counts, loops, strict=True))

    return {
        "kernel": f"{shape.format} {name} {tile}",
        "spills": largest_share(r"LDL|STL"),
        "byte_loads": largest_share(r"LD[SG].*\.[US]8"),
    }


if __name__ == "__main__":
    every = sys.argv[1:] == ["every"]
    with ProcessPoolExecutor(None if every else 1, get_context("fork")) as pool:
        for found in pool.map(inspect, selection(every)):
            print(json.dumps(found), flush=True)
