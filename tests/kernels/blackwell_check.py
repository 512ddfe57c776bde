"""Compiles GEMMs for the Blackwell GPUs, and prints one JSON line for each.

    python -m tests.kernels.blackwell_check sm_100:all sm_120:defaults

It needs a process of its own, since Triton cannot both interpret and compile in one.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import cache
from itertools import product

import triton

from moe.formats.registry import FORMATS
from moe.runtime.compile import compile_only
from moe.runtime.launch import diverted
from moe.tiles.candidates import candidates
from moe.tiles.ranking import default_tiles
from moe.tiles.shape import FORWARD, PASSES
from moe.tiles.tile import Tile
from tests.support.cases import make_case
from tests.support.tiles import preset_gpu

BLACKWELLS = {gpu.arch: gpu for gpu in map(preset_gpu, ("b200", "b300", "rtx_pro_6000", "gb10"))}
GEMMS = (*FORWARD, "grad_hidden", "grad_input")  # in the order of their launches


def own_tiles(name, shape, gpu):
    return [tile for tile in candidates(name, shape, gpu) if tile.kernel == "blackwell"]


@cache
def meta_case(format):
    return make_case("meta", 2, 2048, 768, 32, 4, format=format)


def every_candidate(gpu):
    """fp16 and fp8_tensor run the code of bf16 and fp8_channel."""
    for format in (name for name in FORMATS if name not in ("fp16", "fp8_tensor")):
        for name in GEMMS if format == "bf16" else FORWARD:
            yield from ((format, name, t) for t in own_tiles(name, meta_case(format).shape, gpu))


def few(gpu):
    """Each way to specialise, a tall tile and `dot_scaled`."""
    for format, name, index in (
        ("bf16", "up", 0),
        ("bf16", "up", 1),
        ("fp8", "down", -1),
        ("nvfp4", "up", 0),
        ("mxfp4", "down", 1),
    ):
        yield format, name, own_tiles(name, meta_case(format).shape, gpu)[index]


def defaults(gpu, formats=FORMATS, counts=(1, 16, 256, 8192)):
    for format, tokens in product(formats, counts):
        tiles = default_tiles(meta_case(format).shape, tokens, gpu)
        yield from ((format, name, tile) for name, tile in tiles.items())


def small(gpu):
    """Defaults that come close to a small shared memory."""
    return (work for work in defaults(gpu, ("fp8", "nvfp4"), (8192,)) if work[1] == "down")


def one(gpu):
    shape = meta_case("bf16").shape
    own = own_tiles("down", shape, gpu)
    yield "bf16", "down", own[-1] if own else default_tiles(shape, 256, gpu)["down"]


def build(format, name, tile, gpu):
    """The kernel of one GEMM, leaving the rest of the pass uncompiled."""
    case, launches = meta_case(format), []
    tiles = dict.fromkeys(PASSES["backward"], Tile(64, 64, 32)) | dict.fromkeys(GEMMS, tile)
    with diverted(lambda *launch: launches.append(launch)):
        if name in FORWARD:
            case.run_tiles(tiles, gpu)
        else:
            case.train_tiles(tiles, tiles, case.x, gpu)
    gemms = [launch for launch in launches if {"w", "TILE"} <= set(launch[0].arg_names)]
    kernel, grid, options, *arguments = gemms[GEMMS.index(name)]
    with compile_only(gpu):
        return kernel.run(*arguments, grid=grid, warmup=True, **options)


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


SELECTIONS = {"all": every_candidate} | {f.__name__: f for f in (few, defaults, small, one)}

if __name__ == "__main__":
    for arch, selection in (argument.split(":") for argument in sys.argv[1:]):
        for format, name, tile in dict.fromkeys(SELECTIONS[selection](BLACKWELLS[arch])):
            kernel = build(format, name, tile, BLACKWELLS[arch])
            found = {
                "arch": arch,
                "format": format,
                "gemm": name,
                "tile": str(tile),
                "shared": kernel.metadata.shared,
                "tensor_memory": kernel.metadata.tmem_size,
                "spilled": spilled_bytes(kernel),
                "tcgen05": "tcgen05.mma" in kernel.asm["ptx"],
                "specialized": "ttg.warp_specialize(" in kernel.asm["ttgir"],
            }
            print(json.dumps(found), flush=True)
